"""Kernels over slots, the (token, choice) pairs: listing, reordering and summing them."""

from dataclasses import dataclass

import triton
import triton.language as tl

from moefuse.backends.gpu.triton.targets import follow_previous_kernel, store_rounded


@dataclass(frozen=True)
class Choices:
    """The sizes that go with a call's ids and its expert map."""

    top_k: int
    mapped: int  # entries in the map
    experts: int  # on this device
    padded_experts: int


@triton.jit
def local_experts(
    ids_at: tl.tensor, live: tl.tensor, map_at: tl.tensor, CHOICES: tl.constexpr
) -> tl.tensor:
    """Each slot's position among this device's experts, or -1 where it adds nothing."""
    ids = tl.load(ids_at, live, -1)
    if map_at is not None:
        ids = tl.load(map_at + ids, (ids >= 0) & (ids < CHOICES.mapped), -1)
    return tl.where((ids >= 0) & (ids < CHOICES.experts), ids, -1).to(tl.int32)


@triton.jit(do_not_specialize=["slot_count"])
def sort_kernel(
    ids_at: tl.tensor,
    map_at: tl.tensor,
    spans_at: tl.tensor,
    sorted_at: tl.tensor,
    slot_count: tl.int32,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Each program lists one expert's slots. No atomics, so nothing has to be zeroed first."""
    follow_previous_kernel(ARCHITECTURE)
    expert = tl.program_id(0)
    earlier = tl.zeros([BLOCK], tl.int32)
    for first in range(0, slot_count, BLOCK):
        slots = first + tl.arange(0, BLOCK)
        owners = local_experts(ids_at + slots, slots < slot_count, map_at, CHOICES)
        earlier += ((owners >= 0) & (owners < expert)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, slot_count, BLOCK):
        slots = first + tl.arange(0, BLOCK)
        mine = (local_experts(ids_at + slots, slots < slot_count, map_at, CHOICES) == expert).to(
            tl.int32
        )
        tl.store(sorted_at + end + tl.cumsum(mine) - 1, slots, mine != 0)
        end += tl.sum(mine)
    tl.store(spans_at + 2 * expert, start)
    tl.store(spans_at + 2 * expert + 1, end - start)


@triton.jit
def reorder_kernel(
    x_at: tl.tensor,
    orders_at: tl.tensor,
    ids_at: tl.tensor,
    map_at: tl.tensor,
    rows_at: tl.tensor,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Write each slot's row of x, in the order of its expert's columns."""
    follow_previous_kernel(ARCHITECTURE)
    slot = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    # No product reads a skipped slot's row, so any order will do for it.
    expert = tl.maximum(local_experts(ids_at + slot, True, map_at, CHOICES), 0)
    live = columns < WIDTH
    order = tl.load(orders_at + expert * WIDTH + columns, live, 0)
    values = tl.load(x_at + slot // CHOICES.top_k * WIDTH + order)
    tl.store(rows_at + slot * WIDTH + columns, values, live)


@triton.jit(do_not_specialize=["splits"])
def combine_kernel(
    y_at: tl.tensor,
    weights_at: tl.tensor,
    ids_at: tl.tensor,
    map_at: tl.tensor,
    out_at: tl.tensor,
    splits: tl.int32,
    CHOICES: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Sum y [T, K, splits, WIDTH] in a fixed order. Without ids, every weight is 1."""
    follow_previous_kernel(ARCHITECTURE)
    token = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for split in range(splits):
        for choice in tl.range(CHOICES.top_k, loop_unroll_factor=min(CHOICES.top_k, 8)):
            slot = token * CHOICES.top_k + choice
            y = tl.load(y_at + (slot * splits + split) * WIDTH + columns, columns < WIDTH)
            y = y.to(tl.float32)
            if ids_at is not None:  # a skipped slot's y was never written, and may hold NaN
                used = local_experts(ids_at + slot, True, map_at, CHOICES) >= 0
                y = tl.where(used, y * tl.load(weights_at + slot).to(tl.float32), 0.0)
            total += y
    store_rounded(out_at + token * WIDTH + columns, total, columns < WIDTH, ARCHITECTURE)
