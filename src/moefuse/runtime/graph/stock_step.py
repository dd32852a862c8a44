"""A decode step through the model's own layers."""

from typing import Any

import torch
from torch import Tensor

from moefuse.hf import internals
from moefuse.models.families import FAMILIES
from moefuse.runtime.graph.cache import FixedCache


def layer_windows(config: Any) -> dict[str, int | None]:
    """The sliding window of each type of layer, for a family whose row gives them."""
    family = FAMILIES.get(config.model_type)
    if family is None or family.window is None:
        return {}
    kinds = getattr(config, "layer_types", None) or ()
    return {kind: family.window(config, layer) for layer, kind in enumerate(kinds)}


class StockStep:
    description = "stock layers"

    def __init__(self, model: Any, cache: FixedCache) -> None:
        self._model, self._cache = model, cache
        self._options = {internals.cache_keyword(model): cache, "use_cache": True}
        self._places = torch.arange(cache.capacity, device=model.device).view(1, 1, 1, -1)
        self._open = torch.zeros_like(self._places, dtype=model.dtype)
        self._windows = layer_windows(model.config)

    def __call__(self, token: Tensor) -> Tensor:
        """The logits [1, vocabulary] after `token` [1], which sits at the cache's position."""
        position = self._cache.position
        # A finished mask is passed through as it is; building one would ask the host.
        mask = {kind: self._mask(size) for kind, size in self._windows.items()} or self._mask(None)
        output = self._model(
            token[None], position_ids=position[None], attention_mask=mask, **self._options
        )
        return output.logits[0]

    def _mask(self, window: int | None) -> Tensor:
        hidden = self._places > self._cache.position
        if window is not None:
            hidden |= self._places <= self._cache.position - window
        return self._open.masked_fill(hidden, -torch.inf)
