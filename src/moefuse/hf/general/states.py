"""Recurrent states in slots, shown to the stock layers as the cache that they expect."""

import copy
import functools
import itertools
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from moefuse.hf.general.stock import StockLayers, contents, outline
from moefuse.spec import Unsupported

_ALIGNMENT = 256  # bytes


@functools.cache
def _without_keys(stock: type) -> type:
    """A cache that hands keys and values straight on to attention, which has them in pages."""
    members = {
        "update": lambda cache, keys, values, *others, **options: (keys, values),
        "get_query_offset": lambda cache, *others, **options: 0,
        "get_mask_sizes": lambda cache, query_length, *others, **options: (query_length, 0),
        # Each row has its own, so a layer that computes with this must fail.
        "get_seq_length": lambda cache, *others, **options: None,
    }
    return type(stock.__name__, (stock,), members)


class States:
    """A state is any tensor that the layers keep, other than keys and values.

    A sequence's lie end to end in one row, so that a batch's are gathered by one launch.
    """

    def __init__(self, layers: StockLayers, kind: type) -> None:
        self._kind, self._config, self._device = kind, layers.model.config, layers.device
        self._example, longer = (layers.probe(tokens, self.empty()) for tokens in (2, 11))
        if outline(self._example) != outline(longer):
            raise Unsupported("its layers keep more than keys, values and a state of fixed size")
        tensors = {p: v for p, v in contents(self._example).items() if isinstance(v, Tensor)}
        self._counters = {id(each): each for each in tensors.values() if not each.ndim}
        self._states = {path: each for path, each in tensors.items() if each.ndim}
        if any(len(each) != 1 for each in self._states.values()):
            raise Unsupported("a state of its layers has no row for each sequence")
        sizes = (each.nbytes + -each.nbytes % _ALIGNMENT for each in self._states.values())
        *self._offsets, self.bytes = 0, *itertools.accumulate(sizes)

    def allocate(self, slots: int) -> None:
        self._rows = torch.empty(0)  # so that the old and the new are never both held
        self._rows = torch.empty(slots + 1, self.bytes // 8, dtype=torch.int64, device=self._device)
        self._rows[0] = 0

    def empty(self) -> Any:
        """For a sequence's first tokens."""
        kind = _without_keys(self._kind)
        return kind(config=self._config) if self._kind is DynamicCache else kind()

    def gather(self, slots: Tensor | None) -> tuple[Any, Tensor]:
        """A cache with these slots' states, or else an empty one; and the rows that hold them."""
        if slots is None:
            return self.empty(), torch.empty_like(self._rows[:1])
        rows = self._rows.index_select(0, slots)
        views = zip(map(id, self._states.values()), self._views(rows), strict=True)
        return copy.deepcopy(self._example, self._counters | dict(views)), rows

    def scatter(self, cache: Any, rows: Tensor, slots: Tensor) -> None:
        now = contents(cache)
        for path, view in zip(self._states, self._views(rows), strict=True):
            if now[path].data_ptr() != view.data_ptr():  # else it was updated in place
                view.copy_(now[path])
        self._rows.index_copy_(0, slots.long(), rows)

    def _views(self, rows: Tensor) -> list[Tensor]:
        raw = rows.view(torch.uint8)
        return [
            raw[:, at : at + like.nbytes].view(like.dtype).view(len(rows), *like.shape[1:])
            for at, like in zip(self._offsets, self._states.values(), strict=True)
        ]
