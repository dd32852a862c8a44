"""Single tokens' attention: head norms, rotation, the cache write and the sum.

Each key-value head's context is split among programs (split-KV), so that a few heads fill the
device. A second launch joins the partial results, always in the same order.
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
_JOINED_COLUMNS = 128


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
def _shares(
    position: tl.tensor, window: tl.int32, splits: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """The oldest token in sight, the cached tokens of a split, and how many splits have any."""
    oldest = tl.maximum(position + 1 - window, 0)
    share = tl.maximum(tl.cdiv(position - oldest, splits * SIZES.block), 1) * SIZES.block
    return oldest, share, tl.maximum(tl.cdiv(position - oldest, share), 1)


@triton.jit
def _results_of(
    partials_at: tl.tensor,
    masses_at: tl.tensor,
    task: tl.tensor,
    splits: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:
    first = task * splits * SIZES.members
    return partials_at + first * SIZES.padded_value_width, masses_at + first


@triton.jit(do_not_specialize=["window", "splits"])
def _join_kernel(
    positions_at: tl.tensor,
    partials_at: tl.tensor,
    masses_at: tl.tensor,
    out_at: tl.tensor,
    window: tl.int32,
    splits: tl.int32,
    COLUMNS: tl.constexpr,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Some columns of one query head: its splits' mean, weighted by their shares of the softmax."""
    head, sequence = tl.program_id(0), tl.program_id(2)
    _, _, busy = _shares(tl.load(positions_at + sequence), window, splits, SIZES)
    follow_previous_kernel(ARCHITECTURE)
    part, member = head % SIZES.group // SIZES.members, head % SIZES.group % SIZES.members
    task = (sequence * SIZES.kv_heads + head // SIZES.group) * SIZES.parts + part
    results_at = _results_of(partials_at, masses_at, task, splits, SIZES)
    out_at += (sequence * tl.num_programs(0) + head - member) * SIZES.value_width
    member = (member + tl.arange(0, 1))[:, None, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, None, :]
    split = tl.arange(0, SIZES.splits)[None, :, None]
    row = split * SIZES.members + member
    at = results_at[0] + row * SIZES.padded_value_width + column
    partials = tl.load(at, split < busy, 0.0, cache_modifier=".cg")
    masses = tl.load(results_at[1] + row, split < busy, float("-inf"), cache_modifier=".cg")
    shares = tl.exp(masses - tl.max(masses, 1, keep_dims=True))
    mean = tl.sum(partials * shares, 1, keep_dims=True) / tl.sum(shares, 1, keep_dims=True)
    real = (member < SIZES.members) & (column < SIZES.value_width)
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
    oldest, share, busy = _shares(position, window, splits, SIZES)
    if split >= busy:
        return

    factors = rotary_factors(rotation_at, query_gain_at, key_gain_at, sequence, SIZES)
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
    results_at = _results_of(partials_at, masses_at, task, splits, SIZES)
    row, kept = split * SIZES.members + member, member < SIZES.members
    tl.store(results_at[0] + row * SIZES.padded_value_width + column, total / mass[:, None], kept)
    tl.store(results_at[1] + row, (peak + tl.log(mass))[:, None], kept)


def decode(layer: PagedLayer, new: Heads, batch: PagedBatch, out: Tensor) -> None:
    """Only `new` may come from the launch before, since this one starts while that runs."""
    kind, sizes = layer.kind, Sizes.of(layer.kind).turned_by(layer.rotary)
    heads = sizes.kv_heads * sizes.parts
    splits = min(sizes.splits, max(1, _RESIDENT_PROGRAMS // (batch.singles * heads)))
    rows = batch.singles * heads * splits * sizes.members
    partials = out.new_empty(rows, sizes.padded_value_width, dtype=torch.float32)
    masses, window = partials.new_empty(rows), kind.window or 1 << 30
    launch(
        _decode_kernel,
        (heads, splits, batch.singles),
        *place_arguments(layer, batch),
        *head_arguments(layer, new),
        *(layer.sinks, partials, masses),
        *(window, float(kind.scale), sizes),
        num_warps=4 if sizes.padded_value_width <= 256 else 8,
        num_stages=2,
    )
    columns = min(_JOINED_COLUMNS, sizes.padded_value_width)
    grid = kind.heads, triton.cdiv(sizes.value_width, columns), batch.singles
    launch(
        _join_kernel,
        grid,
        batch.positions,
        partials,
        masses,
        out,
        window,
        splits,
        columns,
        sizes,
    )
