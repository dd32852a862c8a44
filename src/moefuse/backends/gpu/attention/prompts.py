"""Attention for runs of several tokens over a paged cache: one launch writes it, one reads it."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.attention import TILE, Heads, PagedBatch, PagedLayer
from moefuse.backends.gpu.attention.heads import (
    LOG2_E,
    SMALLEST_MMA,
    Sizes,
    absorb,
    cached_block,
    gate_arguments,
    head_arguments,
    heads_of,
    load_heads,
    place_arguments,
    rotary_factors,
    scaled,
    slots_of,
    window_of,
)
from moefuse.backends.gpu.triton.backend import launch, target_of
from moefuse.backends.gpu.triton.targets import (
    follow_previous_kernel,
    operand,
    store_rounded,
)


@triton.jit(do_not_specialize=["capacity", "first_row"])
def _store_kernel(
    positions_at: tl.tensor,
    firsts_at: tl.tensor,
    pages_at: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    capacity: tl.int32,
    new_at: tl.tuple,
    strides: tl.tuple,
    rotation_at: tl.tensor,
    query_gain_at: tl.tensor,
    key_gain_at: tl.tensor,
    value_gain_at: tl.tensor,
    epsilon: tl.float32,
    first_row: tl.int32,
    GROUP: tl.constexpr,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Caches one head's key and value of a token, and rotates its queries if it is asked to."""
    row, head = first_row + tl.program_id(0), tl.program_id(1)
    position = tl.load(positions_at + row)
    slot = slots_of(pages_at + tl.load(firsts_at + row), position, position >= 0, SIZES)
    follow_previous_kernel(ARCHITECTURE)

    factors = rotary_factors(rotation_at, query_gain_at, key_gain_at, value_gain_at, row, SIZES)
    member = tl.arange(0, GROUP)[:, None]
    heads_at, real = heads_of(new_at, strides, row, head, member, SIZES), member < SIZES.group
    ROTATES: tl.constexpr = rotation_at is not None
    NORMED: tl.constexpr = query_gain_at is not None
    queries, key, value = load_heads(heads_at, real, factors, epsilon, ROTATES, NORMED, SIZES)

    slot += head.to(tl.int64) * capacity
    column = tl.arange(0, SIZES.padded_width)[None, :]
    inside = column < SIZES.width
    store_rounded(keys_at + slot * SIZES.width + column, key, inside, ARCHITECTURE)
    value_column = tl.arange(0, SIZES.padded_value_width)[None, :]
    value_at = values_at + slot * SIZES.value_width + value_column
    tl.store(value_at, value, value_column < SIZES.value_width)
    if ROTATES:
        tl.debug_barrier()  # two threads read each value that one of them now replaces
        store_rounded(heads_at[0] + column, queries, real & inside, ARCHITECTURE)


@triton.jit(do_not_specialize=["capacity", "window"])
def _prefill_kernel(
    positions_at: tl.tensor,
    firsts_at: tl.tensor,
    pages_at: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    capacity: tl.int32,
    tiles_at: tl.tensor,
    queries_at: tl.tensor,
    strides: tl.tuple,
    sinks_at: tl.tensor,
    gates_at: tl.tensor,
    gate_strides: tl.tuple,
    out_at: tl.tensor,
    window: tl.int32,
    scale: tl.float32,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """One head's outputs for a tile of queries or, if heads are wide, for ROWS of them."""
    TYPE: tl.constexpr = out_at.dtype.element_ty
    # A prompt's last tiles read the most, so they start first.
    head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    skipped = tl.program_id(2) * ROWS
    row = tl.load(tiles_at + 2 * tile) + skipped
    count = tl.minimum(tl.load(tiles_at + 2 * tile + 1) - skipped, ROWS)
    if count <= 0:
        return
    start = tl.load(positions_at + row)
    first_slot = (head // SIZES.group).to(tl.int64) * capacity
    cache_at = (
        keys_at + first_slot * SIZES.width,
        values_at + first_slot * SIZES.value_width,
        pages_at + tl.load(firsts_at + row),
    )
    follow_previous_kernel(ARCHITECTURE)

    member = tl.arange(0, ROWS)[:, None]
    rows, column = (row + member).to(tl.int64), tl.arange(0, SIZES.padded_width)[None, :]
    queries_at += rows * strides[0] + head.to(tl.int64) * strides[1] + column
    queries = tl.load(queries_at, (member < count) & (column < SIZES.width), 0.0)
    queries = operand(queries, TYPE, ARCHITECTURE)
    # Finite, since a window may hide the whole of a block from a token.
    peak = tl.full((ROWS, 1), -1e30, tl.float32)
    mass = tl.zeros((ROWS, 1), tl.float32)
    if sinks_at is not None:
        peak, mass = mass + tl.load(sinks_at + head).to(tl.float32) * LOG2_E, mass + 1
    VALUE_WIDTH: tl.constexpr = SIZES.padded_value_width
    total = tl.zeros((ROWS, VALUE_WIDTH), tl.float32)
    # Blocks begin at whole multiples, so that a token's bits do not depend on its tile.
    oldest, end = tl.maximum(start + 1 - window, 0), start + count
    for block in range(oldest // BLOCK * BLOCK, end, BLOCK):
        keys, values = cached_block(cache_at, block + tl.arange(0, BLOCK), oldest, end, SIZES)
        scores = scaled(tl.dot(queries, operand(tl.trans(keys), TYPE, ARCHITECTURE)), scale, SIZES)
        if (block + BLOCK > start) | (block < end - window):  # else every row sees all of it
            distance = start + member - block - tl.arange(0, BLOCK)[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        peak, mass, total = absorb((peak, mass, total), scores, values, ARCHITECTURE)
    value_column = tl.arange(0, VALUE_WIDTH)[None, :]
    real, total = (member < count) & (value_column < SIZES.value_width), total / mass
    if gates_at is not None:
        gates_at += rows * gate_strides[0] + head * gate_strides[1] + value_column
        total *= tl.sigmoid(tl.load(gates_at, real, 0.0).to(tl.float32))
    out_at += (rows * (SIZES.kv_heads * SIZES.group) + head) * SIZES.value_width + value_column
    store_rounded(out_at, total, real, ARCHITECTURE)


class _Tiling(NamedTuple):
    rows: int
    block: int  # cached tokens in one product
    warps: int


@functools.cache
def _tiling(sizes: Sizes, shared_bytes: int) -> _Tiling:
    """With fewer rows than 128, reading keys and values from the L2 cache is what takes time."""
    most_rows = TILE if sizes.padded_value_width <= 256 else TILE // 2
    token_bytes = 2 * (sizes.padded_width + sizes.padded_value_width)
    for rows, block in (most_rows, 64), (most_rows, 32), (64, 32), (32, 32), (32, SMALLEST_MMA):
        if 2 * rows * sizes.padded_width + 2 * block * token_bytes <= 0.9 * shared_bytes:
            break
    return _Tiling(rows, block, 4 if token_bytes <= 512 else 8)


def store(layer: PagedLayer, new: Heads, batch: PagedBatch) -> None:
    sizes = Sizes.of(layer)
    group = 1 if layer.rotary is None else triton.next_power_of_2(sizes.group)
    launch(
        _store_kernel,
        (len(new.queries) - batch.singles, sizes.kv_heads),
        *place_arguments(layer, batch),
        *head_arguments(layer, new),
        *(batch.singles, group, sizes),
        num_warps=min(8, triton.cdiv(group * sizes.padded_width, 1024)),
    )


def prefill(layer: PagedLayer, queries: Tensor, batch: PagedBatch, out: Tensor) -> None:
    """Not for a latent, which many queries read faster once it is expanded into heads."""
    kind, sizes = layer.kind, Sizes.of(layer)
    assert not sizes.is_latent
    tiling = _tiling(sizes, target_of(out.device).shared_bytes)
    launch(
        _prefill_kernel,
        (kind.heads, len(batch.tiles) // 2, TILE // tiling.rows),
        *place_arguments(layer, batch),
        *(batch.tiles, queries, queries.stride()[:2], layer.sinks, *gate_arguments(layer), out),
        *(window_of(layer), float(kind.scale), tiling.rows, tiling.block, sizes),
        num_warps=tiling.warps,
        num_stages=3,
    )
