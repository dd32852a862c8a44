"""Attention over a paged cache: what the kernels of `gpu` and of `reference` take."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from moefuse.spec import GQA, MLA

PAGE = 32  # tokens in a page, the unit in which prompts share a prefix
TILE = 128  # a prompt's queries are taken so many at a time


class Heads(NamedTuple):
    """Of T new tokens, each [T, heads, width] with a dense last axis."""

    queries: Tensor
    keys: Tensor
    values: Tensor


class Rotary(NamedTuple):
    """What the GPU's kernels can do to new heads first: RMS norms, and the rotation."""

    angles: Tensor  # float32 [T, n, 2]: the cosine and the sine that turn columns i and i + n
    is_interleaved: bool = False  # they then turn 2i and 2i + 1
    gains: tuple[Tensor | None, ...] = (None,) * 3  # of queries and keys, both or neither; values
    epsilon: float = 0.0
    gain_offset: float = 0.0
    normalizes_values: bool = False  # with or without a gain


@dataclass(eq=False)
class PagedLayer:
    kind: GQA | MLA
    keys: Tensor  # [kv_heads, slots, width]; page p has the slots from p * PAGE on
    values: Tensor
    sinks: Tensor | None = None  # [heads]: the logit of a further key, whose value is zero
    rotary: Rotary | None = None
    gates: Tensor | None = None  # like `rotary`, of the new tokens: their outputs' sigmoid gates

    @staticmethod
    def allocate(kind: GQA | MLA, pages: int, like: Tensor) -> "PagedLayer":
        kv_heads, *widths = kind.cache
        keys, values = (like.new_empty(kv_heads, pages * PAGE, width) for width in widths)
        return PagedLayer(kind, keys, values)


class Run(NamedTuple):
    """One sequence's tokens in a batch."""

    rows: slice
    start: int  # the position of its first
    tiles: slice  # of the batch's
    pages: Mapping[int | None, slice]  # of the batch's, by sliding window


@dataclass(frozen=True, eq=False)
class PagedBatch:
    """T tokens of several sequences. All the tensors are int32.

    The first `singles` are each the only one of their sequence, and tiles cover the rest. Position
    p of token t's sequence is on the page `pages[firsts[window][t] + p // PAGE]`.
    """

    positions: Tensor
    firsts: Mapping[int | None, Tensor]
    pages: Tensor
    singles: int
    tiles: Tensor  # each tile's first row and its count, in turn
    runs: list[Run]  # empty in a CUDA graph, whose kernels must learn everything on the device
    known: dict[Any, Any] = field(default_factory=dict)  # what one layer works out for all

    def alone(self, run: Run, window: int | None) -> "PagedBatch":
        """Only this run, for a cache that holds just its pages, in their order."""
        if (key := ("alone", run.rows.start, window)) not in self.known:
            first, device = run.pages[window].start, self.pages.device
            pages = torch.arange(-first, len(self.pages) - first, device=device, dtype=torch.int32)
            tiles = self.tiles[run.tiles].clone()  # Triton compiles again for another alignment
            self.known[key] = PagedBatch(self.positions, self.firsts, pages, 0, tiles, [run])
        return self.known[key]


class AttentionKernels(Protocol):
    """Outputs go to the rows of `out` [T, heads, value width] that belong to the same tokens."""

    def decode(self, layer: PagedLayer, new: Heads, batch: PagedBatch, out: Tensor) -> None:
        """Cache the singles' keys and values, and attend."""

    def store(self, layer: PagedLayer, new: Heads, batch: PagedBatch) -> None:
        """Cache the other tokens' keys and values. A `Rotary` turns their queries in place."""

    def prefill(self, layer: PagedLayer, queries: Tensor, batch: PagedBatch, out: Tensor) -> None:
        """Attend with those tokens, which must be cached."""

    def expand(self, layer: PagedLayer, pages: Tensor, matrices: Tensor, out: PagedLayer) -> None:
        """Fill `out` with the heads of the latents on these pages, one page after the other.

        `matrices` [heads, plain + value width, rank] are dense. A key ends in the rotary one.
        """

    def by_head(self, x: Tensor, matrices: Tensor, out: Tensor) -> None:
        """Multiply the first k columns of `x` [T, heads, k + m] by `matrices` [heads, k, n].

        `out` [T, heads, m + n] takes the other columns, and then the product.
        """


def attend(kernels: AttentionKernels, layer: PagedLayer, new: Heads, batch: PagedBatch) -> Tensor:
    out = new.queries.new_empty(len(new.queries), layer.kind.heads, layer.kind.cache[2])
    if batch.singles:
        kernels.decode(layer, new, batch, out)
    if batch.singles < len(out):
        kernels.store(layer, new, batch)
        kernels.prefill(layer, new.queries, batch, out)
    return out
