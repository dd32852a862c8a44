"""A batch on a CPU, in one call of the native decoder."""

from typing import Any

import numpy
import torch
from torch import Tensor

from moefuse.backends.cpu.decoder import Places, start_thread_pool
from moefuse.runtime.batching.sequences import PAGE, Piece, kept_rows


class NativeStep:
    """Raises `Obstacle` if the decoder cannot run this model."""

    description = "one native call for each step"
    runs_ahead = False

    def __init__(self, model: Any, window: int | None) -> None:
        native = model._native_step.of(model)
        self._decoder, self._embed = native.decoder, model.get_input_embeddings()
        self._window = window
        self._dtypes, spec = native.decoder.cache_dtypes(model.dtype), native.decoder.spec
        self._shape = 2, spec.key_heads, spec.head_width
        self.token_bytes = int(numpy.prod(self._shape)) * sum(
            each.itemsize for each in self._dtypes
        )

    def allocate(self, pages: int, seats: int, tokens: int) -> None:
        *outer, width = self._shape
        # Written now, so that the process does not grow later. An odd number of slots spreads the
        # heads over the sets of the processor's caches.
        shape = *outer, pages * PAGE + 1, width
        data = (torch.zeros(shape, dtype=dtype).transpose(1, 2) for dtype in self._dtypes)
        self._cache = self._decoder.cache([(keys, values) for keys, values in data])

    def __call__(self, pieces: list[Piece], chosen: Tensor | None) -> Tensor:
        slots = numpy.concatenate([piece.slots() for piece in pieces])
        positions = numpy.concatenate([numpy.arange(piece.start, piece.end) for piece in pieces])
        firsts = numpy.cumsum([0] + [piece.end for piece in pieces[:-1]])
        begins = firsts.repeat([piece.count for piece in pieces])
        ends = begins + positions + 1
        if self._window:
            begins = numpy.maximum(begins, ends - self._window)
        places = Places(
            *map(torch.from_numpy, (slots[ends - 1], slots, numpy.stack([begins, ends], 1)))
        )
        ids = torch.tensor([token for piece in pieces for token in piece.ids])
        kept = torch.tensor(kept_rows(pieces), dtype=torch.int64)
        start_thread_pool()
        return self._decoder.step(
            self._embed(ids), torch.from_numpy(positions), self._cache, places, kept
        )
