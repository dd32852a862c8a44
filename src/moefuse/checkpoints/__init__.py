"""From a folder or a hub id to `formats` values. Nothing here knows a model or an engine."""

import importlib
from typing import TYPE_CHECKING, Any

from moefuse.checkpoints.errors import CheckpointError
from moefuse.dependencies import require

require("torch", "safetensors", "huggingface_hub")

if TYPE_CHECKING:
    from moefuse.checkpoints.checkpoint import Checkpoint
    from moefuse.checkpoints.weights import Weights

__all__ = ["Checkpoint", "CheckpointError", "Weights"]


def __getattr__(name: str) -> Any:
    # These import torch, which a command's first look at a folder should not wait for.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)
