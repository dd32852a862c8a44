"""The key-value cache of one sequence, at addresses that never change."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from moefuse.hf import context, internals


def read_prompt(model: Any, ids: Tensor) -> tuple[Tensor, DynamicCache]:
    """The stock layers' logits [1, vocabulary] after `ids` [1, T], and their keys and values."""
    cache = DynamicCache()  # without a config it keeps what falls out of a sliding window
    keyword = internals.cache_keyword(model)
    for piece in ids.split(context.piece_length(model, ids.shape[1]) or ids.shape[1], 1):
        output = model(piece, use_cache=True, logits_to_keep=1, **{keyword: cache})
    return output.logits[0], cache


class FixedCache(DynamicCache):
    """Room for `capacity` tokens, shaped like `example`. `position` [1] is the next free place.

    transformers' static cache counts in every layer, and in Python for a sliding window, which a
    graph would not replay.
    """

    def __init__(self, example: DynamicCache, capacity: int) -> None:
        super().__init__()

        def room(like: Tensor) -> Tensor:
            return like.new_zeros(1, like.shape[1], capacity, like.shape[3])

        self.pairs = [(room(keys), room(values)) for keys, values in _pairs(example)]
        self.capacity = capacity
        self.position = self.pairs[0][0].new_zeros(1, dtype=torch.int64)

    def start_from(self, prompt: DynamicCache) -> None:
        length = prompt.get_seq_length()
        for pair, filled in zip(self.pairs, _pairs(prompt), strict=True):
            for room, values in zip(pair, filled, strict=True):
                room[:, :, :length] = values
        self.position.fill_(length)

    def update(  # type: ignore[override]
        self, keys: Tensor, values: Tensor, layer: int, *arguments: Any, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """What a stock attention layer calls with its one new token."""
        for room, new in zip(self.pairs[layer], (keys, values), strict=True):
            room.index_copy_(2, self.position, new)
        return self.pairs[layer]


def _pairs(cache: Any) -> list[tuple[Tensor, Tensor]]:
    return [(layer.keys, layer.values) for layer in cache.layers]
