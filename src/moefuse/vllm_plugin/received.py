"""The tensors that vLLM's loader hands to a layer, as a checkpoint that our readers can read.

They are views of mapped files, so keeping them costs nothing until their layer is packed.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moefuse.checkpoints import CheckpointError, Weights, index, layouts, store
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.tensor_slices import TensorSlice
from moefuse.formats import FLOAT_ACTIVATIONS, ActivationFormat, Weight
from moefuse.vllm_plugin.support import unsupported

# vLLM's loader fails on a tensor that has no parameter, even if we have no use for it.
PARTS = (*layouts.ALL_PARTS, "input_scale", "input_global_scale", "input_zero_point")
_TYPE_NAMES = {dtype: name for name, dtype in index._DTYPES.items()}


class Slot(nn.Parameter):
    """An empty parameter, by whose name vLLM's loader finds where a tensor belongs."""

    weight_loader: Callable[..., Any]

    @classmethod
    def calling(cls, loader: Callable[..., Any], dtype: torch.dtype | None = None) -> "Slot":
        slot = cls(torch.empty(0, dtype=dtype), requires_grad=False)
        slot.weight_loader = loader
        return slot

    def copy_(self, tensor: Tensor, non_blocking: bool = False) -> Tensor:
        """Some models load by this and not by `weight_loader`, from a copy that they made."""
        self.weight_loader(self, tensor.to(self.device))
        return self


class GuardedSlot(Slot):
    """Keeps our loader where a model puts its own, which would write to the empty tensor."""

    _loader: Callable[..., Any] | None = None
    _is_deleted = False  # models delete a loader first, and check that it is gone
    replacement: Callable[..., Any] | None = None

    @property
    def weight_loader(self) -> Callable[..., Any]:
        if self._is_deleted or self._loader is None:
            raise AttributeError("weight_loader")
        return self._loader

    @weight_loader.setter
    def weight_loader(self, loader: Callable[..., Any]) -> None:
        if self._loader is None:
            self._loader = loader
        else:
            self.replacement, self._is_deleted = loader, False

    @weight_loader.deleter
    def weight_loader(self) -> None:
        self._is_deleted = True


class Received:
    """A layer's slots, and what has arrived at them."""

    def __init__(self, layer: nn.Module, quantization: Quantization | None) -> None:
        self._layer, self._quantization = layer, quantization
        self._slots: list[str] = []
        self._tensors: dict[str, Tensor] | None = {}

    def activations(self, device: torch.device) -> ActivationFormat:
        """Those that the checkpoint asks for. On a CPU they stay floats."""
        asked = self._quantization and self._quantization.activations
        return asked if asked and device.type == "cuda" else FLOAT_ACTIVATIONS

    def add_slot(self, name: str, loader: Callable[..., Any], kind: type[Slot] = Slot) -> Slot:
        self._layer.register_parameter(name, slot := kind.calling(loader))
        self._slots.append(name)
        return slot

    def keep(self, module: str, part: str, tensor: Tensor) -> None:
        name = f"{module}.{part}"
        if self._tensors is None:
            raise unsupported("loading weights a second time", "start vLLM again")
        if name in self._tensors:
            raise CheckpointError(f"{name} is in the checkpoint twice")
        self._tensors[name] = tensor

    @contextlib.contextmanager
    def reading(self, rename: Callable[[str], str] = str) -> Iterator[Weights]:
        """Once only. Ask it for `known_as(module)`. A tensor that is left over is an error."""
        if self._tensors is None:
            raise unsupported("loading weights a second time", "start vLLM again")
        weights = _Weights(_Store(_Index(self._tensors), self._quantization, rename))
        self._tensors, default = None, torch.get_default_dtype()
        torch.set_default_dtype(torch.float32)  # vLLM loads with the model's type as the default
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield weights
        finally:
            torch.set_default_dtype(default)
        weights.check_all_read(())
        for name in self._slots:
            delattr(self._layer, name)


def known_as(module: str) -> str:
    return store.unwrapped(f"{module}.weight").removesuffix(".weight")


def cast(weight: Weight, dtype: torch.dtype) -> Weight:
    """Floats take the model's type, unless that would only widen them."""
    return weight.to(dtype) if isinstance(weight, Tensor) and dtype != torch.float32 else weight


class _Index(index.Index):
    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = tensors
        self._entries = {
            name: index.Entry(_TYPE_NAMES.get(each.dtype, str(each.dtype)), each.shape, Path(), 0)
            for name, each in tensors.items()
        }

    def read(self, names: Sequence[str], device: torch.device, run: slice | None = None) -> Tensor:
        return self.read_slice(names, device, () if run is None else (run,))

    def read_slice(
        self, names: Sequence[str], device: torch.device, tensor_slice: TensorSlice
    ) -> Tensor:
        tensor_slices = [self._tensors[name][tensor_slice] for name in names]
        stack = tensor_slices[0].new_empty(len(names), *tensor_slices[0].shape, device=device)
        for place, values in zip(stack, tensor_slices, strict=True):
            place.copy_(values)
        return stack


class _Store(store.Store):
    _index: _Index

    def read_slice(
        self, names: Sequence[str], device: torch.device, tensor_slice: TensorSlice
    ) -> Tensor:
        self.unread.difference_update(names)
        return self._index.read_slice(list(map(self.stored_name, names)), device, tensor_slice)


class _Weights(Weights):
    def __init__(self, held: _Store) -> None:
        self._store = held
