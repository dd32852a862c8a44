"""Attention for runs of several tokens over a paged cache: one launch writes it, one reads it."""

import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.attention import TILE, Heads, PagedBatch, PagedLayer
from moefuse.backends.gpu.attention.heads import (
    Sizes,
    absorb,
    cached_block,
    head_arguments,
    heads_of,
    load_heads,
    place_arguments,
    rotary_factors,
    scaled,
    slots_of,
)
from moefuse.backends.gpu.triton.backend import launch
from moefuse.backends.gpu.triton.targets import (
    follow_previous_kernel,
    operand,
    store_rounded,
    wait_for_product,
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
    epsilon: tl.float32,
    rotated_at: tl.tensor,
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

    factors = rotary_factors(rotation_at, query_gain_at, key_gain_at, row, SIZES)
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
        heads = (row.to(tl.int64) * SIZES.kv_heads + head) * SIZES.group + member
        at = rotated_at + heads * SIZES.width + column
        store_rounded(at, queries, real & inside, ARCHITECTURE)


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
    out_at: tl.tensor,
    window: tl.int32,
    scale: tl.float32,
    ROWS: tl.constexpr,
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
    peak = tl.full((ROWS,), -1e30, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    if sinks_at is not None:
        peak, mass = mass + tl.load(sinks_at + head).to(tl.float32), mass + 1
    VALUE_WIDTH: tl.constexpr = SIZES.padded_value_width
    total = tl.zeros((ROWS, VALUE_WIDTH), tl.float32)
    # Blocks begin at whole multiples, so that a token's bits do not depend on its tile.
    oldest = tl.maximum(start + 1 - window, 0)
    for block in range(oldest // SIZES.block * SIZES.block, start + count, SIZES.block):
        keys, values = cached_block(cache_at, block, oldest, start + count, SIZES)
        scores = scaled(tl.dot(queries, operand(tl.trans(keys), TYPE, ARCHITECTURE)), scale, SIZES)
        distance = start + member - block - tl.arange(0, SIZES.block)[None, :]
        seen = (distance >= 0) & (distance < window)
        peak, mass, total = absorb(scores, values, seen, peak, mass, total, ARCHITECTURE)
        wait_for_product(ARCHITECTURE)
    value_column = tl.arange(0, VALUE_WIDTH)[None, :]
    out_at += (rows * (SIZES.kv_heads * SIZES.group) + head) * SIZES.value_width + value_column
    real = (member < count) & (value_column < SIZES.value_width)
    store_rounded(out_at, total / mass[:, None], real, ARCHITECTURE)


def store(layer: PagedLayer, new: Heads, batch: PagedBatch) -> Tensor:
    sizes, queries = Sizes.of(layer.kind).turned_by(layer.rotary), new.queries
    rotated = None if layer.rotary is None else queries.new_empty(queries.shape)
    group = 1 if rotated is None else triton.next_power_of_2(sizes.group)
    launch(
        _store_kernel,
        (len(queries) - batch.singles, sizes.kv_heads),
        *place_arguments(layer, batch),
        *head_arguments(layer, new),
        *(rotated, batch.singles, group, sizes),
        num_warps=1,
    )
    return queries if rotated is None else rotated


def prefill(layer: PagedLayer, queries: Tensor, batch: PagedBatch, out: Tensor) -> None:
    """Not for a latent, which many queries read faster once it is expanded into heads."""
    kind, sizes = layer.kind, Sizes.of(layer.kind)
    assert not sizes.is_latent
    is_wide = max(sizes.padded_width, sizes.padded_value_width) > 256
    rows = TILE // 2 if is_wide else TILE
    launch(
        _prefill_kernel,
        (kind.heads, len(batch.tiles) // 2, TILE // rows),
        *place_arguments(layer, batch),
        *(batch.tiles, queries, queries.stride()[:2], layer.sinks, out),
        *(kind.window or 1 << 30, float(kind.scale), rows, sizes),
        num_warps=8 if is_wide else 4,
        num_stages=2,
    )
