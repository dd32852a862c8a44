"""Stands in for a checkpoint's `Weights`, so that a model can be timed from its config alone.

A timing means little unless tokens spread over the experts. Random attention averages over the
sequence, and would make all tokens alike in a few layers, so the embedding is drawn as large as
the sum of all that the layers add to it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse.checkpoints.experts import ExpertsShape
from moefuse.checkpoints.shard_ranges import ShardRange
from moefuse.formats import Scheme, Weight
from moefuse.formats.random import random_weight
from moefuse.hf import internals
from moefuse.layers.banks import Biases, Projections
from moefuse.loading.options import Options

_CPU = torch.device("cpu")
_DISTINCT_TABLE_ROWS = 1 << 16


class RandomWeights:
    def __init__(self, skeleton: Any, options: Options, dtype: torch.dtype) -> None:
        self._skeleton, self._options = skeleton, options
        self._dtype = torch.bfloat16 if dtype == torch.float32 else dtype  # as files hold them
        self._is_tied = getattr(skeleton.config, "tie_word_embeddings", False)
        self._packed = internals.large_modules(skeleton)

    def has_matrix(self, module: str) -> bool:
        return not (self._is_tied and self._is_head(module))

    def tensor(self, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
        if len(shape) < 2:
            return self._vector(name).to(device, self._dtype)
        std, module = shape[-1] ** -0.5, self._skeleton.get_submodule(name.rpartition(".")[0])
        if module is self._skeleton.get_input_embeddings():
            additions = 2 * getattr(self._skeleton.config, "num_hidden_layers", 1)
            std = additions**0.5 / getattr(module, "scalar_embed_scale", 1)
        # On the model's device, since a CPU takes seconds to draw an embedding.
        values = torch.empty(shape, dtype=self._dtype, device=self._options.device)
        return values.normal_(std=std).to(device)

    def integers(self, name: str, shape: Sequence[int]) -> Tensor:
        """Constants of the model's, or a table of experts by token that gives none twice."""
        if len(shape) < 2:
            return self._vector(name)
        scores = torch.rand(shape[0], self._skeleton.config.num_local_experts)
        return scores.topk(shape[1]).indices

    def matrix(
        self,
        module: str,
        shape: tuple[int, int],
        device: torch.device,
        shard_range: ShardRange | None = None,
    ) -> Weight:
        sizes = shape if shard_range is None else shard_range.of(shape)
        if module not in self._packed:
            return self.tensor(f"{module}.weight", sizes, device)
        return random_weight(sizes, self._scheme(module), self._dtype, device)

    def table(self, module: str, shape: tuple[int, int]) -> "RandomTable":
        return RandomTable(shape, self._dtype)

    def group_size(self, module: str, shape: tuple[int, int]) -> int | None:
        return _group_size(self._scheme(module), shape[1])

    def is_shuffled(self, module: str, shape: tuple[int, int]) -> bool:
        return False

    def experts(self, prefix: str, shape: ExpertsShape, device: torch.device) -> "RandomExperts":
        return RandomExperts(shape, self._options.recipe.feed_forward, self._dtype, device)

    def pass_over(self, module: str) -> None:
        """Nothing is made that was not asked for."""

    def check_all_read(self, ignored_patterns: Iterable[str]) -> None:
        """Nothing is made that was not asked for."""

    def _vector(self, name: str) -> Tensor:
        """The family knows whether a norm starts from 0 or 1, and what rates of decay are usual."""
        module, _, part = name.rpartition(".")
        values = internals.initial_vectors(self._skeleton, self._skeleton.get_submodule(module))
        vector = values[part]
        if self._is_tied and part == "weight" and ".layers." not in name:
            # The last norm. Left at a gain of 1, a tied head would answer each token with itself.
            return vector - 1 + torch.randn_like(vector) * len(vector) ** -0.5
        return vector

    def _is_head(self, module: str) -> bool:
        return self._skeleton.get_submodule(module) is self._skeleton.get_output_embeddings()

    def _scheme(self, module: str) -> Scheme | None:
        recipe = self._options.recipe
        return recipe.head if self._is_head(module) else recipe.inner_scheme(module)


class RandomTable:
    scale = 1.0

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype) -> None:
        self._shape, self._dtype = shape, dtype

    def read(self) -> Tensor:
        """Its rows repeat, since drawing 50 billion values would take minutes."""
        table = torch.empty(self._shape, dtype=self._dtype, device=_CPU)
        first, *others = table.split(_DISTINCT_TABLE_ROWS)
        first.normal_()
        for rows in others:
            rows.copy_(first[: len(rows)])
        return table


class RandomExperts:
    kinds = None

    def __init__(
        self, shape: ExpertsShape, scheme: Scheme | None, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._shape, self._scheme, self._dtype, self._device = shape, scheme, dtype, device
        self.biases: Biases = None, None, None
        if shape.has_bias:
            up, down = (torch.zeros(shape.count, size) for size in (shape.width, shape.hidden))
            self.biases = up if shape.gated else None, up, down

    def read(self, run: slice, cut: slice | None = None) -> Projections:
        def draw(rows: int, columns: int) -> Weight:
            sizes = run.stop - run.start, rows, columns
            return random_weight(sizes, self._scheme, self._dtype, self._device)

        inner = self._shape.width if cut is None else cut.stop - cut.start, self._shape.hidden
        return draw(*inner) if self._shape.gated else None, draw(*inner), draw(*inner[::-1])

    def group_sizes(self) -> set[int | None]:
        return {_group_size(self._scheme, self._shape.width)}

    def pass_over(self) -> None:
        """Nothing is made that was not asked for."""


def _group_size(scheme: Scheme | None, columns: int) -> int | None:
    return None if scheme is None else scheme.group_size or columns
