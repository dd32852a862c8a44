"""Single tokens' attention: head norms, rotation, the cache write and the sum.

Each key-value head's context is split among programs (split-KV), so that a few heads fill the
device. A split gives each query head's mean of its values, and the binary logarithm of its mass in
the softmax. A second launch joins them, always in the same order.
"""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.attention import Heads, PagedBatch, PagedLayer
from moefuse.backends.gpu import is_on_hopper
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
from moefuse.backends.gpu.triton.backend import launch
from moefuse.backends.gpu.triton.targets import (
    follow_previous_kernel,
    operand,
    store_rounded,
)

_PROGRAMS = 128  # about one for each multiprocessor of a large GPU
_RESIDENT_PROGRAMS = 384  # about as many as it runs at once
_ACCUMULATORS = 4096  # float32 values that a program holds without spilling
_JOINED_VALUES = 4096  # that one program reads


@dataclass(frozen=True)
class _Tiling:
    block: int  # cached tokens in one product
    parts: int  # programs among which a group's heads are divided
    members: int  # heads in such a part, with padding
    rows: int  # of its queries' tile
    splits: int  # the most programs among which a context is divided


@functools.cache
def _tiling(sizes: Sizes) -> _Tiling:
    most_members = max(SMALLEST_MMA, _ACCUMULATORS // sizes.padded_value_width)
    members = min(triton.next_power_of_2(sizes.group), most_members)
    token = sizes.padded_width + sizes.padded_value_width
    block = 64 if token <= 256 else 32 if token <= 576 else 16  # two fit any GPU's shared memory
    parts = triton.cdiv(sizes.group, members)
    splits = triton.next_power_of_2(triton.cdiv(_PROGRAMS, sizes.kv_heads * parts))
    return _Tiling(block, parts, members, max(SMALLEST_MMA, members), splits)


@triton.jit
def _shares(
    position: tl.tensor, window: tl.int32, splits: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """The tokens in a single token's sight, those of a split, and how many splits have any."""
    seen = tl.minimum(position + 1, window)
    share = tl.cdiv(seen, splits * BLOCK) * BLOCK
    return seen, share, tl.cdiv(seen, share)


@triton.jit
def _absorb_block(
    softmax: tl.tuple,
    queries: tl.tuple,
    cached: tl.tuple,
    seen: tl.tensor,
    scale: tl.float32,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> tl.tuple:
    keys, values = cached
    scores = tl.dot(queries[0], operand(tl.trans(keys), keys.dtype, ARCHITECTURE))
    if SIZES.is_latent:
        scores = tl.dot(queries[1], operand(tl.trans(values), keys.dtype, ARCHITECTURE), scores)
    scores = tl.where(seen[None, :], scaled(scores, scale, SIZES), float("-inf"))
    return absorb(softmax, scores, values, ARCHITECTURE)


@triton.jit(do_not_specialize=["capacity", "window"])
def _split_kernel(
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
    sinks_at: tl.tensor,
    partials_at: tl.tensor,
    masses_at: tl.tensor,
    window: tl.int32,
    scale: tl.float32,
    TILING: tl.constexpr,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = keys_at.dtype.element_ty
    split, sequence, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    head, part = tl.program_id(0) // TILING.parts, tl.program_id(0) % TILING.parts
    position = tl.load(positions_at + sequence)
    pages_at += tl.load(firsts_at + sequence)
    in_sight, share, busy = _shares(position, window, splits, TILING.block)
    if split >= busy:
        return

    factors = rotary_factors(
        rotation_at, query_gain_at, key_gain_at, value_gain_at, sequence, SIZES
    )
    keys_at += head.to(tl.int64) * capacity * SIZES.width
    values_at += head.to(tl.int64) * capacity * SIZES.value_width
    cache_at = keys_at, values_at, pages_at
    begin, token = position + 1 - in_sight + split * share, tl.arange(0, TILING.block)
    end = tl.minimum(begin + share, position)
    cached = cached_block(cache_at, begin + token, begin, end, SIZES)
    slot = slots_of(pages_at, position, position >= 0, SIZES)
    member, first_member = tl.arange(0, TILING.rows)[:, None], part * TILING.members
    real = member < tl.minimum(SIZES.group - first_member, TILING.members)
    query_head = head * SIZES.group + first_member + member
    if sinks_at is not None:
        sink = tl.load(sinks_at + query_head, real, 0.0).to(tl.float32) * LOG2_E
    # All of the above dates from earlier steps, so it may arrive while the projection still runs.
    follow_previous_kernel(ARCHITECTURE)

    heads_at = heads_of(new_at, strides, sequence, head, first_member + member, SIZES)
    column = tl.arange(0, SIZES.padded_value_width)[None, :]
    inside = column < SIZES.value_width
    if SIZES.is_latent:
        latent = tl.load(heads_at[0] + SIZES.width + column, real & inside, 0.0)
    ROTATES: tl.constexpr = rotation_at is not None
    NORMED: tl.constexpr = query_gain_at is not None
    own, key, value = load_heads(heads_at, real, factors, epsilon, ROTATES, NORMED, SIZES)
    score = tl.sum(own * key, 1, keep_dims=True)
    if SIZES.is_latent:
        score += tl.sum(latent.to(tl.float32) * value.to(tl.float32), 1, keep_dims=True)
    else:
        latent = own
    queries = operand(own, TYPE, ARCHITECTURE), operand(latent, TYPE, ARCHITECTURE)

    # The last split starts from the new token, so no program reads what another one writes.
    last, peak = split == busy - 1, scaled(score, scale, SIZES)
    weight = tl.zeros_like(peak) + 1
    mass = weight
    if sinks_at is not None:
        higher = tl.maximum(peak, sink)
        peak, weight = higher, tl.exp2(peak - higher)
        mass = weight + tl.exp2(sink - higher)
    softmax = (
        tl.where(last, peak, float("-inf")),
        tl.where(last, mass, 0.0),
        tl.where(last, weight, 0.0) * value.to(tl.float32),
    )
    if last & (part == 0):
        key_column = tl.arange(0, SIZES.padded_width)[None, :]
        key_at = keys_at + slot * SIZES.width + key_column
        store_rounded(key_at, key, key_column < SIZES.width, ARCHITECTURE)
        tl.store(values_at + slot * SIZES.value_width + column, value, inside)

    seen = token < end - begin
    softmax = _absorb_block(softmax, queries, cached, seen, scale, SIZES, ARCHITECTURE)
    for block in range(begin + TILING.block, end, TILING.block):
        cached, seen = cached_block(cache_at, block + token, block, end, SIZES), token < end - block
        softmax = _absorb_block(softmax, queries, cached, seen, scale, SIZES, ARCHITECTURE)

    peak, mass, total = softmax
    row = (sequence * (SIZES.kv_heads * SIZES.group) + query_head) * splits + split
    tl.store(partials_at + row * SIZES.value_width + column, total / mass, real & inside)
    tl.store(masses_at + row, peak + tl.log2(mass), real)


@triton.jit(do_not_specialize=["window", "splits"])
def _join_kernel(
    positions_at: tl.tensor,
    partials_at: tl.tensor,
    masses_at: tl.tensor,
    gates_at: tl.tensor,
    gate_strides: tl.tuple,
    out_at: tl.tensor,
    window: tl.int32,
    splits: tl.int32,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Some columns of one query head: its splits' mean, weighted by their shares of the softmax."""
    head, sequence = tl.program_id(0), tl.program_id(2)
    _, _, busy = _shares(tl.load(positions_at + sequence), window, splits, BLOCK)
    follow_previous_kernel(ARCHITECTURE)
    task, split = sequence * tl.num_programs(0) + head, tl.arange(0, SPLITS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row, inside = task * splits + split, column < WIDTH
    partials = tl.load(partials_at + row * WIDTH + column, (split < busy) & inside, 0.0)
    masses = tl.load(masses_at + row, split < busy, float("-inf"))
    gate = 1.0
    if gates_at is not None:
        gates_at += sequence * gate_strides[0] + head * gate_strides[1]
        gate = tl.sigmoid(tl.load(gates_at + column, inside, 0.0).to(tl.float32))
    weights = tl.exp2(masses - tl.max(masses, 0, keep_dims=True))
    mean = tl.sum(partials * weights, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
    store_rounded(out_at + task * WIDTH + column, mean * gate, inside, ARCHITECTURE)


def decode(layer: PagedLayer, new: Heads, batch: PagedBatch, out: Tensor) -> None:
    """Only `new` may come from the launch before, since this one starts while that runs."""
    sizes = Sizes.of(layer)
    if is_on_hopper(out):
        from moefuse.backends.gpu.hopper import attention

        if attention.takes(sizes, new):
            return attention.decode(layer, new, batch, out)
    tiling, heads, width = _tiling(sizes), layer.kind.heads, sizes.value_width
    tasks = sizes.kv_heads * tiling.parts
    splits = min(tiling.splits, max(1, _RESIDENT_PROGRAMS // (batch.singles * tasks)))
    partials = out.new_empty(batch.singles, heads, splits, width, dtype=torch.float32)
    masses, window = partials.new_empty(partials.shape[:3]), window_of(layer)
    launch(
        _split_kernel,
        (tasks, splits, batch.singles),
        *place_arguments(layer, batch),
        *head_arguments(layer, new),
        *(layer.sinks, partials, masses),
        *(window, float(layer.kind.scale), tiling, sizes),
        num_warps=4 if sizes.padded_value_width <= 256 else 8,
        num_stages=2,
    )
    columns = min(_JOINED_VALUES // tiling.splits, sizes.padded_value_width)
    launch(
        _join_kernel,
        (heads, triton.cdiv(width, columns), batch.singles),
        *(batch.positions, partials, masses, *gate_arguments(layer), out),
        *(window, splits, columns, tiling.splits, tiling.block, width),
    )
