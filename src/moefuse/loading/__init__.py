"""From a checkpoint to a model with packed weights, and what else is worked out on that way."""

from moefuse.dependencies import require

require("torch", "transformers", "safetensors", "huggingface_hub", "rich")

from moefuse.loading.blocks import describe_layer  # noqa: E402
from moefuse.loading.inspection import inspect_checkpoint  # noqa: E402
from moefuse.loading.loader import describe_kernels, load, load_checkpoint  # noqa: E402
from moefuse.loading.options import Options  # noqa: E402
from moefuse.loading.quantizing import write_quantized  # noqa: E402

__all__ = [
    "Options",
    "describe_kernels",
    "describe_layer",
    "inspect_checkpoint",
    "load",
    "load_checkpoint",
    "write_quantized",
]
