"""A model whose tokens get the same bits whatever else is in their batch."""

import warnings
from typing import Any

import torch

from moefuse import layers


def apply(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, layers.Experts | layers.Linear):
            module._set_batch_invariant(True)
    model._batch_invariant = True


def is_wanted(model: Any) -> bool:
    return getattr(model, "_batch_invariant", False)


def warn_of_stock_layers(model: Any) -> None:
    if is_wanted(model):
        _warn()


@torch.compiler.assume_constant_result  # so that a tracer runs it, and does not break its graph
def _warn() -> None:
    warnings.warn(
        "batch_invariant holds for this model's experts and linear layers, but PyTorch's "
        "attention, norms, routers or sums among ranks may still depend on the batch",
        stacklevel=4,
    )
