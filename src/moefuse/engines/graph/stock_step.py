"""A decode step through the model's own layers."""

from typing import Any

import torch
from torch import Tensor

from moefuse.engines import internals
from moefuse.engines.graph.cache import FixedCache


class StockStep:
    description = "stock layers"

    def __init__(self, model: Any, cache: FixedCache) -> None:
        self._model, self._cache = model, cache
        self._options = {internals.cache_keyword(model): cache, "use_cache": True}
        self._places = torch.arange(cache.capacity, device=model.device).view(1, 1, 1, -1)
        self._open = torch.zeros_like(self._places, dtype=model.dtype)

    def __call__(self, token: Tensor) -> Tensor:
        """The logits [1, vocabulary] after `token` [1], which sits at the cache's position."""
        position = self._cache.position
        # A finished mask is passed through as it is; building one would ask the host.
        mask = self._open.masked_fill(self._places > position, -torch.inf)
        output = self._model(
            token[None], position_ids=position[None], attention_mask=mask, **self._options
        )
        return output.logits[0]
