"""A batch on a GPU, through fused layers. Without a prompt, it is one replay of a CUDA graph."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from moefuse.runtime.batching.sequences import PAGE, Piece, kept_rows
from moefuse.runtime.graph.capture import capture
from moefuse.runtime.graph.fused_step import FusedLayers

_ALIGNMENT = 4  # integers; Triton would compile again for a pointer that is aligned otherwise


def graph_sizes(seats: int) -> list[int]:
    """A padding row reads experts too, which costs nothing only once a batch reads them all."""
    sizes = [*range(1, 9), 12, 16, 24, 32, 48, *range(64, seats, 32)]
    return [size for size in sizes if size < seats] + [seats]


class GraphStep:
    """Until `use_graphs` it runs uncaptured, which a CPU can do in Triton's interpreter."""

    description = "one CUDA graph for each step, fused attention and norms"
    runs_ahead = True

    def __init__(self, model: Any) -> None:
        from moefuse.backends.gpu import decoder  # a CPU install has no Triton

        self._kernels, self._layers = decoder, FusedLayers(model)
        self._device, self._dtype, spec = model.device, model.dtype, self._layers.spec
        self._shape = len(model.base_model.layers), 2, spec.key_heads, spec.head_width
        self.token_bytes = int(numpy.prod(self._shape)) * model.dtype.itemsize

    def allocate(self, pages: int, seats: int, tokens: int) -> None:
        *outer, width = self._shape
        zeros = functools.partial(torch.zeros, device=self._device)
        data = zeros(*outer, 1, (pages + 1) * PAGE, width, dtype=self._dtype).transpose(2, 3)
        self._cache = [(keys, values) for keys, values in data]
        self._padding_page = pages
        rotation = self._layers.rotation(max(tokens, PAGE))
        self._attention = self._kernels.Attention(self._layers.spec, rotation, seats)
        self._chosen = zeros(seats, dtype=torch.int32)
        self._inputs = zeros(seats * (tokens // PAGE + 5) + 4 * _ALIGNMENT, dtype=torch.int32)
        (self._tiles_of_one,) = self._upload([self._divide([1] * seats)[1]])
        self._sizes = graph_sizes(seats)
        self._graphs = {size: self._decoder(size) for size in self._sizes}

    def use_graphs(self) -> None:
        pool = torch.cuda.graph_pool_handle()
        self._graphs = {size: capture(self._decoder(size), pool) for size in self._sizes[::-1]}

    def __call__(self, pieces: list[Piece], chosen: Tensor | None) -> Tensor:
        if chosen is not None:
            self._chosen[: len(chosen)] = chosen
        if pieces[-1].count == 1 and all(piece.kept for piece in pieces):
            size = self._sizes[bisect.bisect_left(self._sizes, len(pieces))]
            self._upload(self._describe(pieces, size - len(pieces)), self._inputs)
            return self._graphs[size]()[: len(pieces)]
        singles, tiles = self._divide([piece.count for piece in pieces])
        rows = kept_rows(pieces)  # perhaps none, and not every kernel takes an empty batch
        *inputs, on_device, kept = self._upload([*self._describe(pieces), tiles, rows or [0]])
        return self._run(inputs, singles, on_device, kept)[: len(rows)]

    def _divide(self, counts: list[int]) -> tuple[int, list[int]]:
        """How many of the runs attend singly, and the tiles of the rest. The two round apart."""
        singles = 0 if self._layers.spec.batch_invariant else counts.count(1)
        return singles, self._kernels.prompt_tiles(singles, counts[singles:])

    def _describe(self, pieces: list[Piece], padding: int = 0) -> list[list[int]]:
        """Each token's id, position and place in the list of pages; and that list."""
        ids: list[int] = []
        positions: list[int] = []
        firsts: list[int] = []
        pages = [self._padding_page]
        for piece in pieces:
            ids += piece.ids
            positions += range(piece.start, piece.end)
            firsts += [len(pages)] * piece.count
            pages += piece.pages[: -(-piece.end // PAGE)]
        return [*(each + [0] * padding for each in (ids, positions, firsts)), pages]

    def _upload(self, lists: list[list[int]], room: Tensor | None = None) -> list[Tensor]:
        """In one copy, which does not wait for the step in flight."""
        edges = numpy.cumsum([0] + [len(each) + -len(each) % _ALIGNMENT for each in lists]).tolist()
        host = torch.empty(edges[-1], dtype=torch.int32, pin_memory=self._device.type == "cuda")
        staged = host.numpy()
        for first, values in zip(edges, lists, strict=False):
            staged[first : first + len(values)] = values
        if room is None:
            room = torch.empty_like(host, device=self._device)
        room[: len(host)].copy_(host, non_blocking=True)
        return [room[first : first + len(each)] for first, each in zip(edges, lists, strict=False)]

    def _decoder(self, size: int) -> Callable[[], Tensor]:
        """A step of `size` single tokens, which are all padding until others are uploaded."""
        *inputs, pages = self._upload(self._describe([], size), self._inputs)
        every_page = self._inputs[pages.storage_offset() :]
        singles, tiles = self._divide([1] * size)
        own_tiles = self._tiles_of_one[: len(tiles)]
        return functools.partial(self._run, [*inputs, every_page], singles, own_tiles)

    def _run(
        self, inputs: list[Tensor], singles: int, tiles: Tensor, kept: Tensor | None = None
    ) -> Tensor:
        ids, positions, firsts, pages = inputs
        ids = torch.where(ids < 0, self._chosen.index_select(0, (~ids).clamp(min=0)), ids)
        batch = self._kernels.Batch(positions, firsts, pages, PAGE, singles, tiles)

        def attend(layer: int, projected: Tensor, **options: Any) -> Tensor:
            return self._attention.of_batch(projected, batch, self._cache[layer], **options)

        return self._layers(ids, attend, kept)
