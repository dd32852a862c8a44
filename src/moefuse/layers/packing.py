"""Packing weights for the backend of their device, and the module that keeps them safe."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from moefuse import backends, formats
from moefuse.backends import Layout, Packed
from moefuse.formats import FLOAT_ACTIVATIONS, ActivationFormat, QuantizedWeight, Scheme, Weight

# Few enough that the temporaries of one step stay small beside a layer, and in the CPU's cache.
# On a GPU, enough that a step's kernels outlast their launches.
_VALUES_PER_STEP = {"cpu": 1 << 22, "cuda": 1 << 25}


def expert_runs(
    experts: int, values_per_expert: int, device: torch.device, start: int = 0
) -> Iterator[slice]:
    step = max(1, _VALUES_PER_STEP[device.type] // values_per_expert)
    return (slice(first, min(first + step, experts)) for first in range(start, experts, step))


def check_activations(wanted: ActivationFormat | None, device: torch.device) -> None:
    backend = backends.select(device)
    if wanted and not wanted.optional and wanted.element not in backend.activation_elements(device):
        raise ValueError(
            f"activation_dtype={wanted.element!r} is not offered on {device} by the "
            f"{backend.name} backend; use 'float' or leave it out"
        )


def quantize(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    return backends.select(weight.device).quantize(weight, scheme)


def sort_columns(weight: Weight) -> tuple[Weight, Tensor | None]:
    if isinstance(weight, QuantizedWeight) and (core := backends.unpacker(weight.codes.device)):
        return formats.sort_columns(weight, core.take_columns)
    return formats.sort_columns(weight)


def same_order(first: Tensor | None, second: Tensor | None) -> bool:
    return first is second if first is None or second is None else torch.equal(first, second)


def with_order(orders: Tensor | None, experts: int, run: slice, order: Tensor) -> Tensor:
    """Enter a run's column orders. Experts that never get one keep their columns as they are."""
    if orders is None:
        with torch.inference_mode(False):
            in_order = torch.arange(order.shape[1], dtype=torch.int32, device=order.device)
            orders = in_order.repeat(experts, 1)
    orders[run] = order
    return orders


class Packer:
    """Packs a stack of matrices a few experts at a time, straight into its final buffer."""

    def __init__(
        self, experts: int, device: torch.device, activations: ActivationFormat | None
    ) -> None:
        check_activations(activations, device)
        self._experts, self._device = experts, device
        self._backend = backends.select(device)
        self._wanted = activations
        self._packed: Packed | None = None
        self._order: Tensor | None = None
        self._block_scales = True  # so far

    def add(self, run: slice, weight: Weight, order: Tensor | None = None) -> None:
        """`weight` is [experts in the run, parts, rows, columns], sorted, on any device."""
        format, (_, parts, rows, columns) = formats.format_of(weight), formats.shape_of(weight)
        activations = self._backend.choose_activations(format, self._wanted)
        layout = Layout(self._backend.name, format, parts, rows, columns, activations=activations)
        if self._experts == 1:  # of several, a later one might not fit
            layout = self._backend.narrowest(weight, layout)
        if self._packed is not None and layout != self._packed.layout:
            first = self._packed.layout
            raise ValueError(
                f"experts of one kind must be alike, but there are {first.format} "
                f"[{first.rows}, {first.columns}] and {format} [{layout.rows}, {layout.columns}]"
            )
        weight = formats.to_device(weight, self._device)
        self._block_scales &= activations.is_quantized and formats.has_block_scales(weight)
        if self._packed is None:
            whole = self._final_buffer(run, self._backend.pack(weight, layout))
            self._packed = Packed(layout, whole)
        else:
            self._backend.pack_into(weight, layout, self._packed.data[run])
        if order is not None:
            self._order = with_order(self._order, self._experts, run, order.to(self._device))

    def _final_buffer(self, run: slice, first: Tensor) -> Tensor:
        """Never an inference tensor, which could not enter a traced or differentiated call."""
        owns_storage = first.untyped_storage().nbytes() == first.nbytes
        if len(first) == self._experts and owns_storage and not first.is_inference():
            return first  # a third copy of a model's head would be the peak of loading
        with torch.inference_mode(False):
            whole = self._backend.empty_stack(self._experts, first)
        whole[run] = first
        return whole

    def finish(self, bias: Tensor | None = None) -> Packed:
        assert self._packed is not None
        layout = dataclasses.replace(self._packed.layout, block_scales=self._block_scales)
        return Packed(layout, self._packed.data, bias, self._order)


def unpack(packed: Packed, run: slice = slice(None)) -> Weight:
    return backends.named(packed.layout.backend).unpack(packed.data[run], packed.layout)


def move(packed: Packed, device: torch.device, activations: ActivationFormat | None) -> Packed:
    """The same weights on another device, repacked if that multiplies them in another way."""
    layout, experts = packed.layout, len(packed.data)
    bias, order = (
        each if each is None else each.to(device) for each in (packed.bias, packed.order)
    )
    backend = backends.select(device)
    try:
        check_activations(activations, device)
        chosen = backend.choose_activations(layout.format, activations)
    except ValueError as refusal:  # which would leave a model's modules on two devices
        warnings.warn(f"weights get float activations on {device}, as {refusal}", stacklevel=1)
        chosen = activations = FLOAT_ACTIVATIONS
    if (backend.name, chosen) == (layout.backend, layout.activations):
        return dataclasses.replace(packed, data=packed.data.to(device), bias=bias, order=order)
    packer = Packer(experts, device, activations)
    for run in expert_runs(experts, layout.parts * layout.rows * layout.columns, device):
        packer.add(run, unpack(packed, run))
    moved = dataclasses.replace(packer.finish(bias), order=order)
    return batch_invariant(moved) if layout.batch_invariant else moved


def batch_invariant(packed: Packed) -> Packed:
    layout = dataclasses.replace(packed.layout, batch_invariant=True)
    return dataclasses.replace(packed, layout=layout)


def as_bits(values: Tensor | None) -> Tensor | None:
    """float32 kept in an integer buffer, where `.to(bfloat16)` cannot round it."""
    return None if values is None else values.view(torch.int32)


def from_bits(bits: Tensor | None) -> Tensor | None:
    return None if bits is None else bits.view(torch.float32)


class PackedModule(nn.Module):
    """A module whose buffers follow it between devices, but are never cast and never saved."""

    def _device(self) -> torch.device:
        raise NotImplementedError

    def _move(self, device: torch.device) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # `.to`, `.cuda` and `.half` all arrive as a function of a tensor; a probe shows its aim.
        here = self._device()
        target = fn(torch.empty(0, dtype=torch.uint8, device=here)).device
        if target != here:
            self._move(target)
        buffers, self._buffers = self._buffers, {}
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers = buffers

    def _refuse_saving(self, *arguments: Any, **options: Any) -> NoReturn:
        raise RuntimeError(
            f"moefuse.{type(self).__name__} cannot be saved, pickled or loaded from a state dict: "
            "its packed layout is private. Keep the checkpoint or the tensors that it came from"
        )

    __getstate__ = _save_to_state_dict = _load_from_state_dict = _refuse_saving

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(super().__getstate__(), memo))
        return twin
