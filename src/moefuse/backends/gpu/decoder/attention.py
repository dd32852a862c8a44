"""One launch for a new token's attention: head norms, rotation, the cache write and the sum.

Each key-value head's context is split among programs, so that a few heads fill the device. The
program that finishes last joins the partial results, always in the same order.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.gpu.triton.backend import launch
from moefuse.backends.gpu.triton.targets import follow_previous_kernel, operand, store_rounded
from moefuse.spec import Decoder

_SMALLEST_MMA = 16
_PROGRAMS = 128  # about one for each multiprocessor of a large GPU
_MOST_SPLITS = 16  # the last program reads every split's result
_JOINED_ROWS = 64  # with more, Triton moves the partial results between threads


@dataclass(frozen=True)
class _Sizes:
    keys: int
    group: int  # query heads for each key-value head
    width: int
    splits: int
    block: int  # cached tokens in one product
    padded_group: int
    padded_width: int
    rows: int  # of the queries' tile
    joined: int  # query heads whose splits are joined at once

    @staticmethod
    def of(spec: Decoder) -> "_Sizes":
        group = spec.query_heads // spec.key_heads
        padded_group = triton.next_power_of_2(group)
        padded_width = max(_SMALLEST_MMA, triton.next_power_of_2(spec.head_width))
        splits = min(_MOST_SPLITS, triton.next_power_of_2(triton.cdiv(_PROGRAMS, spec.key_heads)))
        return _Sizes(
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
def _with_partners(heads_at: tl.tensor, real: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """The heads that start at `heads_at` [heads, 1], and the same with their halves swapped."""
    column = tl.arange(0, SIZES.padded_width)[None, :]
    half: tl.constexpr = SIZES.width // 2
    partner = tl.where(column < half, column + half, column - half)
    return tl.load(heads_at + column, real, 0.0), tl.load(heads_at + partner, real, 0.0)


@triton.jit
def _factors(rotation_at: tl.tensor, gain_at: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """What a head and its swapped twin are multiplied by: the rotation, times the norm's gain."""
    column = tl.arange(0, SIZES.padded_width)[None, :]
    inside = column < SIZES.width
    cosine = tl.load(rotation_at + column, inside, 0.0)
    sine = tl.load(rotation_at + SIZES.width + column, inside, 0.0)
    if gain_at is not None:
        own, other = _with_partners(gain_at, inside, SIZES)
        cosine, sine = cosine * own.to(tl.float32), sine * other.to(tl.float32)
    return cosine, tl.where(2 * column < SIZES.width, -sine, sine)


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
def _cached_block(
    head_at: tl.tensor, begin: tl.tensor, end: tl.tensor, SIZES: tl.constexpr
) -> tl.tensor:
    token = begin + tl.arange(0, SIZES.block)[:, None]
    column = tl.arange(0, SIZES.padded_width)[None, :]
    filled = (token < end) & (column < SIZES.width)
    return tl.load(head_at + token * SIZES.width + column, filled, 0.0)


@triton.jit
def _absorb(
    scores: tl.tensor,
    values: tl.tensor,
    count: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    ARCHITECTURE: tl.constexpr,
) -> tl.tuple:
    """Add a block's first `count` tokens to a running softmax, which is kept relative to `peak`."""
    scores = tl.where(tl.arange(0, scores.shape[1])[None, :] < count, scores, float("-inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    fade, weights = tl.exp(peak - higher), tl.exp(scores - higher[:, None])
    total = tl.dot(
        operand(weights, values.dtype, ARCHITECTURE),
        operand(values, values.dtype, ARCHITECTURE),
        total * fade[:, None],
    )
    return higher, mass * fade + tl.sum(weights, 1), total


@triton.jit
def _join(
    partials_at: tl.tensor,
    masses_at: tl.tensor,
    busy: tl.tensor,
    out_at: tl.tensor,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """The mean of the `busy` splits' results, weighted by their shares of the softmax."""
    split = tl.arange(0, SIZES.splits)[None, :, None]
    column = tl.arange(0, SIZES.padded_width)[None, None, :]
    for first in range(0, SIZES.group, SIZES.joined):
        member = first + tl.arange(0, SIZES.joined)[:, None, None]
        row = split * SIZES.padded_group + member
        # Other multiprocessors wrote these, so they are read past this one's L1 cache.
        at = partials_at + row * SIZES.padded_width + column
        partials = tl.load(at, split < busy, 0.0, cache_modifier=".cg")
        masses = tl.load(masses_at + row, split < busy, float("-inf"), cache_modifier=".cg")
        shares = tl.exp(masses - tl.max(masses, 1, keep_dims=True))
        mean = tl.sum(partials * shares, 1, keep_dims=True) / tl.sum(shares, 1, keep_dims=True)
        real = (member < SIZES.group) & (column < SIZES.width)
        store_rounded(out_at + member * SIZES.width + column, mean, real, ARCHITECTURE)


@triton.jit(do_not_specialize=["capacity", "window"])
def _attention_kernel(
    projected_at: tl.tensor,
    position_at: tl.tensor,
    query_gain_at: tl.tensor,
    key_gain_at: tl.tensor,
    rotation_at: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    partials_at: tl.tensor,
    masses_at: tl.tensor,
    arrivals_at: tl.tensor,
    out_at: tl.tensor,
    capacity: tl.int32,
    window: tl.int32,
    scale: tl.float32,
    epsilon: tl.float32,
    SIZES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = projected_at.dtype.element_ty
    head, split = tl.program_id(0), tl.program_id(1)
    position = tl.load(position_at).to(tl.int32)
    oldest = tl.maximum(position + 1 - window, 0)
    share = tl.maximum(tl.cdiv(position - oldest, SIZES.splits * SIZES.block), 1) * SIZES.block
    busy = tl.maximum(tl.cdiv(position - oldest, share), 1)
    if split >= busy:
        return

    member = tl.arange(0, SIZES.rows)[:, None]
    column = tl.arange(0, SIZES.padded_width)[None, :]
    inside = column < SIZES.width
    rotation_at += position * (2 * SIZES.width)
    query_factors = _factors(rotation_at, query_gain_at, SIZES)
    key_factors = _factors(rotation_at, key_gain_at, SIZES)
    keys_at += head.to(tl.int64) * capacity * SIZES.width
    values_at += head.to(tl.int64) * capacity * SIZES.width
    begin = oldest + split * share
    end = tl.minimum(begin + share, position)
    keys = _cached_block(keys_at, begin, end, SIZES)
    values = _cached_block(values_at, begin, end, SIZES)
    # All of the above dates from earlier steps, so it may arrive while the projection still runs.
    follow_previous_kernel(ARCHITECTURE)

    queries_at = projected_at + (head * SIZES.group + member) * SIZES.width
    key_at = projected_at + (SIZES.keys * SIZES.group + head) * SIZES.width
    # The loads come before the sums, whose barriers would keep them from overlapping.
    plain_key = _with_partners(key_at, inside, SIZES)
    value = tl.load(key_at + SIZES.keys * SIZES.width + column, inside, 0.0)
    plain_queries = _with_partners(queries_at, (member < SIZES.group) & inside, SIZES)
    queries = _rotated(plain_queries, query_factors, epsilon, query_gain_at is not None, SIZES)
    key = _rotated(plain_key, key_factors, epsilon, key_gain_at is not None, SIZES)

    # The first split starts from the new token, so no program reads what another one writes.
    first = split == 0
    peak = tl.where(first, tl.sum(queries * key, 1) * scale, float("-inf"))
    mass = tl.zeros_like(peak) + first.to(tl.float32)
    total = mass[:, None] * value.to(tl.float32)

    queries = operand(queries, TYPE, ARCHITECTURE)
    scores = tl.dot(queries, operand(tl.trans(keys), TYPE, ARCHITECTURE)) * scale
    peak, mass, total = _absorb(scores, values, end - begin, peak, mass, total, ARCHITECTURE)
    for block in range(begin + SIZES.block, end, SIZES.block):
        keys = _cached_block(keys_at, block, end, SIZES)
        values = _cached_block(values_at, block, end, SIZES)
        scores = tl.dot(queries, operand(tl.trans(keys), TYPE, ARCHITECTURE)) * scale
        peak, mass, total = _absorb(scores, values, end - block, peak, mass, total, ARCHITECTURE)
    if first:
        store_rounded(keys_at + position * SIZES.width + column, key, inside, ARCHITECTURE)
        tl.store(values_at + position * SIZES.width + column, value, inside)

    partials_at += head * (SIZES.splits * SIZES.padded_group * SIZES.padded_width)
    masses_at += head * (SIZES.splits * SIZES.padded_group)
    row, kept = split * SIZES.padded_group + member, member < SIZES.padded_group
    tl.store(partials_at + row * SIZES.padded_width + column, total / mass[:, None], kept)
    tl.store(masses_at + row, (peak + tl.log(mass))[:, None], kept)
    tl.debug_barrier()  # one thread counts the program in, and must follow every thread's stores
    if tl.atomic_add(arrivals_at + head, 1, sem="acq_rel") == busy - 1:
        tl.store(arrivals_at + head, 0)
        out_at += head * (SIZES.group * SIZES.width)
        _join(partials_at, masses_at, busy, out_at, SIZES, ARCHITECTURE)


class Attention:
    """Serves every layer of one sequence, one call at a time: the calls share their scratch.

    `rotation` is float32 [positions, 2, width]: the cosines, then the sines.
    """

    def __init__(self, spec: Decoder, rotation: Tensor) -> None:
        self._spec, self._rotation = spec, rotation
        sizes = self._sizes = _Sizes.of(spec)
        rows = spec.key_heads * sizes.splits * sizes.padded_group
        self._scratch = (
            rotation.new_empty(rows, sizes.padded_width),
            rotation.new_empty(rows),
            rotation.new_zeros(spec.key_heads, dtype=torch.int32),
        )

    def __call__(
        self,
        projected: Tensor,
        position: Tensor,
        cache: tuple[Tensor, Tensor],
        *,
        gains: tuple[Tensor, Tensor] | None = None,
        window: int | None = None,
    ) -> Tensor:
        """Store the token's key and value at `position` [1], and give its heads' outputs.

        `projected` [1, (queries + 2 * keys) * width] holds its queries, keys and values. `cache`
        is keys and values, each [1, keys, positions, width]. `gains` are the weights of the query
        and key norms. A token sees the last `window` tokens, itself among them.

        Only `projected` may come from a kernel that lets its successor start early.
        """
        spec, capacity = self._spec, cache[0].shape[2]
        out = projected.new_empty(1, spec.query_heads * spec.head_width)
        launch(
            _attention_kernel,
            (spec.key_heads, self._sizes.splits),
            *(projected, position, *(gains or (None, None)), self._rotation, *cache),
            *(*self._scratch, out, capacity, min(window or capacity, capacity)),
            *(float(spec.attention_scale), float(spec.norm_epsilon), self._sizes),
            num_warps=4,
            num_stages=2,
        )
        return out
