"""A model whose tokens get the same bits whatever else is in their batch."""

import dataclasses
import warnings
from typing import Any

from torch import nn

from moefuse import layers
from moefuse.engines.modules import MoEBlock
from moefuse.spec import Decoder


def apply(model: Any) -> None:
    for module in list(model.modules()):
        if isinstance(module, layers.Experts | layers.Linear):
            module._set_batch_invariant(True)
        # The native CPU step multiplies by a shared expert's gate itself.
        gate = module.shared_gate if isinstance(module, MoEBlock) else None
        if type(gate) is nn.Linear and gate.weight.is_cuda:
            module.shared_gate = packed_twin(gate)
    model._batch_invariant = True


def is_wanted(model: Any) -> bool:
    return getattr(model, "_batch_invariant", False)


def packed_twin(plain: Any) -> nn.Module:
    """For a small matrix that cuBLAS would multiply otherwise."""
    return layers.Linear.from_dense(plain.weight.detach(), plain.bias, batch_invariant=True)


def decoder_for(model: Any, spec: Decoder) -> Decoder:
    return dataclasses.replace(spec, batch_invariant=is_wanted(model))


def warn_of_stock_layers(model: Any) -> None:
    if is_wanted(model):
        warnings.warn(
            "batch_invariant holds for this model's experts and linear layers, but PyTorch's "
            "attention, norms, routers or sums among ranks may still depend on the batch",
            stacklevel=3,
        )
