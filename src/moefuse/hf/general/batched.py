"""Any family's own layers on the engine's pages and slots, many sequences at a time."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moefuse.backends.attention import AttentionKernels
from moefuse.hf.general import attention
from moefuse.hf.general.states import States
from moefuse.hf.general.stock import StockLayers
from moefuse.models.parity import Trace
from moefuse.runtime.cache import CacheSizes
from moefuse.runtime.runners.inputs import Inputs
from moefuse.runtime.runners.paged import PagedRunner
from moefuse.runtime.sequence import Chunk
from moefuse.spec import Unsupported

_MOST_GATHERED_BYTES = 1 << 30  # of states in a pass, which the stock layers copy several times


class BatchedRunner(PagedRunner):
    """Without recurrent states a step is one pass. With them, each prompt takes one of its own."""

    description = "stock layers around paged attention"

    def __init__(self, twin: Any, kernels: AttentionKernels, uses_graphs: bool) -> None:
        attention.install(twin)
        self._kernels, self._stock = kernels, StockLayers(twin)
        with attention.attending(survey := attention.Survey()):
            cache = self._stock.probe(2)
        if not survey.kinds or not hasattr(cache, "layers"):
            raise Unsupported(
                "its layers use neither transformers' attention interface nor its cache"
            )
        with attention.attending(attention.Survey()):
            self._states = States(self._stock, type(cache))
        like = torch.empty(0, dtype=twin.dtype, device=twin.device)
        super().__init__(survey.kinds, like, uses_graphs)
        self._caches, self.vocabulary = survey.caches, self._stock.vocabulary
        if self._states.bytes:
            self.layout = replace(self.layout, state_bytes=self._states.bytes)
            self._largest_batch = max(1, _MOST_GATHERED_BYTES // self._states.bytes)

    def allocate(self, sizes: CacheSizes) -> None:
        super().allocate(sizes)
        self._states.allocate(sizes.states)

    def _passes(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        if (most := self._largest_batch) is None:
            return [chunks]
        singles = [chunk for chunk in chunks if chunk.decodes]
        groups = [singles[first : first + most] for first in range(0, len(singles), most)]
        return groups + [[chunk] for chunk in chunks[len(singles) :]]

    def _forward(self, inputs: Inputs, trace: Trace | None = None) -> Tensor:
        batch, (read, written) = inputs.batch, inputs.states
        shape = (-1, 1) if batch.singles == len(batch.positions) else (1, -1)
        ids, positions = (each.long().view(shape) for each in (inputs.ids(), batch.positions))
        goes_on = self._states.bytes and (batch.singles or batch.runs[0].start)
        cache, rows = self._states.gather(read if goes_on else None)
        layers = (self.layers[index] for index in self._caches)
        with attention.attending(attention.PagedCalls(self._kernels, layers, batch)):
            logits, _ = self._stock(ids, positions, cache, inputs.kept, trace)
        if self._states.bytes:
            self._states.scatter(cache, rows, written)
        return logits
