"""Stands in for a checkpoint's `Weights`, so that a model can be timed from its config alone."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse.checkpoints.experts import ExpertsShape, StoredExperts
from moefuse.engines.options import Options
from moefuse.formats import Weight
from moefuse.formats.random import random_weight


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

    def matrix(self, module: str, shape: tuple[int, int], device: torch.device) -> Weight:
        recipe = self._options.recipe
        scheme = recipe.head if self._is_head(module) else recipe.inner_scheme(module)
        return random_weight(shape, scheme, self._dtype, device)

    def experts(self, prefix: str, shape: ExpertsShape, device: torch.device) -> StoredExperts:
        scheme, inner = self._options.recipe.feed_forward, (shape.width, shape.hidden)

        def read(run: slice) -> tuple[Weight | None, Weight, Weight]:
            def draw(rows: int, columns: int) -> Weight:
                sizes = run.stop - run.start, rows, columns
                return random_weight(sizes, scheme, self._dtype, device)

            return draw(*inner) if shape.gated else None, draw(*inner), draw(*inner[::-1])

        if not shape.has_bias:
            return StoredExperts(read)
        up, down = (torch.zeros(shape.count, size) for size in inner)
        return StoredExperts(read, biases=(up if shape.gated else None, up, down))

    def check_all_read(self, ignored_patterns: Iterable[str]) -> None:
        """Nothing is made that was not asked for."""

    def _is_head(self, module: str) -> bool:
        return self._skeleton.get_submodule(module) is self._skeleton.get_output_embeddings()
