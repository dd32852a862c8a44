"""A step's description, sent to the device in one copy and always to the same place."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse.backends.attention import TILE, PagedBatch, Run
from moefuse.runtime.cache import CacheSizes, pages_held
from moefuse.runtime.sequence import Chunk, kept_rows

_ALIGNMENT = 4  # integers; Triton would compile again for a pointer that is aligned otherwise
_LISTS = 8  # besides one for each window


@dataclass(frozen=True)
class Inputs:
    """Views of the buffer, so a CUDA graph that read them reads each later step's."""

    tokens: Tensor  # the last step's sampled ones, and then what came from the host
    sources: Tensor  # of each token's id in `tokens`
    kept: Tensor | None  # the rows that need logits, unless all do
    states: tuple[Tensor, Tensor]  # each sequence's slots, to read and to write
    batch: PagedBatch

    def ids(self) -> Tensor:
        return self.tokens.index_select(0, self.sources)


class InputBuffer:
    """With `tiles_singles`, single tokens attend as a prompt's do, and so round alike."""

    def __init__(self, sizes: CacheSizes, device: torch.device, tiles_singles: bool) -> None:
        self._windows, self._tiles_singles = list(sizes.pages), tiles_singles
        self._start = _aligned(sizes.max_num_seqs)
        rows = _aligned(sizes.token_budget + sizes.max_num_seqs)
        pages = sum(pages_held(each, sizes.max_model_len, rows) for each in self._windows)
        size = self._start + rows * (_LISTS + 1 + len(self._windows)) + sizes.max_num_seqs * pages
        self._data = torch.zeros(size, dtype=torch.int32, device=device)

    def take_sampled(self, sampled: Tensor) -> None:
        self._data[: len(sampled)].copy_(sampled)

    def send(self, chunks: list[Chunk], padding: int = 0) -> None:
        """For a graph that was recorded with as many single tokens as these and the padding."""
        self._send(self._describe(chunks, padding)[0])

    def inputs(self, chunks: list[Chunk], padding: int = 0, rows: int = 0) -> Inputs:
        """With `rows`, ids and positions are filled up to so many, which no run then covers."""
        lists, runs = self._describe(chunks, padding)
        for each in lists[:3]:
            each += [0] * (rows - len(each))
        edges = self._send(lists)
        views = [self._data[at : at + len(each)] for at, each in zip(edges, lists, strict=False)]
        _, sources, positions, state_in, state_out, kept, tiles, *firsts, pages = views
        singles = 0 if self._tiles_singles else sum(each.decodes for each in chunks) + padding
        by_window = dict(zip(self._windows, firsts, strict=True))
        if padding:
            pages = self._data[edges[-2] :]
        batch = PagedBatch(positions, by_window, pages, singles, tiles, runs)
        return Inputs(
            self._data, sources, kept if len(kept) else None, (state_in, state_out), batch
        )

    def _describe(self, chunks: list[Chunk], padding: int) -> tuple[list[list[int]], list[Run]]:
        ids: list[int] = []
        sources: list[int] = []
        positions: list[int] = []
        tiles: list[int] = []
        firsts: list[list[int]] = [[] for _ in self._windows]
        pages, runs = [0], []  # a padding row stands at position 0 of page 0
        for chunk in chunks:
            row, own, first_tile, spans = len(positions), chunk.ids, len(tiles), {}
            first_id = self._start + len(ids) if own else chunk.sequence.row
            ids += own
            sources += range(first_id, first_id + chunk.count)
            positions += range(chunk.start, chunk.end)
            if self._tiles_singles or not chunk.decodes:
                for offset in range(0, chunk.count, TILE):
                    tiles += row + offset, min(TILE, chunk.count - offset)
            for window, listed in zip(self._windows, firsts, strict=True):
                table = chunk.tables[window]
                listed += [len(pages) - table.first] * chunk.count
                spans[window] = slice(len(pages), len(pages) + len(table.pages))
                pages += table.pages
            rows = slice(row, len(positions))
            runs.append(Run(rows, chunk.start, slice(first_tile, len(tiles)), spans))
        for row in range(len(positions), len(positions) + padding * self._tiles_singles):
            tiles += row, 1
        zeros = [0] * padding
        # Not every kernel takes an empty batch, so one row is kept even if none is needed.
        kept = [] if all(each.decodes for each in chunks) else kept_rows(chunks) or [0]
        states = [each.state_in for each in chunks], [each.state_out for each in chunks]
        ids += [0] * (len(positions) + padding - len(ids))
        padded = [each + zeros for each in (sources, positions, *states, *firsts)]
        return [ids, *padded[:4], kept, tiles, *padded[4:], pages], runs

    def _send(self, lists: list[list[int]]) -> list[int]:
        """It does not wait for the step in flight. Gives where each list begins, and the end."""
        edges = list(itertools.accumulate(_aligned(len(each)) for each in [[], *lists]))
        host = torch.empty(edges[-1], dtype=torch.int32, pin_memory=self._data.is_cuda)
        staged = host.numpy()
        for first, values in zip(edges, lists, strict=False):
            staged[first : first + len(values)] = values
        self._data[self._start : self._start + len(host)].copy_(host, non_blocking=True)
        return [self._start + edge for edge in edges]


def _aligned(count: int) -> int:
    return count + -count % _ALIGNMENT
