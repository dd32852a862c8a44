"""What the attention kernels share: their sizes, the rotation, and a running softmax."""

from dataclasses import dataclass

import triton
import triton.language as tl

from moefuse.backends.gpu.triton.targets import operand
from moefuse.spec import Decoder

_SMALLEST_MMA = 16
_PROGRAMS = 128  # about one for each multiprocessor of a large GPU
_MOST_SPLITS = 16  # the last program reads every split's result
_JOINED_ROWS = 64  # with more, Triton moves the partial results between threads


@dataclass(frozen=True)
class Sizes:
    keys: int
    group: int  # query heads for each key-value head
    width: int
    splits: int
    block: int  # cached tokens in one product
    padded_group: int
    padded_width: int
    rows: int  # of the queries' tile
    joined: int  # query heads whose splits are joined at once
    page: int = 0  # tokens, if the cache is paged

    @staticmethod
    def of(spec: Decoder) -> "Sizes":
        group = spec.query_heads // spec.key_heads
        padded_group = triton.next_power_of_2(group)
        padded_width = max(_SMALLEST_MMA, triton.next_power_of_2(spec.head_width))
        splits = min(_MOST_SPLITS, triton.next_power_of_2(triton.cdiv(_PROGRAMS, spec.key_heads)))
        return Sizes(
            keys=spec.key_heads,
            group=group,
            width=spec.head_width,
            splits=splits,
            block=64 if spec.head_width <= 128 else 32,  # two stages fit any GPU's shared memory
            padded_group=padded_group,
            padded_width=padded_width,
            rows=max(_SMALLEST_MMA, padded_group),
            joined=min(padded_group, _JOINED_ROWS // splits),
        )


@triton.jit
def with_partners(heads_at: tl.tensor, real: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """The heads that start at `heads_at` [heads, 1], and the same with their halves swapped."""
    column = tl.arange(0, SIZES.padded_width)[None, :]
    half: tl.constexpr = SIZES.width // 2
    partner = tl.where(column < half, column + half, column - half)
    return tl.load(heads_at + column, real, 0.0), tl.load(heads_at + partner, real, 0.0)


@triton.jit
def factors_at(rotation_at: tl.tensor, gain_at: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """What a head and its swapped twin are multiplied by: the rotation, times the norm's gain."""
    column = tl.arange(0, SIZES.padded_width)[None, :]
    inside = column < SIZES.width
    cosine = tl.load(rotation_at + column, inside, 0.0)
    sine = tl.load(rotation_at + SIZES.width + column, inside, 0.0)
    if gain_at is not None:
        own, other = with_partners(gain_at, inside, SIZES)
        cosine, sine = cosine * own.to(tl.float32), sine * other.to(tl.float32)
    return cosine, tl.where(2 * column < SIZES.width, -sine, sine)


@triton.jit
def rotated(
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
def new_heads(
    projected_at: tl.tensor,
    head: tl.tensor,
    member: tl.tensor,
    factors: tl.tuple,
    epsilon: tl.float32,
    NORMED: tl.constexpr,
    SIZES: tl.constexpr,
) -> tl.tuple:
    """A token's rotated queries of one key-value `head`, its rotated key, and its value."""
    column = tl.arange(0, SIZES.padded_width)[None, :]
    inside = column < SIZES.width
    queries_at = projected_at + (head * SIZES.group + member) * SIZES.width
    key_at = projected_at + (SIZES.keys * SIZES.group + head) * SIZES.width
    # The loads come before the sums, whose barriers would keep them from overlapping.
    plain_key = with_partners(key_at, inside, SIZES)
    value = tl.load(key_at + SIZES.keys * SIZES.width + column, inside, 0.0)
    plain_queries = with_partners(queries_at, (member < SIZES.group) & inside, SIZES)
    queries = rotated(plain_queries, factors[0], epsilon, NORMED, SIZES)
    return queries, rotated(plain_key, factors[1], epsilon, NORMED, SIZES), value


@triton.jit
def slots_of(
    pages_at: tl.tensor, token: tl.tensor, real: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    """Where the cache holds tokens of the sequence whose pages are listed, or of its only one."""
    if pages_at is not None:
        page = tl.load(pages_at + token // SIZES.page, real, 0).to(tl.int64)
        token = page * SIZES.page + token % SIZES.page
    return token


@triton.jit
def cached_block(
    keys_at: tl.tensor,
    values_at: tl.tensor,
    pages_at: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    SIZES: tl.constexpr,
) -> tl.tuple:
    token = begin + tl.arange(0, SIZES.block)
    column = tl.arange(0, SIZES.padded_width)[None, :]
    offsets = slots_of(pages_at, token, token < end, SIZES)[:, None] * SIZES.width + column
    filled = (token < end)[:, None] & (column < SIZES.width)
    return tl.load(keys_at + offsets, filled, 0.0), tl.load(values_at + offsets, filled, 0.0)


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
    """Add a block's `seen` tokens to a running softmax, which is kept relative to `peak`."""
    scores = tl.where(seen, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    fade, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
    total = tl.dot(
        operand(weights, values.dtype, ARCHITECTURE),
        operand(values, values.dtype, ARCHITECTURE),
        total * fade[:, None],
    )
    return higher, mass * fade + tl.sum(weights, 1), total
