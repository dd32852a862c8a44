"""Packs a layer's experts into banks, each of like experts, and reads their values back."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse import formats
from moefuse.backends import Bank, Packed
from moefuse.formats import ActivationFormat, Weight
from moefuse.layers import packing
from moefuse.ops.checks import FLOATS, check_tensor
from moefuse.spec import MAX_HIDDEN, MAX_SIDE, Activation, check_size

Projections = tuple[Weight | None, Weight, Weight]  # gate, up, down
Biases = tuple[Tensor | None, Tensor | None, Tensor | None]


@dataclass(frozen=True)
class Source:
    """A layer's experts before packing. `read` gives a run of like experts."""

    read: Callable[[slice], Projections]
    device: torch.device
    activation: Activation
    biases: Biases
    activations: ActivationFormat | None


def check_shapes(projections: Projections) -> None:
    gate, up, down = (
        None if each is None else list(formats.shape_of(each)) for each in projections
    )
    if up is None or len(up) != 3 or 0 in up:
        raise ValueError(f"up must have the shape [E, I, H], not {up}")
    if gate not in (None, up):
        raise ValueError(f"gate must have the shape of up, {up}, not {gate}")
    if down != (expected := [up[0], up[2], up[1]]):
        raise ValueError(f"down must have the shape [E, H, I] = {expected}, not {down}")
    check_size("up", up[1], MAX_SIDE, "rows", "sum several narrower experts")
    check_size("up", up[2], MAX_HIDDEN, "columns", "run the projections as Linear layers")


def pack_banks(source: Source, kinds: Sequence[Hashable]) -> list[tuple[Bank, Tensor | None]]:
    """A bank for each kind of expert, with the order of its hidden rows if that was changed."""
    packed = []
    for kind in dict.fromkeys(kinds):
        chosen = [expert for expert, each in enumerate(kinds) if each == kind]
        builder = _Builder(source, chosen, joined=True)
        if not builder.add_all():
            builder = _Builder(source, chosen, joined=False)
            builder.add_all()
        packed.append((builder.finish(len(kinds)), builder.hidden_order))
    if len({(bank.down.layout.rows, bank.down.layout.columns) for bank, _ in packed}) > 1:
        raise ValueError("the experts of a layer must all have one shape")
    return packed


class _Builder:
    """Down's column order is folded into the rows of gate and up, so it costs nothing to run."""

    def __init__(self, source: Source, chosen: list[int], *, joined: bool) -> None:
        self._source, self._chosen, self._joined = source, chosen, joined
        self._first, self._up, self._down = (
            packing.Packer(len(chosen), source.device, source.activations) for _ in range(3)
        )
        self.hidden_order: Tensor | None = None  # on the CPU: only `values` needs it

    def add_all(self) -> bool:
        """False if gate and up were to be joined, but differ in format or in column order."""
        return self._add(slice(0, 1)) and all(map(self._add, self._later_runs()))

    def _later_runs(self) -> Iterator[slice]:
        """Positions in the bank whose experts are neighbours in the source."""
        places = range(1, len(self._chosen))
        for _, group in itertools.groupby(places, lambda place: self._chosen[place] - place):
            neighbours, values = list(group), math.prod(self._sizes)
            yield from packing.expert_runs(
                neighbours[-1] + 1, values, self._source.device, start=neighbours[0]
            )

    def _add(self, run: slice) -> bool:
        start = self._chosen[run.start]
        projections = self._source.read(slice(start, start + run.stop - run.start))
        check_shapes(projections)
        self._sizes = formats.shape_of(projections[1])[1:]
        *parts, (down, hidden_order) = (
            packing.sort_columns(formats.to_device(weight, self._source.device))
            for weight in projections
            if weight is not None
        )
        self._gated = len(parts) == 2
        if hidden_order is not None:
            parts = [(formats.gather_rows(weight, hidden_order), order) for weight, order in parts]
            self.hidden_order = packing.with_order(
                self.hidden_order, len(self._chosen), run, hidden_order.cpu()
            )
        (first, first_order), (last, last_order) = parts[0], parts[-1]
        if self._joined:
            alike = formats.format_of(first) == formats.format_of(last)
            if not (alike and packing.same_order(first_order, last_order)):
                return False
            self._first.add(run, formats.stack([weight for weight, _ in parts], 1), first_order)
        else:
            self._first.add(run, _one_part(first), first_order)
            self._up.add(run, _one_part(last), last_order)
        self._down.add(run, _one_part(down))
        return True

    def finish(self, count: int) -> Bank:
        source, (gate_bias, up_bias, down_bias) = self._source, self._source.biases
        if not self._gated and (source.activation.kind == "gpt_oss" or gate_bias is not None):
            raise ValueError("an expert without a gate takes neither gate_bias nor 'gpt_oss'")
        gate = {"gate_bias": gate_bias} if self._gated else {}
        first = gate | {"up_bias": up_bias} if self._joined else gate
        inner, outer = ((count, size) for size in self._sizes)
        members = None
        if len(self._chosen) < count:
            members = torch.full((count,), -1, dtype=torch.int32, device=source.device)
            members[self._chosen] = torch.arange(len(self._chosen)).to(members)
        up = None
        if not self._joined:
            up = self._up.finish(self._biases({"up_bias": up_bias}, inner, self.hidden_order))
        return Bank(
            self._first.finish(self._biases(first, inner, self.hidden_order)),
            self._down.finish(self._biases({"down_bias": down_bias}, outer, None)),
            source.activation,
            up,
            members,
        )

    def _biases(
        self, biases: dict[str, Tensor | None], shape: tuple[int, int], order: Tensor | None
    ) -> Tensor | None:
        """[experts in the bank, parts, rows]"""
        if all(bias is None for bias in biases.values()):
            return None
        stacked = torch.zeros(shape[0], len(biases), shape[1], dtype=torch.float32, device="cpu")
        for part, (name, bias) in enumerate(biases.items()):
            if bias is not None:
                check_tensor(name, bias, shape, FLOATS)
                stacked[:, part] = bias.detach()
        stacked = stacked[self._chosen]
        if order is not None:
            stacked = stacked.gather(2, order[:, None].long().expand_as(stacked))
        return stacked.to(self._source.device)


def _one_part(weight: Weight) -> Weight:
    return formats.map_tensors(weight, lambda tensor: tensor[:, None])


def values(bank: Bank, hidden_order: Tensor | None) -> list[Tensor]:
    """Gate (if there is one), up and down in float32, with rows and columns as they were given."""

    def parts(matrix: Packed) -> list[Tensor]:
        stored = formats.dequantize(packing.unpack(matrix)).unbind(1)
        return [formats.unsort(part, matrix.order, 2) for part in stored]

    inner = parts(bank.gate_up) + ([] if bank.up is None else parts(bank.up))
    down = formats.unsort(parts(bank.down)[0], hidden_order, 2)
    return [*(formats.unsort(part, hidden_order, 1) for part in inner), down]


def map_matrices(bank: Bank, change: Callable[[Packed], Packed]) -> Bank:
    gate_up, down, *up = map(change, bank.matrices)
    return dataclasses.replace(bank, gate_up=gate_up, down=down, up=up[0] if up else None)


def move(bank: Bank, device: torch.device, activations: ActivationFormat | None) -> Bank:
    moved = map_matrices(bank, lambda matrix: packing.move(matrix, device, activations))
    members = None if bank.members is None else bank.members.to(device)
    return dataclasses.replace(moved, members=members)
