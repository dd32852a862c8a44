"""Builds several modules at a time on a CPU.

Unpacking small matrices is thousands of short operations. Shared among PyTorch's threads, each ends
by waiting for all of them: beside one busy process on two cores, Granite took 17 s to load that way
and 3 s on a single thread. Whole modules need no waiting.
"""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

_MOST_WORKERS = 8  # beyond this they wait for the interpreter
# Each worker holds a few unpacked copies of its matrix; together they get this many values.
_VALUES_IN_HAND = 1 << 27

_Built = TypeVar("_Built")


def _keep_temporaries_mapped() -> None:
    """glibc returns freed blocks to the system, to be faulted in again for the next matrix.

    It keeps those up to the size of the largest that it has seen freed, if that is under 32 MiB.
    """
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")


def build_each(
    build: Callable[[str], _Built], names: Sequence[str], largest_matrix: int, device: torch.device
) -> Generator[_Built]:
    """The results in order, so that the same checkpoint always gives the same error."""
    _keep_temporaries_mapped()
    threads = torch.get_num_threads()
    workers = min(threads, _MOST_WORKERS, _VALUES_IN_HAND // largest_matrix)
    if device.type != "cpu" or workers < 2:
        yield from map(build, names)
        return
    pool = ThreadPoolExecutor(workers)
    torch.set_num_threads(threads // workers)  # a new thread starts from the latest setting
    try:
        yield from pool.map(torch.no_grad()(build), names)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
