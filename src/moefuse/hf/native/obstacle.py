"""Why the stock layers run instead of the native step."""

import functools
import logging


class Obstacle(Exception):
    """Raised before the step has changed anything. The message completes "because ..."."""


@functools.cache
def report_once(reason: str) -> None:
    logging.getLogger("moefuse").warning(
        "moefuse is running transformers' own layers around its kernels, which is slower than its "
        "native step, because %s",
        reason,
    )
