"""The CPU backend: the C++ core in `csrc/`, with one instance for each instruction set."""

import dataclasses

import torch
from torch import Tensor

from moefuse import formats
from moefuse.backends.cpu.core import (
    _core,
    native_bank,
    native_layout,
    native_matrix,
    native_routing,
)
from moefuse.backends.cpu.huge_pages import empty_bytes
from moefuse.backends.interface import Backend, Bank, Layout, Packed
from moefuse.formats import QuantizedWeight, Scheme, Weight
from moefuse.formats.quantize import scale_type
from moefuse.spec import Routing

_DESCRIPTIONS = {
    "portable": "portable C++",
    "avx2": "AVX2",
    "avx512-vnni": "AVX-512 VNNI",
    "amx": "AMX and AVX-512 VNNI",
    "neon-dot": "NEON dot product",
}


def _tensors(weight: Weight) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    if isinstance(weight, Tensor):
        return weight, None, None, None
    scales = weight.scales.view(torch.uint8) if weight.element == "fp4" else weight.scales
    return weight.codes, scales, weight.zeros, weight.global_scale


def _empty(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")  # whatever torch's default device is


class Native(Backend):
    has_decoder = True

    def __init__(self, name: str) -> None:
        self._kernels = _core.kernels_named(name)
        self.name = name
        self.description = _DESCRIPTIONS[name]
        if name == "avx512-vnni" and _core.is_amx_withheld():
            self.description += " (the operating system refuses AMX)"
        if not _core.is_threaded:
            self.description += ", one thread (built without OpenMP)"

    def activation_elements(self, device: torch.device) -> tuple[str, ...]:
        return "int8", "float"

    def choose_activations(
        self, format: formats.Format, wanted: formats.ActivationFormat | None
    ) -> formats.ActivationFormat:
        has_integer_kernel = format.is_integer or format.element == "fp4"
        rounds = has_integer_kernel and wanted != formats.FLOAT_ACTIVATIONS
        return formats.ActivationFormat("int8" if rounds else "float")

    def quantize(self, weight: Tensor, scheme: Scheme) -> QuantizedWeight:
        *rows, columns = weight.shape
        group_size = min(scheme.group_size or columns, columns)
        groups = -(-columns // group_size)
        codes = _empty(*rows, columns, dtype=torch.uint8)
        scales = _empty(*rows, groups, dtype=scale_type(weight))
        zeros = None if scheme.symmetric else _empty(*rows, groups, dtype=torch.uint8)
        rule = scheme.code_bits, scheme.step_fractions, scheme.emphasis
        self._kernels.round(weight.contiguous(), columns, group_size, *rule, codes, scales, zeros)
        if scheme.lowest_code:
            codes += scheme.lowest_code
        format = formats.Format(scheme.element, group_size if groups > 1 else None)
        return formats.assemble(format, codes, scales, zeros)

    def narrowest(self, weight: Weight, layout: Layout) -> Layout:
        if isinstance(weight, Tensor) or weight.element != "int8" or weight.zeros is not None:
            return layout
        least, most = weight.codes.aminmax()
        fits = least >= 128 - 32 and most < 128 + 32
        return dataclasses.replace(layout, stored_bits=6) if fits else layout

    def pack(self, weight: Weight, layout: Layout) -> Tensor:
        expert_bytes = native_layout(layout).expert_bytes
        data = empty_bytes(formats.shape_of(weight)[0], expert_bytes)
        self.pack_into(weight, layout, data)
        return data

    def empty_stack(self, experts: int, first: Tensor) -> Tensor:
        return empty_bytes(experts, first.shape[1])

    def pack_into(self, weight: Weight, layout: Layout, data: Tensor) -> None:
        native_layout(layout).pack(*_tensors(formats.map_tensors(weight, Tensor.contiguous)), data)

    def unpack(self, data: Tensor, layout: Layout) -> Weight:
        native, format = native_layout(layout), layout.format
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
                _empty(*rows, 1, dtype=torch.float32) if format.has_global_scale else None,
            )
        native.unpack(*_tensors(weight), data.contiguous())
        return weight

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        tokens, experts = logits.shape
        weights = _empty(tokens, routing.top_k, dtype=torch.float32)
        ids = _empty(tokens, routing.top_k, dtype=torch.int32)
        self._kernels.route(logits, experts, native_routing(routing), bias, weights, ids)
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
        self._kernels.experts(x, native_bank(bank, expert_map), weights, ids, out)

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
        self._kernels.moe(
            x, native_bank(bank, expert_map), logits, native_routing(routing), bias, out
        )

    def products(self, x: Tensor, weight: Packed, ids: Tensor, out: Tensor) -> None:
        self._kernels.products(x, native_matrix(weight), ids, out)

    def linear(self, x: Tensor, weight: Packed, out: Tensor) -> None:
        self._kernels.linear(x, native_matrix(weight), out)


def create(name: str) -> Backend:
    """Raises ValueError if this CPU or this build lacks the instruction set."""
    return Native(name)


def fastest(device: torch.device) -> str:
    return _core.fastest_kernels()
