"""From a folder or a hub id to `formats` values. Nothing here knows a model or an engine."""

from moefuse.dependencies import require

require("torch", "safetensors", "huggingface_hub")

from moefuse.checkpoints.checkpoint import Checkpoint  # noqa: E402
from moefuse.checkpoints.errors import CheckpointError  # noqa: E402
from moefuse.checkpoints.weights import Weights  # noqa: E402

__all__ = ["Checkpoint", "CheckpointError", "Weights"]
