"""The adapters to transformers. No other part of moefuse imports it."""

from moefuse.dependencies import require

require("torch", "transformers", "safetensors", "huggingface_hub", "rich")

from moefuse.engines.blocks import describe_layer  # noqa: E402
from moefuse.engines.configs import longest_context  # noqa: E402
from moefuse.engines.generation import Completer, Completion  # noqa: E402
from moefuse.engines.inspection import inspect_checkpoint  # noqa: E402
from moefuse.engines.loading import describe_kernels, load, load_checkpoint  # noqa: E402
from moefuse.engines.options import Options  # noqa: E402
from moefuse.engines.quantizing import write_quantized  # noqa: E402
from moefuse.engines.tokenizer import TextStream, encode_prompt, load_tokenizer  # noqa: E402

__all__ = [
    "Completer",
    "Completion",
    "Options",
    "TextStream",
    "describe_kernels",
    "describe_layer",
    "encode_prompt",
    "inspect_checkpoint",
    "load",
    "load_checkpoint",
    "load_tokenizer",
    "longest_context",
    "write_quantized",
]
