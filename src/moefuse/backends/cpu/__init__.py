"""The CPU backend: the C++ core in `csrc/`, with one instance for each instruction set."""

import functools
import math

import torch
from torch import Tensor

from moefuse import formats
from moefuse.backends.interface import Backend, Bank, Layout, Packed
from moefuse.dependencies import DependencyError
from moefuse.formats import Weight
from moefuse.spec import ACTIVATIONS, GROUP_SCORES, SCORINGS, Activation, Routing

# After torch, so that the core finds torch's OpenMP library loaded and shares its threads.
try:
    import moefuse.backends.cpu._core as _core
except ImportError as error:
    raise DependencyError(
        f"moefuse's CPU kernels are not built for this Python ({error}); with a C++ compiler "
        "installed, run `pip install .` in moefuse's source folder"
    ) from error

_DESCRIPTIONS = {"portable": "portable C++", "avx2": "AVX2", "avx512-vnni": "AVX-512 VNNI"}
_ELEMENTS = ("int4", "int8", "float16", "bfloat16", "float32")  # as csrc/types.h numbers them


@functools.cache
def _layout(layout: Layout) -> _core.Layout:
    format = layout.format
    return _core.Layout(
        _ELEMENTS.index(format.element),
        format.group_size or 0,
        _ELEMENTS.index(format.scale_type or "float32"),
        format.has_zeros,
        layout.parts,
        layout.rows,
        layout.columns,
    )


@functools.lru_cache
def _routing(routing: Routing) -> _core.Routing:
    return _core.Routing(
        routing.top_k,
        SCORINGS.index(routing.scoring),
        routing.renormalize,
        routing.groups,
        routing.top_groups or routing.groups,
        GROUP_SCORES.index(routing.group_score or "max"),
        routing.routed_scale,
    )


@functools.lru_cache
def _activation(activation: Activation) -> _core.Activation:
    kind = ACTIVATIONS.index(activation.kind)
    return _core.Activation(kind, activation.limit or math.inf, activation.alpha)


def _matrix(packed: Packed) -> "_core._Matrix":
    return _layout(packed.layout), packed.data, packed.bias, packed.int8_activations


def _bank(bank: Bank) -> "tuple[_core._Matrix, _core._Matrix, _core.Activation]":
    return _matrix(bank.gate_up), _matrix(bank.down), _activation(bank.activation)


def _tensors(weight: Weight) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if isinstance(weight, Tensor):
        return weight, None, None
    return weight.codes, weight.scales, weight.zeros


def _empty(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")  # whatever torch's default device is


class Native(Backend):
    offers_int8_activations = True

    def __init__(self, name: str) -> None:
        self._kernels = _core.kernels_named(name)
        self.name = name
        self.description = _DESCRIPTIONS[name]
        if not _core.is_threaded:
            self.description += ", one thread (built without OpenMP)"

    def pack(self, weight: Weight, layout: Layout) -> Tensor:
        native = _layout(layout)
        data = _empty(formats.shape_of(weight)[0], native.expert_bytes, dtype=torch.uint8)
        native.pack(*_tensors(formats.map_tensors(weight, Tensor.contiguous)), data)
        return data

    def unpack(self, data: Tensor, layout: Layout) -> Weight:
        native, format = _layout(layout), layout.format
        rows = len(data), layout.parts, layout.rows
        weight: Weight
        if format.scale_type is None:
            weight = _empty(*rows, layout.columns, dtype=getattr(torch, format.element))
        else:
            weight = formats.assemble(
                format,
                _empty(*rows, layout.columns, dtype=torch.uint8),
                _empty(*rows, native.groups, dtype=getattr(torch, format.scale_type)),
                _empty(*rows, native.groups, dtype=torch.uint8) if format.has_zeros else None,
            )
        native.unpack(*_tensors(weight), data.contiguous())
        return weight

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        weights = _empty(tokens, routing.top_k, dtype=torch.float32)
        ids = _empty(tokens, routing.top_k, dtype=torch.int32)
        self._kernels.route(logits, experts, _routing(routing), bias, weights, ids)
        return weights, ids

    def experts(
        self,
        x: Tensor,
        bank: Bank,
        weights: Tensor,
        ids: Tensor,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        self._kernels.experts(x, *_bank(bank), expert_map, weights, ids, out)

    def moe(
        self,
        x: Tensor,
        bank: Bank,
        logits: Tensor,
        routing: Routing,
        bias: Tensor | None,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        self._kernels.moe(x, *_bank(bank), expert_map, logits, _routing(routing), bias, out)

    def linear(self, x: Tensor, weight: Packed, out: Tensor) -> None:
        self._kernels.linear(x, _matrix(weight), out)


def create(name: str) -> Backend:
    """Raises ValueError if this CPU or this build lacks the instruction set."""
    return Native(name)


def fastest(device: torch.device) -> str:
    return _core.fastest_kernels()
