"""The kernels around the products in a decode step."""

from moefuse.dependencies import require

require("triton")

from moefuse.backends.gpu.decoder.attention import Attention, Batch  # noqa: E402
from moefuse.backends.gpu.decoder.norm import add_and_normalize  # noqa: E402
from moefuse.backends.gpu.decoder.prompt import prompt_tiles  # noqa: E402

__all__ = ["Attention", "Batch", "add_and_normalize", "prompt_tiles"]
