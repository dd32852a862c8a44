"""The kernels around the products in a decode step, for one token of one sequence."""

from moefuse.dependencies import require

require("triton")

from moefuse.backends.gpu.decoder.attention import Attention  # noqa: E402
from moefuse.backends.gpu.decoder.norm import add_and_normalize  # noqa: E402

__all__ = ["Attention", "add_and_normalize"]
