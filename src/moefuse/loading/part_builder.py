"""Makes one rank's part of a model's large modules, reading no more than that part needs."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moefuse import formats
from moefuse.checkpoints.adapter import Update
from moefuse.checkpoints.shard_ranges import COLUMNS, ROWS, ShardRange
from moefuse.distributed.modules import Joined, Summed
from moefuse.formats import Scheme
from moefuse.layers import sharding
from moefuse.layers.banks import Projections
from moefuse.loading.builder import Builder, Source, experts_shape
from moefuse.loading.cuts import Plan
from moefuse.loading.options import Options
from moefuse.loading.outline import Outline
from moefuse.spec import Activation


class PartBuilder(Builder):
    def __init__(
        self,
        weights: Source,
        options: Options,
        dtype: torch.dtype,
        updates: Mapping[str, Update],
        outline: Outline,
    ) -> None:
        super().__init__(weights, options, dtype, updates)
        self._large = outline.large
        self.plan = Plan(outline, options.shard, self._unit_of)

    def experts(self, name: str, stock: Any, activation: Activation) -> nn.Module:
        stored = self._weights.experts(name, shape := experts_shape(stock), self._device)
        unit, by_rows = _grouping(
            stored.group_sizes(), self._options.recipe.feed_forward, shape.width
        )

        def read(run: slice, cut: slice) -> Projections:
            return self._prepare_experts(name, stored.read(run, None if by_rows else cut))

        stored.pass_over()
        return sharding.shard_experts(
            sharding.WholeExperts(
                read, shape.count, shape.width, unit, stored.biases, stored.kinds
            ),
            self.plan.shard_of_experts(name),
            self._device,
            activation,
            self._options.activations,
        )

    def linear(self, name: str, stock: Any) -> nn.Module:
        if (cut := self.plan.cuts.get(name)) is None:
            return super().linear(name, stock)
        if cut.shard_range.axis == ROWS:
            rows = self._rows(name, stock, self._options.recipe.inner_scheme(name))
            return self._adapted(name, rows, cut.shard_range)
        part = self._columns(name, stock, cut.shard_range)
        return Summed(part) if cut.is_summed else part

    def head(self, name: str, stock: Any, tied_table: Tensor | None) -> nn.Module:
        widths = self.plan.cut_head(name, stock.out_features)
        part = self._rows(name, stock, self._options.recipe.head, tied_table)
        return Joined(part, stock.in_features, widths)

    def _rows(
        self, name: str, stock: Any, scheme: Scheme | None, whole: Tensor | None = None
    ) -> nn.Module:
        shard_range, bias = self.plan.cuts[name].shard_range, self._bias(name, stock)
        weight = self._matrix(name, stock, shard_range) if whole is None else whole[shard_range.run]
        own_bias = None if bias is None else bias[shard_range.run]
        return self._pack(self._prepare(name, weight, scheme), own_bias)

    def _columns(self, name: str, stock: Any, shard_range: ShardRange) -> nn.Module:
        shape, bias = (stock.out_features, stock.in_features), self._bias(name, stock)
        if shard_range.run.start == shard_range.run.stop:
            self._weights.pass_over(name)
            return sharding.Nothing(stock.out_features)
        unit, by_rows = self._grouping_of(name)
        wide = shard_range.widened(unit, shape[1])
        if by_rows or self._weights.is_shuffled(name, shape):
            wide = ShardRange(COLUMNS, slice(0, shape[1]))
        scheme = self._options.recipe.inner_scheme(name)
        weight = self._prepare(name, self._matrix(name, stock, wide), scheme)
        weight, indices = formats.take_columns(weight, shard_range.within(wide))
        linear = self._pack(weight, bias if shard_range.run.start == 0 else None)
        linear = linear if indices is None else sharding.Gathering(linear, indices)
        return self._adapted(name, linear, shard_range)

    def _grouping_of(self, name: str) -> tuple[int, bool]:
        stock = self._large[name]
        assert isinstance(stock, nn.Linear)
        size = self._weights.group_size(name, (stock.out_features, stock.in_features))
        return _grouping([size], self._options.recipe.inner_scheme(name), stock.in_features)

    def _unit_of(self, name: str) -> int:
        return self._grouping_of(name)[0]


def _grouping(
    stored_sizes: Iterable[int | None], scheme: Scheme | None, columns: int
) -> tuple[int, bool]:
    """The multiple at which to cut, and whether quantizing needs whole rows to find their scales.

    Cut so, a part that is quantized while loading gets the very values that the whole would.
    """
    stored = set(stored_sizes)
    wanted = columns if scheme is None else scheme.group_size or columns
    unit = formats.column_unit((size or wanted for size in stored), columns)
    return unit, None in stored and scheme is not None and wanted >= columns
