"""Steps through the model's own layers."""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from moefuse.hf import internals
from moefuse.runtime.batching.sequences import PAGE, Piece, Sequence
from moefuse.runtime.graph.cache import read_prompt

_MOST_GATHERED = 1 << 16  # cached tokens that one call reads, padding included


def keeps_plain_cache(model: Any) -> bool:
    """Whether all that the layers remember is a key and a value for each token."""
    output = model(torch.zeros(1, 2, dtype=torch.int64, device=model.device), use_cache=True)
    cache = output.get(internals.cache_keyword(model))
    kinds = {type(layer) for layer in cache.layers} if type(cache) is DynamicCache else {None}
    return kinds <= {DynamicLayer, DynamicSlidingWindowLayer}


class _PagedLayer(DynamicLayer):
    """Shows a layer its rows' tokens, padded on the left as `generate` pads them."""

    def __init__(self, rooms: list[Tensor], slots: Tensor, new: int) -> None:
        super().__init__()
        self._rooms, self._slots, self._past = rooms, slots, slots.shape[1] - new

    def get_seq_length(self) -> int:
        return self._past

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        for room, new in zip(self._rooms, (key_states, value_states), strict=True):
            room[self._slots[:, self._past :]] = new.transpose(1, 2)
        return tuple(room[self._slots].transpose(1, 2) for room in self._rooms)


class PagedStockStep:
    """Single tokens share a call, and each longer piece has its own."""

    description = "stock layers"
    runs_ahead = False

    def __init__(self, model: Any) -> None:
        self._model, self._keyword = model, internals.cache_keyword(model)
        _, cache = read_prompt(model, torch.zeros(1, 1, dtype=torch.int64, device=model.device))
        layers: list[Any] = cache.layers
        self._examples = [[each.keys[0, :, 0], each.values[0, :, 0]] for each in layers]
        self.token_bytes = sum(part.nbytes for pair in self._examples for part in pair)

    def allocate(self, pages: int, seats: int, tokens: int) -> None:
        # This slot stays zero, since a mask does not hide a NaN. Padding may write the next.
        self._blank = pages * PAGE
        self._rooms = [
            [part.new_zeros(self._blank + 2, *part.shape) for part in pair]
            for pair in self._examples
        ]

    def __call__(self, pieces: list[Piece], chosen: Tensor | None) -> Tensor:
        logits: dict[Piece, Tensor] = {}
        for group in _groups(pieces):
            logits.update(zip(group, self._run(group), strict=True))
        return torch.cat([logits[piece][: piece.kept].float() for piece in pieces])

    def _run(self, group: list[Piece]) -> Tensor:
        longest, device = group[0], self._model.device
        padded = numpy.full((len(group), longest.end), self._blank)
        for row, piece in zip(padded, group, strict=True):
            row[-piece.end :] = piece.slots()
        slots = torch.from_numpy(padded).to(device)
        ids = torch.tensor([piece.ids for piece in group], device=device)
        positions = torch.tensor([range(each.start, each.end) for each in group], device=device)
        return self._forward(ids, positions, slots, slots != self._blank, max(longest.kept, 1))

    def _forward(
        self, ids: Tensor, positions: Tensor, slots: Tensor, mask: Any, kept: int
    ) -> Tensor:
        cache = DynamicCache()
        cache.layers = [_PagedLayer(rooms, slots, ids.shape[1]) for rooms in self._rooms]
        options = {self._keyword: cache, "use_cache": True, "logits_to_keep": kept}
        return self._model(ids, position_ids=positions, attention_mask=mask, **options).logits


def _groups(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """Each starts with the piece that has the most before it."""
    singles = sorted((each for each in pieces if each.count == 1), key=lambda each: -each.end)
    while singles:
        size = max(1, _MOST_GATHERED // singles[0].end)
        yield singles[:size]
        del singles[:size]
    yield from ([piece] for piece in pieces if piece.count > 1)


class OwnCacheStep:
    """For one sequence at a time, in whatever cache the model makes for itself."""

    description = "stock layers"
    runs_ahead = False

    def __init__(self, model: Any) -> None:
        self._model, self._keyword = model, internals.cache_keyword(model)
        self._caches: weakref.WeakKeyDictionary[Sequence, Any] = weakref.WeakKeyDictionary()

    def __call__(self, pieces: list[Piece], chosen: Tensor | None) -> Tensor:
        (piece,), device = pieces, self._model.device
        output = self._model(
            torch.tensor([piece.ids], device=device),
            position_ids=torch.arange(piece.start, piece.end, device=device)[None],
            logits_to_keep=piece.kept,
            **{self._keyword: self._caches.get(piece.sequence), "use_cache": True},
        )
        self._caches[piece.sequence] = output[self._keyword]
        return output.logits[0, -piece.kept :]
