"""A `ModelSpec` on a CPU: each step is one call of the native decoder."""

import itertools
from typing import Any

import numpy
import torch
from torch import Tensor

from moefuse import layers
from moefuse.backends import Packed
from moefuse.backends.cpu import decoder
from moefuse.backends.cpu.fields import Experts
from moefuse.backends.decoder import Product, Sparse, Weights
from moefuse.layers.packing import from_bits
from moefuse.models.modules import ScaledExperts
from moefuse.models.parity import Trace
from moefuse.runtime.cache import CacheLayout, CacheSizes
from moefuse.runtime.runners import Runner
from moefuse.runtime.sequence import PAGE, Chunk, kept_rows
from moefuse.spec import GQA, MLA, GatedDeltaNet, ModelSpec, Unsupported


class CpuRunner(Runner):
    description = "one native call for each step"

    def __init__(self, spec: ModelSpec, weights: Weights, dtype: torch.dtype) -> None:
        self.decoder = decoder.NativeDecoder(spec, weights, _packed, _experts)
        self.device, self.is_batch_invariant = torch.device("cpu"), spec.batch_invariant
        self._embed, self.vocabulary = weights.embed, spec.vocabulary
        self._layers = list(zip(self.decoder.kinds, self.decoder.cache_dtypes(dtype), strict=True))
        self.layout = CacheLayout.of(self._layers)

    def allocate(self, sizes: CacheSizes) -> None:
        self._stores = [_allocate(kind, stored, sizes) for kind, stored in self._layers]
        self._cache = self.decoder.cache(self._stores)

    def prepare(self, prompt_tokens: int) -> None:
        for store in itertools.chain(*self._stores):
            store.zero_()

    def rest(self) -> None:
        self.decoder.rest()

    def __call__(
        self, chunks: list[Chunk], sampled: Tensor | None, trace: Trace | None = None
    ) -> Tensor:
        positions = numpy.concatenate([numpy.arange(chunk.start, chunk.end) for chunk in chunks])
        places = [_places(chunks, positions, window) for window in self.decoder.windows]
        ids = torch.tensor([token for chunk in chunks for token in chunk.ids], device="cpu")
        kept = torch.tensor(kept_rows(chunks), dtype=torch.int64, device="cpu")
        states = _states(chunks) if self.layout.state_bytes else ()
        decoder.start_thread_pool()
        inputs = self._embed(ids), torch.from_numpy(positions), self._cache, places, states
        if trace is None:
            return self.decoder.step(*inputs, kept)
        every = torch.arange(len(ids), device="cpu")
        return self.decoder.step(*inputs, every, (trace.forced, trace.seen))[kept]


def _allocate(
    kind: GQA | MLA | GatedDeltaNet, dtype: torch.dtype, sizes: CacheSizes
) -> tuple[Tensor, ...]:
    if isinstance(kind, GatedDeltaNet):
        return (torch.empty(sizes.states + 1, kind.state, dtype=dtype, device="cpu"),)
    # An odd number of slots spreads the heads over the sets of the processor's caches.
    slots, (kv_heads, *widths) = (sizes.pages[kind.window] + 1) * PAGE + 1, kind.cache
    shapes = [
        (kv_heads, slots, each) for each in ([sum(widths)] if isinstance(kind, MLA) else widths)
    ]
    return tuple(torch.empty(each, dtype=dtype, device="cpu").transpose(0, 1) for each in shapes)


def _states(chunks: list[Chunk]) -> decoder.States:
    ends = list(itertools.accumulate(chunk.count for chunk in chunks))
    slots = [chunk.state_in for chunk in chunks], [chunk.state_out for chunk in chunks]
    return decoder.States(*torch.tensor([ends, *slots], device="cpu"))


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


def _experts(sparse: Sparse) -> Experts:
    own: Any = sparse.experts
    is_fused = not isinstance(own, ScaledExperts)
    bank, *others = (own if is_fused else own.routed).experts._packed()
    if others or bank.up is not None:
        raise Unsupported("its experts mix formats, or gate and up differ in column order")
    bias, expert_map = (from_bits(own._bias), own._expert_map) if is_fused else (None, None)
    return Experts(bank, own.routing, bias, expert_map)
