"""Stands in for a checkpoint's `Weights`, so that a model can be timed from its config alone."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse.checkpoints.bands import Band
from moefuse.checkpoints.experts import ExpertsShape
from moefuse.formats import Scheme, Weight
from moefuse.formats.random import random_weight
from moefuse.layers.banks import Biases, Projections
from moefuse.loading.options import Options


class RandomWeights:
    def __init__(self, skeleton: Any, options: Options, dtype: torch.dtype) -> None:
        self._skeleton, self._options = skeleton, options
        self._dtype = torch.bfloat16 if dtype == torch.float32 else dtype  # as files hold them

    def has_matrix(self, module: str) -> bool:
        tied = getattr(self._skeleton.config, "tie_word_embeddings", False)
        return not (tied and self._is_head(module))

    def tensor(self, name: str, shape: Sequence[int], device: torch.device) -> Tensor:
        if len(shape) == 1:
            return torch.full(
                shape, 0 if name.endswith("bias") else 1, dtype=self._dtype, device=device
            )
        return torch.randn(shape, dtype=self._dtype, device=device)

    def integers(self, name: str, shape: Sequence[int]) -> Tensor:
        """A table of experts by token, in which no token has an expert twice."""
        scores = torch.rand(shape[0], self._skeleton.config.num_local_experts)
        return scores.topk(shape[1]).indices

    def matrix(
        self, module: str, shape: tuple[int, int], device: torch.device, band: Band | None = None
    ) -> Weight:
        sizes = shape if band is None else band.of(shape)
        return random_weight(sizes, self._scheme(module), self._dtype, device)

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

    def _is_head(self, module: str) -> bool:
        return self._skeleton.get_submodule(module) is self._skeleton.get_output_embeddings()

    def _scheme(self, module: str) -> Scheme | None:
        recipe = self._options.recipe
        return recipe.head if self._is_head(module) else recipe.inner_scheme(module)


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
