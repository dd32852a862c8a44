"""The adapters to transformers, and every private name of theirs that moefuse depends on."""

from moefuse.dependencies import require

require("torch", "transformers", "safetensors", "huggingface_hub")
