"""A decoder layer as the nest of tuples that csrc/python/layers.cpp reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse import backends, formats
from moefuse.backends.cpu.core import native_activation, native_bank, native_matrix, native_routing
from moefuse.backends.decoder import (
    DeltaNetWeights,
    GQAWeights,
    LayerWeights,
    MLAWeights,
    Product,
    Sparse,
)
from moefuse.backends.interface import Bank, Layout, Packed
from moefuse.spec import GQA, MLA, GatedDeltaNet, LayerSpec, Routing

Fields = tuple[Any, ...]
_HALF_ERROR = 1e-3  # of a matrix in float16's normal range; a tenth of what int8 activations lose


class Experts(NamedTuple):
    bank: Bank
    routing: Routing
    selection_bias: Tensor | None
    expert_map: Tensor | None


@dataclass(frozen=True)
class LayerFields:
    """`packed` and `experts` look inside the layers that hold the weights."""

    packed: Callable[[Product], Packed]
    experts: Callable[[Sparse], Experts]
    windows: list[int | None]  # in the order of a step's places

    def __call__(self, layer: LayerSpec, own: LayerWeights) -> Fields:
        kinds: dict[type, Any] = {GQA: self._gqa, MLA: self._mla, GatedDeltaNet: self._delta_net}
        kind = type(layer.attention)
        attention = list(kinds).index(kind), kinds[kind](layer.attention, own.attention)
        dense = None
        if (mlp := own.dense) is not None and layer.dense is not None:
            matrices = self._matrices(mlp.gate, mlp.up, mlp.down)
            dense = native_activation(layer.dense), *matrices, mlp.output_gate, mlp.output_norm
        return (
            *(own.attention_norm, attention, own.feed_forward_norm),
            *(own.sparse and self._sparse(own.sparse), dense),
            *(own.attention_output_norm, own.feed_forward_output_norm, own.output_scale),
        )

    def _matrices(self, *products: Product | None) -> Fields:
        return tuple(
            None if each is None else native_matrix(self.packed(each)) for each in products
        )

    def _rule(self, kind: GQA | MLA, own: GQAWeights | MLAWeights) -> Fields:
        return kind.scale, self.windows.index(kind.window), *own.rotation

    def _gqa(self, kind: GQA, own: GQAWeights) -> Fields:
        return (
            *(kind.heads, kind.kv_heads, kind.head_dim, own.is_gated, self._rule(kind, own)),
            *self._matrices(own.query, own.key, own.value, own.output),
            *(own.query_norm, own.key_norm, own.value_norm, own.sinks),
        )

    def _mla(self, kind: MLA, own: MLAWeights) -> Fields:
        down, query, latent, expansion, output = self._matrices(
            own.query_down, own.query, own.latent, own.expansion, own.output
        )
        halves = _absorbed(self.packed(own.expansion), kind.heads, own.plain_dim)
        return (
            *(kind.heads, kind.rank, kind.rope_dim, own.plain_dim, own.value_dim),
            *(self._rule(kind, own), down, own.query_norm, query, latent, own.latent_norm),
            *(expansion, *map(native_matrix, halves), output),
        )

    def _delta_net(self, kind: GatedDeltaNet, own: DeltaNetWeights) -> Fields:
        return (
            *(kind.key_heads, kind.value_heads, kind.key_dim, kind.value_dim, kind.taps),
            *(self._matrices(*own.inputs), own.convolution, own.log_rates, own.step_bias),
            *(own.norm, *self._matrices(own.output)),
        )

    def _sparse(self, sparse: Sparse) -> Fields:
        bank, routing, bias, expert_map = self.experts(sparse)
        experts = native_bank(bank, expert_map), native_routing(routing), bias
        return *experts, sparse.router, sparse.router_bias, sparse.branch


def _absorbed(expansion: Packed, heads: int, plain_dim: int) -> tuple[Packed, Packed]:
    """For each head, the matrices from its query to the latent, and from that to its value.

    The second keeps its codes. The first is transposed, across its groups, and so becomes floats.
    """
    layout, order = expansion.layout, expansion.order
    backend = backends.named(layout.backend)
    weight = backend.unpack(expansion.data, layout)

    def by_head(rows: slice) -> formats.Weight:
        return formats.map_tensors(
            weight, lambda each: each[0, 0].unflatten(0, (heads, 1, -1))[:, :, rows]
        )

    keys, values = by_head(slice(plain_dim)), by_head(slice(plain_dim, None))
    floats = keys if isinstance(keys, Tensor) else formats.dequantize(keys)
    if (
        layout.activations.is_quantized
        and (floats.half() - floats).norm() <= _HALF_ERROR * floats.norm()
    ):
        floats = floats.to(torch.float16)
    floats = floats.mT if order is None else floats.mT[:, :, order[0].argsort()]
    first = Layout(layout.backend, formats.format_of(floats), 1, layout.columns, plain_dim)
    second = replace(layout, rows=layout.rows // heads - plain_dim)
    orders = None if order is None else order.repeat(heads, 1)
    return Packed(first, backend.pack(floats, first)), Packed(
        second, backend.pack(values, second), order=orders
    )
