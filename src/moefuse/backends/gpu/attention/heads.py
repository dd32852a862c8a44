"""What the attention kernels share: their sizes, the rotation, and an online softmax."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import triton
import triton.language as tl

from moefuse.backends.attention import PAGE, Heads, PagedBatch, PagedLayer, Rotary
from moefuse.backends.gpu.triton.targets import operand
from moefuse.spec import GQA, MLA

_SMALLEST_MMA = 16
_PROGRAMS = 128  # about one for each SM of a large GPU
_MOST_SPLITS = 64
_ACCUMULATORS = 8192  # float32 values that four warps hold without spilling


@dataclass(frozen=True)
class Sizes:
    kv_heads: int
    group: int  # query heads for each key-value head
    width: int
    value_width: int
    padded_width: int
    padded_value_width: int
    is_latent: bool  # a value is then the rest of its key too
    softcap: float
    block: int  # cached tokens in one product
    parts: int  # programs among which a group's heads are divided when decoding
    members: int  # heads in such a part, with padding
    rows: int  # of its queries' tile
    splits: int  # programs among which a context is divided
    page: int = PAGE
    # The rest is of the `Rotary`.
    pairs: int = 0
    gain_offset: float = 0.0
    normalizes_values: bool = False

    def turned_by(self, rotary: Rotary | None) -> "Sizes":
        return self if rotary is None else self._turned(rotary.angles.shape[1], *rotary[3:])

    @functools.cache  # noqa: B019 (`of` keeps every instance anyway)
    def _turned(self, pairs: int, offset: float, values: bool) -> "Sizes":
        return replace(self, pairs=pairs, gain_offset=float(offset), normalizes_values=values)

    @staticmethod
    @functools.cache
    def of(kind: GQA | MLA) -> "Sizes":
        kv_heads, width, value_width = kind.cache
        padded, padded_value = (
            max(_SMALLEST_MMA, triton.next_power_of_2(each)) for each in (width, value_width)
        )
        group = kind.heads // kv_heads
        most_members = max(_SMALLEST_MMA, _ACCUMULATORS // 2 // padded_value)
        members = min(triton.next_power_of_2(group), most_members)
        parts = triton.cdiv(group, members)
        splits = triton.next_power_of_2(triton.cdiv(_PROGRAMS, kv_heads * parts))
        splits = min(_MOST_SPLITS, splits)
        token = padded + padded_value
        return Sizes(
            *(kv_heads, group, width, value_width, padded, padded_value),
            is_latent=isinstance(kind, MLA),
            softcap=float(kind.softcap or 0),
            # Two stages must fit any GPU's shared memory.
            block=64 if token <= 256 else 32 if token <= 576 else 16,
            parts=parts,
            members=members,
            rows=max(_SMALLEST_MMA, members),
            splits=splits,
        )


def place_arguments(layer: PagedLayer, batch: PagedBatch) -> tuple[Any, ...]:
    """Every kernel's first: where the tokens stand in the cache."""
    places = batch.positions, batch.firsts[layer.kind.window], batch.pages
    return *places, layer.keys, layer.values, layer.keys.shape[1]


def head_arguments(layer: PagedLayer, new: Heads) -> tuple[Any, ...]:
    """The next, for a kernel that takes new tokens."""
    strides = tuple(stride for each in new for stride in each.stride()[:2])
    angles, gains, epsilon, *_ = layer.rotary or (None, None, 0)
    return tuple(new), strides, angles, *(gains or (None, None)), float(epsilon)


@triton.jit
def _with_partners(heads_at: tl.tensor, real: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """The heads that start at `heads_at` [heads, 1], and the same with each pair swapped."""
    column = tl.arange(0, SIZES.padded_width)[None, :]
    partner = tl.where(column < SIZES.pairs, column + SIZES.pairs, column - SIZES.pairs)
    return tl.load(heads_at + column, real, 0.0), tl.load(heads_at + partner, real, 0.0)


@triton.jit
def _factors(rotation_at: tl.tensor, gain_at: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    column = tl.arange(0, SIZES.padded_width)[None, :]
    turns, rotation_at = column < 2 * SIZES.pairs, rotation_at + column % SIZES.pairs * 2
    cosine, sine = tl.load(rotation_at, turns, 1.0), tl.load(rotation_at + 1, turns, 0.0)
    if gain_at is not None:
        own, other = _with_partners(gain_at, column < SIZES.width, SIZES)
        cosine *= own.to(tl.float32) + SIZES.gain_offset
        sine *= other.to(tl.float32) + SIZES.gain_offset
    return cosine, tl.where(column < SIZES.pairs, -sine, sine)


@triton.jit
def rotary_factors(
    rotation_at: tl.tensor,
    query_gain_at: tl.tensor,
    key_gain_at: tl.tensor,
    row: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """What a head and its swapped twin are multiplied by: the rotation, times the norm's gain."""
    if rotation_at is None:
        factors = row, row  # never read
    else:
        row_at = rotation_at + row * (2 * SIZES.pairs)
        factors = _factors(row_at, query_gain_at, SIZES), _factors(row_at, key_gain_at, SIZES)
    return factors


@triton.jit
def _rotated(
    heads: tl.tuple,
    factors: tl.tuple,
    epsilon: tl.float32,
    NORMED: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tensor:
    own, other = heads[0].to(tl.float32), heads[1].to(tl.float32)
    turned = own * factors[0] + other * factors[1]
    if NORMED:
        turned *= tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZES.width + epsilon)
    return turned


@triton.jit
def heads_of(
    new_at: tl.tuple,
    strides: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    member: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """Where a token has these queries [members, 1] of a key-value `head`, its key and its value."""
    row, head = row.to(tl.int64), head.to(tl.int64)
    return (
        new_at[0] + row * strides[0] + (head * SIZES.group + member) * strides[1],
        new_at[1] + row * strides[2] + head * strides[3],
        new_at[2] + row * strides[4] + head * strides[5],
    )


@triton.jit
def load_heads(
    heads_at: tl.tuple,
    real: tl.tensor,
    factors: tl.tuple,
    epsilon: tl.float32,
    ROTATES: tl.constexpr,
    NORMED: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """The `real` queries and the key, rotated and in float32, and the value."""
    column = tl.arange(0, SIZES.padded_width)[None, :]
    inside = column < SIZES.width
    value_column = tl.arange(0, SIZES.padded_value_width)[None, :]
    # The loads come before the sums, whose barriers would keep them from overlapping.
    value = tl.load(heads_at[2] + value_column, value_column < SIZES.value_width, 0.0)
    if ROTATES:
        plain_key = _with_partners(heads_at[1], inside, SIZES)
        plain_queries = _with_partners(heads_at[0], real & inside, SIZES)
        queries = _rotated(plain_queries, factors[0], epsilon, NORMED, SIZES)
        key = _rotated(plain_key, factors[1], epsilon, NORMED, SIZES)
    else:
        key = tl.load(heads_at[1] + column, inside, 0.0).to(tl.float32)
        queries = tl.load(heads_at[0] + column, real & inside, 0.0).to(tl.float32)
    if SIZES.normalizes_values:
        wide = value.to(tl.float32)
        value = (wide * tl.rsqrt(tl.sum(wide * wide) / SIZES.value_width + epsilon)).to(value.dtype)
    return queries, key, value


@triton.jit
def slots_of(
    pages_at: tl.tensor, token: tl.tensor, real: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    page = tl.load(pages_at + token // SIZES.page, real, 0).to(tl.int64)
    return page * SIZES.page + token % SIZES.page


@triton.jit
def cached_block(
    cache_at: tl.tuple, block: tl.tensor, begin: tl.tensor, end: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """The keys and values of the tokens from `block` on. Those outside begin..end are zeros."""
    keys_at, values_at, pages_at = cache_at
    token = block + tl.arange(0, SIZES.block)
    filled = (token >= begin) & (token < end)
    slot, filled = slots_of(pages_at, token, filled, SIZES)[:, None], filled[:, None]
    column = tl.arange(0, SIZES.padded_width)[None, :]
    keys = tl.load(keys_at + slot * SIZES.width + column, filled & (column < SIZES.width), 0.0)
    value_column = tl.arange(0, SIZES.padded_value_width)[None, :]
    inside = filled & (value_column < SIZES.value_width)
    return keys, tl.load(values_at + slot * SIZES.value_width + value_column, inside, 0.0)


@triton.jit
def scaled(scores: tl.tensor, scale: tl.float32, SIZES: tl.constexpr) -> tl.tensor:
    scores *= scale
    if SIZES.softcap > 0:
        scores = SIZES.softcap * (2 * tl.sigmoid(scores * (2 / SIZES.softcap)) - 1)  # tanh
    return scores


@triton.jit
def absorb(
    scores: tl.tensor,
    values: tl.tensor,
    seen: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    ARCHITECTURE: tl.constexpr,
) -> tl.tuple:
    """Add a block's `seen` tokens to an online softmax, which is kept relative to `peak`."""
    scores = tl.where(seen, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    fade, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
    total = tl.dot(
        operand(weights, values.dtype, ARCHITECTURE),
        operand(values, values.dtype, ARCHITECTURE),
        total * fade[:, None],
    )
    return higher, mass * fade + tl.sum(weights, 1), total
