"""One launch for single tokens' attention: head norms, rotation, the cache write and the sum.

Each key-value head's context is split among programs (split-KV), so that a few heads fill the
device. The program that finishes last joins the partial results, always in the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.attention import Heads, PagedBatch, PagedLayer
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
from moefuse.backends.gpu.triton.targets import follow_previous_kernel, operand, store_rounded

_RESIDENT_PROGRAMS = 384  # about as many as a large GPU runs at once


@triton.jit
def _scores(
    queries: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    scale: tl.float32,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> tl.tensor:
    scores = tl.dot(queries[0], operand(tl.trans(keys), keys.dtype, ARCHITECTURE))
    if SIZES.is_latent:
        scores = tl.dot(queries[1], operand(tl.trans(values), keys.dtype, ARCHITECTURE), scores)
    return scaled(scores, scale, SIZES)


@triton.jit
def _join(
    partials_at: tl.tensor,
    masses_at: tl.tensor,
    busy: tl.tensor,
    out_at: tl.tensor,
    members: tl.tensor,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """The mean of the `busy` splits' results, weighted by their shares of the softmax."""
    split = tl.arange(0, SIZES.splits)[None, :, None]
    column = tl.arange(0, SIZES.padded_value_width)[None, None, :]
    for first in range(0, min(SIZES.group, SIZES.members), SIZES.joined):
        member = first + tl.arange(0, SIZES.joined)[:, None, None]
        row = split * SIZES.members + member
        # Other SMs wrote these, so they are read past this one's L1 cache.
        at = partials_at + row * SIZES.padded_value_width + column
        partials = tl.load(at, split < busy, 0.0, cache_modifier=".cg")
        masses = tl.load(masses_at + row, split < busy, float("-inf"), cache_modifier=".cg")
        shares = tl.exp(masses - tl.max(masses, 1, keep_dims=True))
        mean = tl.sum(partials * shares, 1, keep_dims=True) / tl.sum(shares, 1, keep_dims=True)
        real = (member < members) & (column < SIZES.value_width)
        store_rounded(out_at + member * SIZES.value_width + column, mean, real, ARCHITECTURE)


@triton.jit(do_not_specialize=["capacity", "window"])
def _decode_kernel(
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
    sinks_at: tl.tensor,
    partials_at: tl.tensor,
    masses_at: tl.tensor,
    counters_at: tl.tensor,
    out_at: tl.tensor,
    window: tl.int32,
    scale: tl.float32,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = keys_at.dtype.element_ty
    split, sequence, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    head, part = tl.program_id(0) // SIZES.parts, tl.program_id(0) % SIZES.parts
    position = tl.load(positions_at + sequence)
    pages_at += tl.load(firsts_at + sequence)
    oldest = tl.maximum(position + 1 - window, 0)
    share = tl.maximum(tl.cdiv(position - oldest, splits * SIZES.block), 1) * SIZES.block
    busy = tl.maximum(tl.cdiv(position - oldest, share), 1)
    if split >= busy:
        return

    factors = rotary_factors(rotation_at, query_gain_at, key_gain_at, position, SIZES)
    keys_at += head.to(tl.int64) * capacity * SIZES.width
    values_at += head.to(tl.int64) * capacity * SIZES.value_width
    cache_at = keys_at, values_at, pages_at
    begin = oldest + split * share
    end = tl.minimum(begin + share, position)
    keys, values = cached_block(cache_at, begin, begin, end, SIZES)
    slot = slots_of(pages_at, position, position >= 0, SIZES)
    # All of the above dates from earlier steps, so it may arrive while the projection still runs.
    follow_previous_kernel(ARCHITECTURE)

    member = tl.arange(0, SIZES.rows)[:, None]
    first_member = part * SIZES.members
    members = tl.minimum(SIZES.group - first_member, SIZES.members)
    heads_at = heads_of(new_at, strides, sequence, head, first_member + member, SIZES)
    ROTATES: tl.constexpr = rotation_at is not None
    NORMED: tl.constexpr = query_gain_at is not None
    own, key, value = load_heads(
        heads_at, member < members, factors, epsilon, ROTATES, NORMED, SIZES
    )
    column = tl.arange(0, SIZES.padded_value_width)[None, :]
    inside = column < SIZES.value_width
    score, latent = tl.sum(own * key, 1), own
    if SIZES.is_latent:
        latent = tl.load(heads_at[0] + SIZES.width + column, (member < members) & inside, 0.0)
        score += tl.sum(latent.to(tl.float32) * value.to(tl.float32), 1)
    queries = operand(own, TYPE, ARCHITECTURE), operand(latent, TYPE, ARCHITECTURE)

    # The first split starts from the new token, so no program reads what another one writes.
    first, first_head = split == 0, head * SIZES.group + first_member
    peak = scaled(score, scale, SIZES)
    weight = tl.zeros_like(peak) + 1
    mass = weight
    if sinks_at is not None:
        listed = tl.arange(0, SIZES.rows)
        sink = tl.load(sinks_at + first_head + listed, listed < members, 0.0).to(tl.float32)
        higher = tl.maximum(peak, sink)
        peak, weight = higher, tl.exp(peak - higher)
        mass = weight + tl.exp(sink - higher)
    peak, mass = tl.where(first, peak, float("-inf")), tl.where(first, mass, 0.0)
    total = tl.where(first, weight, 0.0)[:, None] * value.to(tl.float32)

    token = tl.arange(0, SIZES.block)[None, :]
    scores = _scores(queries, keys, values, scale, SIZES, ARCHITECTURE)
    peak, mass, total = absorb(scores, values, token < end - begin, peak, mass, total, ARCHITECTURE)
    for block in range(begin + SIZES.block, end, SIZES.block):
        keys, values = cached_block(cache_at, block, block, end, SIZES)
        scores = _scores(queries, keys, values, scale, SIZES, ARCHITECTURE)
        seen = token < end - block
        peak, mass, total = absorb(scores, values, seen, peak, mass, total, ARCHITECTURE)
    if first & (part == 0):
        key_column = tl.arange(0, SIZES.padded_width)[None, :]
        key_at = keys_at + slot * SIZES.width + key_column
        store_rounded(key_at, key, key_column < SIZES.width, ARCHITECTURE)
        tl.store(values_at + slot * SIZES.value_width + column, value, inside)

    task = sequence * tl.num_programs(0) + tl.program_id(0)
    partials_at += task * splits * (SIZES.members * SIZES.padded_value_width)
    masses_at += task * splits * SIZES.members
    row, kept = split * SIZES.members + member, member < SIZES.members
    tl.store(partials_at + row * SIZES.padded_value_width + column, total / mass[:, None], kept)
    tl.store(masses_at + row, (peak + tl.log(mass))[:, None], kept)
    tl.debug_barrier()  # one thread counts the program in, and must follow every thread's stores
    if tl.atomic_add(counters_at + task, 1, sem="acq_rel") == busy - 1:
        tl.store(counters_at + task, 0)
        out_at += (sequence * (SIZES.kv_heads * SIZES.group) + first_head) * SIZES.value_width
        _join(partials_at, masses_at, busy, out_at, members, SIZES, ARCHITECTURE)


def decode(layer: PagedLayer, new: Heads, batch: PagedBatch, out: Tensor) -> None:
    """Only `new` may come from a kernel that lets its successor start early."""
    kind, sizes = layer.kind, Sizes.of(layer.kind)
    heads = sizes.kv_heads * sizes.parts
    splits = min(sizes.splits, max(1, _RESIDENT_PROGRAMS // (batch.singles * heads)))
    rows = batch.singles * heads * splits * sizes.members
    partials = out.new_empty(rows, sizes.padded_value_width, dtype=torch.float32)
    launch(
        _decode_kernel,
        (heads, splits, batch.singles),
        *place_arguments(layer, batch),
        *head_arguments(layer, new),
        *(layer.sinks, partials, partials.new_empty(rows), layer.counters, out),
        *(kind.window or 1 << 30, float(kind.scale), sizes),
        num_warps=4 if sizes.padded_value_width <= 256 else 8,
        num_stages=2,
    )
