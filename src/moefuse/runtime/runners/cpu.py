"""A `ModelSpec` on a CPU: each step is one call of the native decoder."""

from collections import Counter

import numpy
import torch
from torch import Tensor

from moefuse import layers
from moefuse.backends import Packed
from moefuse.backends.cpu import decoder
from moefuse.backends.decoder import Product, Sparse, Weights
from moefuse.layers.packing import from_bits
from moefuse.models.parity import Trace
from moefuse.runtime.cache import CacheLayout, CacheSizes
from moefuse.runtime.runners import Runner
from moefuse.runtime.sequence import PAGE, Chunk, kept_rows
from moefuse.spec import ModelSpec, Unsupported


class CpuRunner(Runner):
    description = "one native call for each step"

    def __init__(self, spec: ModelSpec, weights: Weights, dtype: torch.dtype) -> None:
        self.decoder = decoder.NativeDecoder(spec, weights, _packed, _experts)
        self.device, self.is_batch_invariant = torch.device("cpu"), spec.batch_invariant
        self._embed, self.vocabulary = weights.embed, spec.vocabulary
        kinds = (layer.attention for layer in spec.layers)
        self._layers = list(zip(kinds, self.decoder.cache_dtypes(dtype), strict=True))
        token_bytes: Counter[int | None] = Counter()
        for kind, stored in self._layers:
            token_bytes[kind.window] += 2 * kind.kv_heads * kind.head_dim * stored.itemsize
        self.layout = CacheLayout(dict(token_bytes))

    def allocate(self, sizes: CacheSizes) -> None:
        self._pairs = []
        for kind, stored in self._layers:
            # An odd number of slots spreads the heads over the sets of the processor's caches.
            shape = 2, kind.kv_heads, (sizes.pages[kind.window] + 1) * PAGE + 1, kind.head_dim
            self._pairs.append(torch.empty(shape, dtype=stored, device="cpu").transpose(1, 2))
        self._cache = self.decoder.cache([(keys, values) for keys, values in self._pairs])

    def prepare(self) -> None:
        for pair in self._pairs:
            pair.zero_()

    def rest(self) -> None:
        self.decoder.rest()

    def __call__(
        self, chunks: list[Chunk], sampled: Tensor | None, trace: Trace | None = None
    ) -> Tensor:
        positions = numpy.concatenate([numpy.arange(chunk.start, chunk.end) for chunk in chunks])
        places = [_places(chunks, positions, window) for window in self.decoder.windows]
        ids = torch.tensor([token for chunk in chunks for token in chunk.ids], device="cpu")
        kept = torch.tensor(kept_rows(chunks), dtype=torch.int64, device="cpu")
        decoder.start_thread_pool()
        inputs = self._embed(ids), torch.from_numpy(positions), self._cache, places
        if trace is None:
            return self.decoder.step(*inputs, kept)
        every = torch.arange(len(ids), device="cpu")
        return self.decoder.step(*inputs, every, (trace.forced, trace.seen))[kept]


def _places(chunks: list[Chunk], positions: numpy.ndarray, window: int | None) -> decoder.Places:
    pages: list[int] = []
    origins = []  # where each chunk's position 0 would be among the slots of those pages
    for chunk in chunks:
        table = chunk.tables[window]
        origins += [(len(pages) - table.first) * PAGE] * chunk.count
        pages += table.pages
    slots = (numpy.array(pages)[:, None] * PAGE + numpy.arange(PAGE)).ravel()
    ends = positions + 1
    oldest = numpy.maximum(ends - window, 0) if window else numpy.zeros_like(ends)
    spans = numpy.stack([oldest, ends], 1) + numpy.array(origins)[:, None]
    return decoder.Places(*map(torch.from_numpy, (slots[spans[:, 1] - 1], slots, spans)))


def _packed(product: Product) -> Packed:
    if not isinstance(product, layers.Linear):
        raise Unsupported(f"a {type(product).__name__} stands where a packed Linear should")
    return product._packed()


def _experts(sparse: Sparse) -> decoder.Experts:
    fused = sparse.experts
    assert isinstance(fused, layers.FusedMoE)
    bank, *others = fused.experts._packed()
    if others or bank.up is not None:
        raise Unsupported("its experts mix formats, or gate and up differ in column order")
    return decoder.Experts(bank, fused.routing, from_bits(fused._bias), fused._expert_map)
