"""Preallocated keys and values behind transformers' dynamic cache, which copies itself each token.

While the native step alone uses a `DynamicCache`, its layers are stand-ins that know only their
length. Any other use (stock layers, beam search, cropping, a look at the keys) first turns a
stand-in back into the filled layer that it was, so the cache behaves as it always does.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from moefuse.backends.cpu.decoder import Cache, NativeDecoder, Places
from moefuse.spec import GQA, Unsupported

_LEAST_SPARE_TOKENS = 256


class Types(NamedTuple):
    stored: tuple[torch.dtype, ...]  # for each layer
    shown: torch.dtype  # to the stock layers


def _heads_of(decoder: NativeDecoder) -> list[tuple[int, int]]:
    """Each layer's key-value heads and their width."""
    return [(kind.kv_heads, kind.head_dim) for kind in decoder.kinds if isinstance(kind, GQA)]


class Store:
    """Keys and values of `batch` sequences of one length, padding included."""

    def __init__(self, batch: int, types: Types) -> None:
        self.batch, self.length = batch, 0
        self._shown = types.shown
        self._data = [torch.empty(0, dtype=dtype, device="cpu") for dtype in types.stored]
        self._slots = torch.empty(batch, 0, dtype=torch.int64, device="cpu")
        self._native: Cache | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_native": None}

    def reserve(self, decoder: NativeDecoder, tokens: int) -> Cache:
        """The cache as the core takes it, with room for `tokens` more in each sequence."""
        if self.length + tokens > self._slots.shape[1]:
            self._grow(decoder, self.length + tokens)
        if self._native is None:
            by_slot = (data.flatten(2, 3).transpose(1, 2) for data in self._data)
            self._native = decoder.cache([(keys, values) for keys, values in by_slot])
        return self._native

    def places(self, tokens: int, mask: Tensor | None) -> Places:
        """Of the next `tokens` of each sequence. `mask` is [batch, length + tokens]."""
        start, total = self.length, self.length + tokens
        slots = self._slots[:, :total]
        written = slots[:, start:].contiguous()
        if mask is None:
            firsts = range(0, self.batch * total, total)
            spans = [(first, first + end + 1) for first in firsts for end in range(start, total)]
            return Places(written, slots.contiguous(), torch.tensor(spans, device="cpu"))
        ends = mask.flatten().cumsum(0).view(mask.shape)
        begins = ends[:, :1] - mask[:, :1].long()
        spans_of_rows = torch.stack([begins.expand(-1, tokens), ends[:, start:]], -1)
        return Places(written, slots[mask], spans_of_rows)

    def read(self, layer: int) -> list[Tensor]:
        """Keys and values, [batch, heads, length, width]."""
        filled = self._data[layer][..., : self.length, :].transpose(1, 2)
        return [each.to(self._shown) for each in filled]

    def fill(self, decoder: NativeDecoder, layers: list[Any]) -> None:
        length = layers[0].keys.shape[2]
        self._grow(decoder, length)
        for data, layer in zip(self._data, layers, strict=True):
            filled = data[..., :length, :]
            filled.copy_(torch.stack([layer.keys, layer.values]).detach().transpose(1, 2))
            if filled.isinf().any():
                raise Unsupported(f"the cache holds a value beyond the range of {data.dtype}")
        self.length = length

    def _grow(self, decoder: NativeDecoder, needed: int) -> None:
        # Untouched room costs no memory. An odd capacity spreads the heads over the cache's sets.
        capacity = needed + max(needed // 2, _LEAST_SPARE_TOKENS) | 1
        grown = [
            data.new_empty(2, kv_heads, self.batch, capacity, width)
            for data, (kv_heads, width) in zip(self._data, _heads_of(decoder), strict=True)
        ]
        if self.length:
            for new, old in zip(grown, self._data, strict=True):
                new[..., : self.length, :] = old[..., : self.length, :]
        self._data, self._native = grown, None
        self._slots = torch.arange(self.batch * capacity, device="cpu").view(self.batch, capacity)


class _StandIn(DynamicLayer):
    """A layer's class for as long as a store holds the layer's contents."""

    _store: Store
    _index: int

    def get_seq_length(self) -> int:
        return self._store.length

    def __getattr__(self, name: str) -> Any:
        if name not in _CONTENTS:
            raise AttributeError(name)
        self._take_back()
        return getattr(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _CONTENTS:
            self._take_back()
        object.__setattr__(self, name, value)

    def _take_back(self: Any) -> None:
        store, index = vars(self).pop("_store"), vars(self).pop("_index")
        self.__class__ = DynamicSlidingWindowLayer if self.is_sliding else DynamicLayer
        vars(self).update(keys=None, values=None, is_initialized=False)
        if self.is_sliding:
            self.cumulative_length = 0
        if store.length:
            self.update(*store.read(index))


class _SlidingStandIn(_StandIn, DynamicSlidingWindowLayer):
    pass


_CONTENTS = ("keys", "values", "is_initialized", "cumulative_length")
_STAND_INS: dict[type, type] = {DynamicLayer: _StandIn, DynamicSlidingWindowLayer: _SlidingStandIn}


def length_of(cache: Any) -> int:
    if type(cache) is not DynamicCache or cache.offloading:
        raise Unsupported(f"it takes a DynamicCache, not this {type(cache).__name__}")
    return cache.get_seq_length()


def store_behind(cache: Any, decoder: NativeDecoder, batch: int, types: Types) -> Store:
    """The store that holds this cache's contents. If none does, a new one takes them over."""
    layers: list[Any] = cache.layers
    if not layers:
        layers += [DynamicLayer() for _ in decoder.kinds]
    stores = {vars(layer).get("_store") for layer in layers}
    if len(stores) == 1 and (store := stores.pop()) and store.batch == batch:
        return store

    length = cache.get_seq_length()
    shapes = [
        (batch, heads, length, width) if length else None for heads, width in _heads_of(decoder)
    ]
    # Looking at its keys turns a stand-in back into its own class.
    if [_shape_of(layer.keys) for layer in layers] != shapes:
        raise Unsupported("the cache does not hold every token of this batch for each layer")
    if not all(type(layer) in _STAND_INS for layer in layers):
        raise Unsupported("the cache has layers of a kind that the step does not know")
    store = Store(batch, types)
    if length:
        store.fill(decoder, layers)
    for index, layer in enumerate(layers):
        for name in _CONTENTS:
            vars(layer).pop(name, None)
        layer._store, layer._index = store, index
        layer.__class__ = _STAND_INS[type(layer)]
    return store


def _shape_of(keys: Tensor | None) -> tuple[int, ...] | None:
    return None if keys is None or keys.numel() == 0 else tuple(keys.shape)
