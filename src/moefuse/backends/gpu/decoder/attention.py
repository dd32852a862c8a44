"""One launch for a new token's attention: head norms, rotation, the cache write and the sum.

Each key-value head's context is split among programs, so that a few heads fill the device. The
program that finishes last joins the partial results, always in the same order.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.gpu.decoder import prompt
from moefuse.backends.gpu.decoder.heads import (
    Sizes,
    absorb,
    cached_block,
    factors_at,
    new_heads,
    slots_of,
)
from moefuse.backends.gpu.triton.backend import launch
from moefuse.backends.gpu.triton.targets import follow_previous_kernel, operand, store_rounded
from moefuse.spec import Decoder

_RESIDENT_PROGRAMS = 384  # about as many as a large GPU runs at once


@triton.jit
def _join(
    partials_at: tl.tensor,
    masses_at: tl.tensor,
    busy: tl.tensor,
    out_at: tl.tensor,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """The mean of the `busy` splits' results, weighted by their shares of the softmax."""
    split = tl.arange(0, SIZES.splits)[None, :, None]
    column = tl.arange(0, SIZES.padded_width)[None, None, :]
    for first in range(0, SIZES.group, SIZES.joined):
        member = first + tl.arange(0, SIZES.joined)[:, None, None]
        row = split * SIZES.padded_group + member
        # Other multiprocessors wrote these, so they are read past this one's L1 cache.
        at = partials_at + row * SIZES.padded_width + column
        partials = tl.load(at, split < busy, 0.0, cache_modifier=".cg")
        masses = tl.load(masses_at + row, split < busy, float("-inf"), cache_modifier=".cg")
        shares = tl.exp(masses - tl.max(masses, 1, keep_dims=True))
        mean = tl.sum(partials * shares, 1, keep_dims=True) / tl.sum(shares, 1, keep_dims=True)
        real = (member < SIZES.group) & (column < SIZES.width)
        store_rounded(out_at + member * SIZES.width + column, mean, real, ARCHITECTURE)


@triton.jit(do_not_specialize=["capacity", "window"])
def _attention_kernel(
    projected_at: tl.tensor,
    positions_at: tl.tensor,
    firsts_at: tl.tensor,
    pages_at: tl.tensor,
    query_gain_at: tl.tensor,
    key_gain_at: tl.tensor,
    rotation_at: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    partials_at: tl.tensor,
    masses_at: tl.tensor,
    arrivals_at: tl.tensor,
    out_at: tl.tensor,
    capacity: tl.int32,
    window: tl.int32,
    scale: tl.float32,
    epsilon: tl.float32,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = projected_at.dtype.element_ty
    head, split, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position = tl.load(positions_at + sequence).to(tl.int32)
    splits = SIZES.splits
    if pages_at is not None:
        pages_at += tl.load(firsts_at + sequence)
        splits = tl.num_programs(1)
    oldest = tl.maximum(position + 1 - window, 0)
    share = tl.maximum(tl.cdiv(position - oldest, splits * SIZES.block), 1) * SIZES.block
    busy = tl.maximum(tl.cdiv(position - oldest, share), 1)
    if split >= busy:
        return

    member = tl.arange(0, SIZES.rows)[:, None]
    column = tl.arange(0, SIZES.padded_width)[None, :]
    inside = column < SIZES.width
    rotation_at += position * (2 * SIZES.width)
    query_factors = factors_at(rotation_at, query_gain_at, SIZES)
    key_factors = factors_at(rotation_at, key_gain_at, SIZES)
    keys_at += head.to(tl.int64) * capacity * SIZES.width
    values_at += head.to(tl.int64) * capacity * SIZES.width
    begin = oldest + split * share
    end = tl.minimum(begin + share, position)
    keys, values = cached_block(keys_at, values_at, pages_at, begin, end, SIZES)
    slot = slots_of(pages_at, position, position >= 0, SIZES)
    # All of the above dates from earlier steps, so it may arrive while the projection still runs.
    follow_previous_kernel(ARCHITECTURE)

    projected_at += sequence * (SIZES.keys * (SIZES.group + 2) * SIZES.width)
    queries, key, value = new_heads(
        projected_at,
        head,
        member,
        (query_factors, key_factors),
        epsilon,
        query_gain_at is not None,
        SIZES,
    )

    # The first split starts from the new token, so no program reads what another one writes.
    first = split == 0
    peak = tl.where(first, tl.sum(queries * key, 1) * scale, float("-inf"))
    mass = tl.zeros_like(peak) + first.to(tl.float32)
    total = mass[:, None] * value.to(tl.float32)

    queries = operand(queries, TYPE, ARCHITECTURE)
    scores = tl.dot(queries, operand(tl.trans(keys), TYPE, ARCHITECTURE)) * scale
    token = tl.arange(0, SIZES.block)[None, :]
    peak, mass, total = absorb(scores, values, token < end - begin, peak, mass, total, ARCHITECTURE)
    for block in range(begin + SIZES.block, end, SIZES.block):
        keys, values = cached_block(keys_at, values_at, pages_at, block, end, SIZES)
        seen = token < end - block
        scores = tl.dot(queries, operand(tl.trans(keys), TYPE, ARCHITECTURE)) * scale
        peak, mass, total = absorb(scores, values, seen, peak, mass, total, ARCHITECTURE)
    if first:
        store_rounded(keys_at + slot * SIZES.width + column, key, inside, ARCHITECTURE)
        tl.store(values_at + slot * SIZES.width + column, value, inside)

    head += sequence * SIZES.keys
    partials_at += head * (SIZES.splits * SIZES.padded_group * SIZES.padded_width)
    masses_at += head * (SIZES.splits * SIZES.padded_group)
    row, kept = split * SIZES.padded_group + member, member < SIZES.padded_group
    tl.store(partials_at + row * SIZES.padded_width + column, total / mass[:, None], kept)
    tl.store(masses_at + row, (peak + tl.log(mass))[:, None], kept)
    tl.debug_barrier()  # one thread counts the program in, and must follow every thread's stores
    if tl.atomic_add(arrivals_at + head, 1, sem="acq_rel") == busy - 1:
        tl.store(arrivals_at + head, 0)
        out_at += head * (SIZES.group * SIZES.width)
        _join(partials_at, masses_at, busy, out_at, SIZES, ARCHITECTURE)


@dataclass(frozen=True)
class Batch:
    """T tokens of several sequences in a paged cache. All the tensors are int32.

    The first `singles` are each the only one of their sequence. `tiles`, from `prompt_tiles`,
    covers the rest.
    """

    positions: Tensor  # [T]
    firsts: Tensor  # [T]: where its sequence's pages begin in `pages`
    pages: Tensor
    page_tokens: int
    singles: int
    tiles: Tensor | None


class Attention:
    """Serves every layer, one call at a time: the calls share their scratch.

    `rotation` is float32 [positions, 2, width]: the cosines, then the sines.
    """

    def __init__(self, spec: Decoder, rotation: Tensor, sequences: int = 1) -> None:
        self._spec, self._rotation = spec, rotation
        sizes = self._sizes = Sizes.of(spec)
        heads = sequences * spec.key_heads
        rows = heads * sizes.splits * sizes.padded_group
        self._scratch = (
            rotation.new_empty(rows, sizes.padded_width),
            rotation.new_empty(rows),
            rotation.new_zeros(heads, dtype=torch.int32),
        )

    def __call__(
        self,
        projected: Tensor,
        position: Tensor,
        cache: tuple[Tensor, Tensor],
        *,
        gains: tuple[Tensor, Tensor] | None = None,
        window: int | None = None,
    ) -> Tensor:
        """Store the token's key and value at `position` [1], and give its heads' outputs.

        `projected` [1, (queries + 2 * keys) * width] holds its queries, keys and values. `cache`
        is keys and values, each [1, keys, positions, width]. `gains` are the weights of the query
        and key norms. A token sees the last `window` tokens, itself among them.

        Only `projected` may come from a kernel that lets its successor start early.
        """
        inputs = projected, position, None, None, *(gains or (None, None)), self._rotation, *cache
        out = projected.new_empty(1, self._spec.query_heads * self._spec.head_width)
        self._attend_singly(inputs, out, 1, window, self._sizes)
        return out

    def of_batch(
        self,
        projected: Tensor,
        batch: Batch,
        cache: tuple[Tensor, Tensor],
        *,
        gains: tuple[Tensor, Tensor] | None = None,
        window: int | None = None,
    ) -> Tensor:
        """The same for T tokens. The cache's positions are then the slots of its pages."""
        spec, capacity = self._spec, cache[0].shape[2]
        sizes = replace(self._sizes, page=batch.page_tokens)
        places = batch.positions, batch.firsts, batch.pages
        inputs = projected, *places, *(gains or (None, None)), self._rotation, *cache
        out = projected.new_empty(len(projected), spec.query_heads * spec.head_width)
        if batch.singles:
            self._attend_singly(inputs, out, batch.singles, window, sizes)
        if batch.tiles is not None and len(batch.tiles):
            launch(
                prompt.write_kernel,
                (len(projected) - batch.singles, spec.key_heads),
                *(*inputs, out, capacity, batch.singles, float(spec.norm_epsilon), sizes),
                num_warps=1,
            )
            launch(
                prompt.read_kernel,
                (spec.query_heads, len(batch.tiles) // 2),
                *(batch.tiles, *places, *cache, out, capacity, min(window or capacity, capacity)),
                *(float(spec.attention_scale), prompt.TILE, sizes),
                num_warps=4,
                num_stages=2,
            )
        return out

    def _attend_singly(
        self, inputs: tuple[Any, ...], out: Tensor, count: int, window: int | None, sizes: Sizes
    ) -> None:
        spec, capacity = self._spec, inputs[-1].shape[2]
        splits = sizes.splits
        if count > 1:
            splits = min(splits, max(1, _RESIDENT_PROGRAMS // (count * spec.key_heads)))
        launch(
            _attention_kernel,
            (spec.key_heads, splits, count),
            *(*inputs, *self._scratch, out, capacity, min(window or capacity, capacity)),
            *(float(spec.attention_scale), float(spec.norm_epsilon), sizes),
            num_warps=4,
            num_stages=2,
        )
