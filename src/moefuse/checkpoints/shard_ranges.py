"""A rank's range of a matrix's rows or columns, decoded from no more bytes than it needs."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moefuse import formats
from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.layouts import BadTensor, Shape
from moefuse.checkpoints.layouts.spans import Shapes, Spans
from moefuse.checkpoints.store import Parts, Store
from moefuse.checkpoints.tensor_slices import TensorSlice
from moefuse.formats import Weight

ROWS, COLUMNS = 0, 1
_ORDERS = ("g_idx", "weight_g_idx")
_SHORTEST = 32  # of fewer codes, the number of words would not tell a reader their width


class ShardRange(NamedTuple):
    """A range of columns starts on a group's edge, in a matrix whose groups are in order."""

    axis: int
    run: slice

    def of(self, shape: Shape) -> Shape:
        size = self.run.stop - self.run.start
        return (size, shape[1]) if self.axis == ROWS else (shape[0], size)

    def widened(self, unit: int, size: int) -> "ShardRange":
        """Out to the nearest multiples of `unit`, in an axis of `size`."""
        start, stop = self.run.start // unit * unit, -(-self.run.stop // unit) * unit
        return ShardRange(self.axis, slice(start, min(stop, size)))

    def within(self, wider: "ShardRange") -> slice:
        return slice(self.run.start - wider.run.start, self.run.stop - wider.run.start)


@dataclass(frozen=True)
class Matrices:
    """Matrices that are stored alike. `fetch` gives a part of each, stacked, or a slice of it."""

    store: Store
    module: str
    parts: Parts
    shape: Shape
    shapes: Shapes
    fetch: Callable[[str, TensorSlice | None], Tensor]

    def read(self, shard_range: ShardRange | None = None) -> Weight:
        """Where the tensors are not as expected, the whole is read, for its reader to judge."""
        if shard_range is None or shard_range.of(self.shape) == self.shape:
            return self._decode(self.shape, lambda part: self.fetch(part, None))
        if (spans := self._spans) is not None:
            wide = self._widened(shard_range, spans)
            with contextlib.suppress(CheckpointError):
                fetch = functools.partial(self._fetch_range, shard_range=wide, spans=spans)
                weight = self._decode(wide.of(self.shape), fetch)
                if _has_groups_of(weight, spans.group_size):
                    return _slice(weight, shard_range.axis, shard_range.within(wide))
        return _slice(self.read(), shard_range.axis, shard_range.run)

    def group_size(self) -> int | None:
        """None for floats. A scale for each row is one group."""
        if self._spans is not None:
            return self._spans.group_size
        weight = self.read()
        return None if isinstance(weight, Tensor) else weight.group_size or self.shape[1]

    def is_shuffled(self) -> bool:
        """Also if the config promises an order that is not stored, which reading all will show."""
        layout, config = self.store.layout(self.module, self.parts)
        for part in _ORDERS:
            if part in layout.parts and part in self.parts:
                with self.store.blame(self.module, self.parts):
                    groups = self.fetch(part, None)
                return groups.ndim != 2 or bool((groups[:, 1:] < groups[:, :-1]).any())
        takes_order = any(part in layout.parts for part in _ORDERS)
        return takes_order and config is not None and any(rule.shuffled for rule in config.rules)

    def _decode(self, shape: Shape, fetch: Callable[[str], Tensor]) -> Weight:
        return self.store.decode(self.module, self.parts, shape, fetch)

    @functools.cached_property
    def _spans(self) -> Spans | None:
        """None unless every tensor has just the shape that they imply."""
        try:
            spans = self.store.layout(self.module, self.parts)[0].spans(self.shapes, self.shape)
        except BadTensor:
            return None
        stored = {part: axes for part, axes in spans.parts.items() if part in self.shapes}
        for part, axes in stored.items():
            if len(axes) != len(self.shapes[part]):
                return None
            for span, extent in zip(axes, self.shapes[part], strict=True):
                if span is not None and extent != math.ceil(self.shape[span.axis] / span.size):
                    return None
        return Spans(spans.group_size, stored)

    def _widened(self, shard_range: ShardRange, spans: Spans) -> ShardRange:
        """To whole entries of every tensor, but for those that serve the entire axis."""
        size, all_spans = (
            self.shape[shard_range.axis],
            (s for axes in spans.parts.values() for s in axes),
        )
        sizes = (span.size for span in all_spans if span and span.axis == shard_range.axis)
        start = max(0, min(shard_range.run.start, size - _SHORTEST))
        long_enough = ShardRange(
            shard_range.axis, slice(start, max(shard_range.run.stop, start + _SHORTEST))
        )
        return long_enough.widened(math.lcm(*(s.numerator for s in sizes if s < size)), size)

    def _fetch_range(self, part: str, shard_range: ShardRange, spans: Spans) -> Tensor:
        if part == "weight_shape":
            stated = self.fetch(part, None)
            if any(each != list(self.shape) for each in stated.tolist()):
                raise BadTensor(part, "does not fit")
            return stated.new_tensor(shard_range.of(self.shape)).expand_as(stated)
        if part not in spans.parts:
            return self.fetch(part, None)
        tensor_slice = tuple(
            slice(shard_range.run.start // span.size, math.ceil(shard_range.run.stop / span.size))
            if span is not None and span.axis == shard_range.axis
            else slice(None)
            for span in spans.parts[part]
        )
        tensor = self.fetch(part, tensor_slice)
        if part in _ORDERS and shard_range.axis == COLUMNS and spans.group_size:
            return torch.where(
                tensor < 0, tensor, tensor - shard_range.run.start // spans.group_size
            )
        return tensor


def _has_groups_of(weight: Weight, size: int | None) -> bool:
    """A reader infers the size from shapes, and a range's might suggest another."""
    columns = formats.shape_of(weight)[-1]
    found = formats.format_of(weight).group_size
    return min(found or columns, columns) == min(size or columns, columns)


def _slice(weight: Weight, axis: int, run: slice) -> Weight:
    return (formats.slice_rows if axis == ROWS else formats.slice_columns)(weight, run)
