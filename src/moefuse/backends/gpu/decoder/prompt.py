"""Attention for runs of several tokens over a paged cache: one launch writes it, one reads it."""

import triton
import triton.language as tl

from moefuse.backends.gpu.decoder.heads import (
    absorb,
    cached_block,
    factors_at,
    new_heads,
    slots_of,
)
from moefuse.backends.gpu.triton.targets import (
    follow_previous_kernel,
    operand,
    store_rounded,
    wait_for_product,
)

TILE = 64  # tokens whose queries one program takes


def prompt_tiles(first: int, counts: list[int]) -> list[int]:
    """The first row and the size of each tile, in turn, for runs that follow the row `first`."""
    tiles: list[int] = []
    for count in counts:
        for offset in range(0, count, TILE):
            tiles += first + offset, min(TILE, count - offset)
        first += count
    return tiles


@triton.jit(do_not_specialize=["capacity", "first_row"])
def write_kernel(
    projected_at: tl.tensor,
    positions_at: tl.tensor,
    firsts_at: tl.tensor,
    pages_at: tl.tensor,
    query_gain_at: tl.tensor,
    key_gain_at: tl.tensor,
    rotation_at: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    out_at: tl.tensor,
    capacity: tl.int32,
    first_row: tl.int32,
    epsilon: tl.float32,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Caches a token's key and value, and leaves its rotated queries where its output will go."""
    row, head = first_row + tl.program_id(0), tl.program_id(1)
    position = tl.load(positions_at + row)
    slot = slots_of(pages_at + tl.load(firsts_at + row), position, position >= 0, SIZES)
    rotation_at += position * (2 * SIZES.width)
    query_factors = factors_at(rotation_at, query_gain_at, SIZES)
    key_factors = factors_at(rotation_at, key_gain_at, SIZES)
    follow_previous_kernel(ARCHITECTURE)

    member = tl.arange(0, SIZES.padded_group)[:, None]
    column = tl.arange(0, SIZES.padded_width)[None, :]
    inside = column < SIZES.width
    real = (member < SIZES.group) & inside
    projected_at += row.to(tl.int64) * (SIZES.keys * (SIZES.group + 2) * SIZES.width)
    queries, key, value = new_heads(
        projected_at,
        head,
        member,
        (query_factors, key_factors),
        epsilon,
        query_gain_at is not None,
        SIZES,
    )

    cached = (head.to(tl.int64) * capacity + slot) * SIZES.width + column
    store_rounded(keys_at + cached, key, inside, ARCHITECTURE)
    tl.store(values_at + cached, value, inside)
    out_at += row.to(tl.int64) * (SIZES.keys * SIZES.group * SIZES.width)
    query_offsets = (head * SIZES.group + member) * SIZES.width
    store_rounded(out_at + query_offsets + column, queries, real, ARCHITECTURE)


@triton.jit(do_not_specialize=["capacity", "window"])
def read_kernel(
    tiles_at: tl.tensor,
    positions_at: tl.tensor,
    firsts_at: tl.tensor,
    pages_at: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    out_at: tl.tensor,
    capacity: tl.int32,
    window: tl.int32,
    scale: tl.float32,
    ROWS: tl.constexpr,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Replaces one head's queries of a tile with its outputs."""
    TYPE: tl.constexpr = out_at.dtype.element_ty
    # A prompt's last tiles read the most, so they start first.
    head, tile = tl.program_id(0), tl.num_programs(1) - 1 - tl.program_id(1)
    row, count = tl.load(tiles_at + 2 * tile), tl.load(tiles_at + 2 * tile + 1)
    start = tl.load(positions_at + row)
    pages_at += tl.load(firsts_at + row)
    keys_at += (head // SIZES.group).to(tl.int64) * capacity * SIZES.width
    values_at += (head // SIZES.group).to(tl.int64) * capacity * SIZES.width
    follow_previous_kernel(ARCHITECTURE)

    member = tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, SIZES.padded_width)[None, :]
    real = (member < count) & (column < SIZES.width)
    heads = (row + member).to(tl.int64) * (SIZES.keys * SIZES.group) + head
    queries = operand(tl.load(out_at + heads * SIZES.width + column, real, 0.0), TYPE, ARCHITECTURE)
    # Finite, since a window may hide the whole of a block from a token.
    peak = tl.full((ROWS,), -1e30, tl.float32)
    mass = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros(queries.shape, tl.float32)
    # Blocks begin at whole multiples, so that a token's bits do not depend on its tile.
    oldest = tl.maximum(start + 1 - window, 0) // SIZES.block * SIZES.block
    for block in range(oldest, start + count, SIZES.block):
        keys, values = cached_block(keys_at, values_at, pages_at, block, start + count, SIZES)
        scores = tl.dot(queries, operand(tl.trans(keys), TYPE, ARCHITECTURE)) * scale
        distance = start + member - block - tl.arange(0, SIZES.block)[None, :]
        seen = (distance >= 0) & (distance < window)
        peak, mass, total = absorb(scores, values, seen, peak, mass, total, ARCHITECTURE)
        wait_for_product(ARCHITECTURE)
    store_rounded(out_at + heads * SIZES.width + column, total / mass[:, None], real, ARCHITECTURE)
