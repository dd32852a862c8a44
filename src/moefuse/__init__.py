"""Quantized Mixture-of-Experts models with fused routing and fused expert kernels.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moefuse.checkpoints import CheckpointError
    from moefuse.formats import QuantizedWeight
    from moefuse.layers import Experts, FusedMoE, Linear, fused_experts
    from moefuse.loading import load
    from moefuse.ops import fused_topk, grouped_topk
    from moefuse.spec import Activation, Routing

__all__ = [
    "Activation",
    "CheckpointError",
    "Experts",
    "FusedMoE",
    "Linear",
    "QuantizedWeight",
    "Routing",
    "fused_experts",
    "fused_topk",
    "grouped_topk",
    "load",
]

_HOMES = {
    "Activation": "spec",
    "CheckpointError": "checkpoints",
    "Experts": "layers",
    "FusedMoE": "layers",
    "Linear": "layers",
    "QuantizedWeight": "formats",
    "Routing": "spec",
    "fused_experts": "layers",
    "fused_topk": "ops",
    "grouped_topk": "ops",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `moefuse --help` should not wait for.
    if name not in _HOMES:
        raise AttributeError(f"module 'moefuse' has no attribute {name!r}")
    importlib.import_module("moefuse.dependencies").require("torch")
    value = globals()[name] = getattr(importlib.import_module(f"moefuse.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
