"""The model's own layers on a GPU, with single tokens replayed from CUDA graphs."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from moefuse.runtime.batching.graph_step import graph_sizes
from moefuse.runtime.batching.sequences import Piece
from moefuse.runtime.batching.stock_step import PagedStockStep
from moefuse.runtime.graph.capture import capture
from moefuse.runtime.graph.stock_step import layer_windows

_SHORTEST = 256


class StockGraphStep(PagedStockStep):
    """After `use_graphs`, one is recorded when its size and length first occur."""

    description = "one CUDA graph for each step, stock layers"

    def allocate(self, pages: int, seats: int, tokens: int) -> None:
        super().allocate(pages, seats, tokens)
        model = self._model
        self._sizes, self._windows = graph_sizes(seats), layer_windows(model.config)
        self._pool: Any = None
        self._graphs: dict[tuple[int, ...], tuple[Tensor, Callable[[], Any]]] = {}
        vocabulary = model.get_output_embeddings().out_features
        self._logits = torch.empty(seats, 1, vocabulary, device=model.device)

    def use_graphs(self) -> None:
        self._pool, self._graphs = torch.cuda.graph_pool_handle(), {}

    def _run(self, group: list[Piece]) -> Tensor:
        if group[0].count > 1:
            return super()._run(group)
        size = self._sizes[bisect.bisect_left(self._sizes, len(group))]
        length = max(_SHORTEST, 1 << (group[0].end - 1).bit_length())
        # Each row holds a token's id, its position, and its sequence's slots.
        rows = numpy.full((size, 2 + length), self._blank)
        rows[:, :2], rows[:, -1] = 0, self._blank + 1
        for row, piece in zip(rows, group, strict=False):
            row[:2], row[-piece.end :] = (*piece.ids, piece.start), piece.slots()
        given = torch.from_numpy(rows)
        if rows.shape not in self._graphs:
            inputs = given.to(self._model.device)
            step = functools.partial(self._decode, inputs)
            self._graphs[rows.shape] = inputs, capture(step, self._pool) if self._pool else step
        inputs, replay = self._graphs[rows.shape]
        inputs.copy_(given)
        replay()
        return self._logits[: len(group)].clone()

    def _decode(self, inputs: Tensor) -> None:
        slots = inputs[:, 2:]

        def mask(window: int | None) -> Tensor:
            hidden = slots == self._blank
            if window:
                hidden[:, :-window].fill_(True)
            added = torch.zeros_like(hidden, dtype=self._model.dtype)
            return added.masked_fill_(hidden, -torch.inf)[:, None, None]

        # A finished mask is passed through as it is; building one would ask the host.
        masks = {kind: mask(window) for kind, window in self._windows.items()} or mask(None)
        logits = self._forward(inputs[:, :1], inputs[:, 1:2], slots, masks, 1)
        self._logits[: len(logits)] = logits
