"""Attention over a paged cache, in Triton. `backends.attention` says what each function does."""

from moefuse.dependencies import require

require("triton")

from moefuse.backends.gpu.attention.decoding import decode  # noqa: E402
from moefuse.backends.gpu.attention.latent import by_head, expand  # noqa: E402
from moefuse.backends.gpu.attention.prompts import prefill, store  # noqa: E402

__all__ = ["by_head", "decode", "expand", "prefill", "store"]
