"""The adapters to transformers. No other part of moefuse imports it."""

from moefuse.dependencies import require

require("torch", "transformers", "safetensors", "huggingface_hub", "rich")

from moefuse.engines.generation import Completion, complete, encode_prompt  # noqa: E402
from moefuse.engines.loading import describe_kernels, load, load_checkpoint  # noqa: E402
from moefuse.engines.options import Options  # noqa: E402
from moefuse.engines.tokenizer import load_tokenizer  # noqa: E402

__all__ = [
    "Completion",
    "Options",
    "complete",
    "describe_kernels",
    "encode_prompt",
    "load",
    "load_checkpoint",
    "load_tokenizer",
]
