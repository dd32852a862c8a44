"""One rank's part of a layer. The ranks' results sum to the whole; nothing here communicates."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moefuse import formats
from moefuse.formats import ActivationFormat, Weight
from moefuse.layers.banks import Biases, Projections
from moefuse.layers.experts import Experts, fused_experts, pack_experts
from moefuse.layers.linear import pack_linear
from moefuse.layers.moe import FusedMoE
from moefuse.layers.packing import sort_columns
from moefuse.spec import Activation, Routing, Shard


@dataclass(frozen=True)
class WholeExperts:
    """A layer's experts before they are shared out.

    `read(run, cut)` gives a run of like experts. It may give their whole width, and has to where
    down has act-order; otherwise the `cut` of it is enough.
    """

    read: Callable[[slice, slice], Projections]
    count: int
    width: int
    unit: int  # `formats.column_unit` of down's groups
    biases: Biases = (None, None, None)
    kinds: Sequence[Hashable] | None = None


class ExpertsPart(nn.Module):
    """A rank's part of a layer's experts, called with the whole layer's ids. It may be empty."""

    expert_map: Tensor | None

    def __init__(self, experts: Experts | None, count: int, expert_map: Tensor | None) -> None:
        super().__init__()
        self.experts, self.num_experts = experts, count
        self.register_buffer("expert_map", expert_map, persistent=False)

    def forward(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        if self.experts is None:
            return torch.zeros_like(x)
        return fused_experts(x, self.experts, weights, ids, expert_map=self.expert_map)

    def with_routing(self, routing: Routing, bias: Tensor | None = None) -> nn.Module:
        """A module that takes x and the router's logits, as `FusedMoE` does."""
        if self.experts is None:
            return Nothing()
        return FusedMoE(routing, self.experts, bias=bias, expert_map=self.expert_map)


class Nothing(nn.Module):
    """What a rank that holds none of a layer adds to a result `width` wide, or as wide as x."""

    def __init__(self, width: int | None = None) -> None:
        super().__init__()
        self._width = width

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], self._width or x.shape[-1])


def expert_map(count: int, shard: Shard) -> Tensor:
    """int32 [count]: each expert's place on this rank, or -1."""
    own = shard.cut(count)
    places = torch.full((count,), -1, dtype=torch.int32, device="cpu")
    places[own] = torch.arange(own.stop - own.start, device="cpu")
    return places


def cut_projections(projections: Projections, cut: slice) -> tuple[Projections, Tensor | None]:
    """A cut of the width of [E, ...] weights, and which rows [E, n] it took if not `cut` itself.

    Shuffled groups have no edges, so down's columns are sorted first, and gate and up follow them.
    """
    gate, up, down = projections
    down, order = sort_columns(down)
    rows = None if order is None else order[:, cut]

    def take(weight: Weight) -> Weight:
        return (
            formats.slice_rows(weight, cut) if rows is None else formats.gather_rows(weight, rows)
        )

    return (None if gate is None else take(gate), take(up), formats.slice_columns(down, cut)), rows


def shard_experts(
    whole: WholeExperts,
    shard: Shard,
    device: torch.device,
    activation: str | Activation = "silu",
    activations: ActivationFormat | None = None,
) -> ExpertsPart:
    """Packs this rank's experts, or its slice of each."""
    own, cut, places = slice(0, whole.count), slice(0, whole.width), None
    if not shard.by_expert:
        cut = shard.cut(whole.width, whole.unit)
    elif shard.ranks > 1:
        own, places = shard.cut(whole.count), expert_map(whole.count, shard).to(device)
    if own.start == own.stop or cut.start == cut.stop:
        return ExpertsPart(None, whole.count, None)
    *inner, outer = (None if bias is None else bias[own] for bias in whole.biases)
    gate_bias, up_bias = (None if bias is None else bias[:, cut].clone() for bias in inner)

    def read(run: slice) -> Projections:
        projections = whole.read(slice(own.start + run.start, own.start + run.stop), cut)
        if formats.shape_of(projections[1])[1] == cut.stop - cut.start:
            return projections
        projections, rows = cut_projections(projections, cut)
        # Only now is act-order known. A bank takes its biases after all its weights.
        for kept, bias in zip((gate_bias, up_bias), inner, strict=True):
            if rows is not None and kept is not None and bias is not None:
                kept[run] = bias[run].gather(1, rows.to(bias.device, torch.int64))
        return projections

    biases = gate_bias, up_bias, outer if cut.start == 0 else None
    kinds = None if whole.kinds is None else whole.kinds[own]
    count = own.stop - own.start
    experts = pack_experts(read, count, device, activation, biases, activations, kinds)
    return ExpertsPart(experts, whole.count, places)


class Gathering(nn.Module):
    """A linear layer whose column j meets input `indices[j]`."""

    indices: Tensor

    def __init__(self, linear: nn.Module, indices: Tensor) -> None:
        super().__init__()
        self.linear = linear
        self.register_buffer("indices", indices, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x.index_select(-1, self.indices))


def pack_columns(
    weight: Weight,
    columns: slice,
    bias: Tensor | None,
    device: torch.device,
    activations: ActivationFormat | None = None,
) -> nn.Module:
    """Takes only these inputs of a whole matrix. The part that starts at 0 adds the bias."""
    part, indices = formats.take_columns(weight, columns)
    linear = pack_linear(part, bias if columns.start == 0 else None, device, activations)
    return linear if indices is None else Gathering(linear, indices.to(device))
