"""Finds a layer's experts under any of their spellings, and gives them as gate, up and down."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse import formats
from moefuse.checkpoints.projections import Projection, Separate, Stacked, stacked_parts
from moefuse.checkpoints.shard_ranges import COLUMNS, ROWS, ShardRange
from moefuse.checkpoints.spellings import GATED, UNGATED
from moefuse.checkpoints.store import Store, without_zeros
from moefuse.formats import Weight

_SEPARATE_PATTERNS = ("{prefix}.{expert}.{name}", "{prefix}.{name}s.{expert}")


@dataclass(frozen=True)
class ExpertsShape:
    """What the model expects of a layer's experts, and how its family lays out a stack of them."""

    count: int
    hidden: int
    width: int
    gated: bool = True
    has_bias: bool = False
    interleaved: bool = False  # where gate and up are one tensor, its rows alternate
    transposed: bool = False  # a stack is [E, in, out], unless its shapes show otherwise


class StoredExperts:
    """`kinds` are equal for experts that are stored alike. `biases` are gate's, up's and down's."""

    def __init__(
        self, store: Store, prefix: str, shape: ExpertsShape, device: torch.device
    ) -> None:
        self._shape, self._device = shape, device
        self._projections = projections = find_projections(store, prefix, shape)
        self._drop_zeros = store.zeros_are_needless([m for p in projections for m in p.matrices])
        self._joined = shape.gated and len(projections) == 2
        self.kinds: Sequence[Hashable] = [
            tuple(each.kind(expert) for each in projections) for expert in range(shape.count)
        ]
        self.biases = self._read_biases() if shape.has_bias else (None, None, None)

    def read(self, run: slice, cut: slice | None = None) -> tuple[Weight | None, Weight, Weight]:
        """Gate, up and down of a run of one kind; only a `cut` of their width, if that can be."""
        *inner, outer = self._projections
        device, width = self._device, self._shape.width
        if cut in (None, slice(0, width)) or any(m.is_shuffled() for m in outer.alike(run, device)):
            cut = None
        if self._joined:
            first = self._read_halves(run, cut)
        else:
            first = [each.read(run, device, cut and ShardRange(ROWS, cut)) for each in inner]
        weights = *first, outer.read(run, device, cut and ShardRange(COLUMNS, cut))
        *first, down = map(without_zeros, weights) if self._drop_zeros else weights
        return first[0] if self._shape.gated else None, first[-1], down

    def group_sizes(self) -> set[int | None]:
        """Of down, in all the experts. None stands for floats."""
        examples = {kind: slice(expert, expert + 1) for expert, kind in enumerate(self.kinds)}
        down = self._projections[-1]
        return {down.alike(run, self._device)[0].group_size() for run in examples.values()}

    def pass_over(self) -> None:
        """Other ranks read what this one does not."""
        for projection in self._projections:
            projection.pass_over()

    def _halves(self, width: int) -> tuple[slice, slice]:
        if self._shape.interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(0, width), slice(width, None)

    def _read_halves(self, run: slice, cut: slice | None) -> list[Weight]:
        joined, width = self._projections[0], self._shape.width
        if cut is not None and not self._shape.interleaved:
            halves = (ShardRange(ROWS, slice(at + cut.start, at + cut.stop)) for at in (0, width))
            return [joined.read(run, self._device, half) for half in halves]
        both = joined.read(
            run, self._device, cut and ShardRange(ROWS, slice(2 * cut.start, 2 * cut.stop))
        )
        return [formats.slice_rows(both, half) for half in self._halves(width)]

    def _read_biases(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        *inner, outer = (projection.bias() for projection in self._projections)
        if self._joined:
            inner = [inner[0][:, half] for half in self._halves(self._shape.width)]
        return inner[0] if self._shape.gated else None, inner[-1], outer


def find_projections(store: Store, prefix: str, shape: ExpertsShape) -> Sequence[Projection]:
    """The spelling of which most is stored, so that a missing tensor is named in that spelling."""

    def module(pattern: str, name: str, expert: int) -> str:
        return pattern.format(prefix=prefix, name=name, expert=expert)

    def share_stored(spelling: tuple[str | None, Sequence[str]]) -> float:
        pattern, names = spelling
        if pattern is None:
            found = [stacked_parts(store, f"{prefix}.{name}") for name in names]
        else:
            ends = 0, shape.count - 1
            found = [store.parts(module(pattern, name, e)) for name in names for e in ends]
        return sum(map(bool, found)) / len(found)

    all_names = GATED if shape.gated else UNGATED
    spellings = [(pattern, names) for pattern in (*_SEPARATE_PATTERNS, None) for names in all_names]
    pattern, names = max(spellings, key=share_stored)
    joined = shape.gated and len(names) == 2
    first = (2 * shape.width if joined else shape.width, shape.hidden)
    sizes = dict.fromkeys(names[:-1], first) | {names[-1]: (shape.hidden, shape.width)}
    if pattern is not None:
        return [
            Separate(store, [module(pattern, name, e) for e in range(shape.count)], size)
            for name, size in sizes.items()
        ]
    with_halves = names[0] if joined and not shape.interleaved else None
    stacks = [
        Stacked(store, f"{prefix}.{name}", shape.count, size, halves=name == with_halves)
        for name, size in sizes.items()
    ]
    # A square matrix does not show its orientation, but it shares that of its neighbours.
    shown = (answer for stack in stacks if (answer := stack.looks_transposed()) is not None)
    transposed = next(shown, shape.transposed)
    for stack in stacks:
        stack.transposed = transposed
    return stacks
