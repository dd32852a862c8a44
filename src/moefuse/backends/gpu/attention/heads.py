"""What the attention kernels share: their sizes, the rotation, and an online softmax."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from moefuse.backends.attention import PAGE, Heads, PagedBatch, PagedLayer
from moefuse.backends.gpu.triton.targets import operand, wait_for_product
from moefuse.spec import GQA, MLA

SMALLEST_MMA = 16
LOG2_E = tl.constexpr(math.log2(math.e))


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
    # Those of the `Rotary`.
    pairs: int
    is_interleaved: bool
    gain_offset: float
    normalizes_values: bool
    page: int = PAGE

    @staticmethod
    def of(layer: PagedLayer) -> "Sizes":
        if (rotary := layer.rotary) is None:
            return _sizes(layer.kind, 0, False, 0.0, False)
        rule = rotary.is_interleaved, float(rotary.gain_offset), rotary.normalizes_values
        return _sizes(layer.kind, rotary.angles.shape[1], *rule)


@functools.cache
def _sizes(kind: GQA | MLA, *rotary: Any) -> Sizes:
    kv_heads, width, value_width = kind.cache
    padded = [max(SMALLEST_MMA, triton.next_power_of_2(each)) for each in (width, value_width)]
    heads = kv_heads, kind.heads // kv_heads, width, value_width, padded[0], padded[1]
    return Sizes(*heads, isinstance(kind, MLA), float(kind.softcap or 0), *rotary)


def gate_arguments(layer: PagedLayer) -> tuple[Any, ...]:
    return layer.gates, None if layer.gates is None else layer.gates.stride()[:2]


def place_arguments(layer: PagedLayer, batch: PagedBatch) -> tuple[Any, ...]:
    """Every kernel's first: where the tokens stand in the cache."""
    places = batch.positions, batch.firsts[layer.kind.window], batch.pages
    return *places, layer.keys, layer.values, layer.keys.shape[1]


def window_of(layer: PagedLayer) -> int:
    return layer.kind.window or 1 << 30


def rotary_arguments(layer: PagedLayer) -> tuple[Any, ...]:
    angles, _, gains, epsilon, *_ = layer.rotary or (None, False, (None,) * 3, 0)
    return angles, *gains, float(epsilon)


def head_arguments(layer: PagedLayer, new: Heads) -> tuple[Any, ...]:
    """Those that follow `place_arguments`, for a kernel that takes new tokens."""
    strides = tuple(stride for each in new for stride in each.stride()[:2])
    return tuple(new), strides, *rotary_arguments(layer)


@triton.jit
def _with_partners(heads_at: tl.tensor, real: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """The heads that start at `heads_at` [heads, 1], and the same with each pair swapped."""
    column = tl.arange(0, SIZES.padded_width)[None, :]
    if SIZES.is_interleaved:
        partner = tl.where(column < 2 * SIZES.pairs, column ^ 1, column)
    else:
        partner = tl.where(column < SIZES.pairs, column + SIZES.pairs, column - SIZES.pairs)
    return tl.load(heads_at + column, real, 0.0), tl.load(heads_at + partner, real, 0.0)


@triton.jit
def _factors(rotation_at: tl.tensor, gain_at: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    column = tl.arange(0, SIZES.padded_width)[None, :]
    if SIZES.is_interleaved:
        pair, leads = column // 2, column % 2 == 0
    else:
        pair, leads = column % SIZES.pairs, column < SIZES.pairs
    turns, rotation_at = column < 2 * SIZES.pairs, rotation_at + 2 * pair
    cosine, sine = tl.load(rotation_at, turns, 1.0), tl.load(rotation_at + 1, turns, 0.0)
    if gain_at is not None:
        own, other = _with_partners(gain_at, column < SIZES.width, SIZES)
        cosine *= own.to(tl.float32) + SIZES.gain_offset
        sine *= other.to(tl.float32) + SIZES.gain_offset
    return cosine, tl.where(leads, -sine, sine)


@triton.jit
def rotary_factors(
    rotation_at: tl.tensor,
    query_gain_at: tl.tensor,
    key_gain_at: tl.tensor,
    value_gain_at: tl.tensor,
    row: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """What a head and its swapped twin are multiplied by: the rotation, times the norm's gain.

    Those of queries, those of keys, and then the values' gain.
    """
    gain = 1.0
    if value_gain_at is not None:
        column = tl.arange(0, SIZES.padded_value_width)[None, :]
        gain = tl.load(value_gain_at + column, column < SIZES.value_width, 0.0).to(tl.float32)
        gain += SIZES.gain_offset
    if rotation_at is None:
        factors = row, row, gain  # never read
    else:
        row_at = rotation_at + row * (2 * SIZES.pairs)
        factors = _factors(row_at, query_gain_at, SIZES), _factors(row_at, key_gain_at, SIZES), gain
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
        wide *= tl.rsqrt(tl.sum(wide * wide) / SIZES.value_width + epsilon) * factors[2]
        value = wide.to(value.dtype)
    return queries, key, value


@triton.jit
def slots_of(
    pages_at: tl.tensor, token: tl.tensor, real: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    page = tl.load(pages_at + token // SIZES.page, real, 0).to(tl.int64)
    return page * SIZES.page + token % SIZES.page


@triton.jit
def cached_block(
    cache_at: tl.tuple, token: tl.tensor, begin: tl.tensor, end: tl.tensor, SIZES: tl.constexpr
) -> tl.tuple:
    """The keys and values of these tokens. Those outside begin..end are zeros."""
    keys_at, values_at, pages_at = cache_at
    filled = (token >= begin) & (token < end)
    slot, filled = slots_of(pages_at, token, filled, SIZES)[:, None], filled[:, None]
    column = tl.arange(0, SIZES.padded_width)[None, :]
    keys = tl.load(keys_at + slot * SIZES.width + column, filled & (column < SIZES.width), 0.0)
    value_column = tl.arange(0, SIZES.padded_value_width)[None, :]
    inside = filled & (value_column < SIZES.value_width)
    return keys, tl.load(values_at + slot * SIZES.value_width + value_column, inside, 0.0)


@triton.jit
def scaled(scores: tl.tensor, scale: tl.float32, SIZES: tl.constexpr) -> tl.tensor:
    """As exponents of 2, which is the hardware's base."""
    if SIZES.softcap > 0:
        tanh = 2 * tl.sigmoid(scores * (scale * (2 / SIZES.softcap))) - 1
        scores = tanh * (SIZES.softcap * LOG2_E)
    else:
        scores *= scale * LOG2_E
    return scores


@triton.jit
def absorb(
    softmax: tl.tuple, scores: tl.tensor, values: tl.tensor, ARCHITECTURE: tl.constexpr
) -> tl.tuple:
    """Adds a block of tokens to an online softmax: its peak, and its mass and sums below that."""
    peak = tl.maximum(softmax[0], tl.max(scores, 1, keep_dims=True))
    fade, weights = tl.exp2(softmax[0] - peak), tl.exp2(scores - peak)
    total = tl.dot(
        operand(weights, values.dtype, ARCHITECTURE),
        operand(values, values.dtype, ARCHITECTURE),
        softmax[2] * fade,
    )
    mass = softmax[1] * fade + tl.sum(weights, 1, keep_dims=True)
    wait_for_product(ARCHITECTURE)
    return peak, mass, total
