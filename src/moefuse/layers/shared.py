"""A shared MLP as one or two more experts of a layer, which then needs no launch for it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse import backends, formats
from moefuse.backends import Bank, Packed
from moefuse.layers import packing
from moefuse.layers.experts import Experts, pack_experts
from moefuse.layers.linear import Linear
from moefuse.layers.moe import FusedMoE
from moefuse.layers.sharding import cut_projections
from moefuse.spec import MAX_EXPERTS, Activation

_MOST_SHARED = 2  # they are a copy, and a wider MLP fills the GPU by itself


def join_shared(
    moe: Any, mlp: Sequence[Any], activation: Activation
) -> Callable[[Tensor, Tensor], Tensor] | None:
    """`moe` plus the MLP of this gate, up and down; or None if it is stored unlike the experts.

    The result takes tokens and logits as `Backend.moe` does.
    """
    if type(moe) is not FusedMoE or type(moe.experts) is not Experts or moe._expert_map is not None:
        return None
    routed, *others = moe.experts._packed()
    if others or routed.up is not None or routed.activation != activation:
        return None
    if not all(type(each) is Linear and _is_bare(each._packed()) for each in mlp):
        return None
    layout, routing, bias = routed.down.layout, moe.routing, packing.from_bits(moe._bias)
    backend = backends.named(layout.backend)
    count, rest = divmod(mlp[2].in_features, layout.columns)
    room = backend.most_slots_with_shared - routing.top_k, MAX_EXPERTS - routed.down.count
    if rest or count > min(_MOST_SHARED, *room) or not all(map(_is_bare, routed.matrices)):
        return None
    if (shared := _as_experts(mlp, count, layout.batch_invariant)) is None:
        return None
    pairs = list(zip(routed.matrices, shared.matrices, strict=False))
    if shared.up is not None or any(own.layout != more.layout for own, more in pairs):
        return None
    gate_up, down = (dataclasses.replace(own, shared=more.data) for own, more in pairs)
    bank = Bank(gate_up, down, activation)

    def run(x: Tensor, logits: Tensor) -> Tensor:
        out = torch.empty_like(x)
        backend.moe(x, bank, logits, routing, bias, None, out)
        return out

    return run


def _is_bare(matrix: Packed) -> bool:
    return matrix.bias is None and matrix.order is None


def _as_experts(mlp: Sequence[Linear], count: int, batch_invariant: bool) -> Bank | None:
    """Each gets an equal run of the hidden values. None if that would cut a group of scales."""
    whole: Any = [
        formats.map_tensors(packing.unpack(each._packed()), lambda tensor: tensor[0, 0])
        for each in mlp
    ]
    width = mlp[2].in_features // count
    if count > 1 and width % (formats.format_of(whole[2]).group_size or 1):
        return None
    cuts: Any = [
        cut_projections(whole, slice(first, first + width))[0]
        for first in range(0, count * width, width)
    ]

    def read(run: slice) -> Any:
        return tuple(map(formats.stack, zip(*cuts[run], strict=True)))

    experts = pack_experts(read, count, mlp[2]._device(), activations=mlp[2]._activations)
    return experts._set_batch_invariant(batch_invariant)._packed()[0]
