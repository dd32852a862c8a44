"""The routing kernel: one warp chooses one token's experts."""

from dataclasses import dataclass

import triton
import triton.language as tl

from moefuse.backends.gpu.triton.targets import follow_previous_kernel
from moefuse.spec import Routing, drops_groups

_UNAVAILABLE = tl.constexpr(-(2**31))  # below the key of every float


@dataclass(frozen=True)
class Rule:
    """A `Routing` as the kernel sees it: experts as a grid of groups, padded to powers of two."""

    top_k: int
    softmax: bool
    renormalize: bool
    epsilon: float
    sums_two: bool
    groups: int
    top_groups: int
    group_size: int
    padded_groups: int
    padded_size: int
    shared: int  # experts, which follow a token's choices; see `Backend.moe`
    pitch: int  # of the logits

    @staticmethod
    def of(routing: Routing, experts: int, shared: int, pitch: int) -> "Rule":
        grouped = drops_groups(routing)
        groups = routing.groups if grouped else 1
        return Rule(
            top_k=routing.top_k,
            softmax=routing.scoring == "softmax",
            renormalize=routing.renormalize,
            epsilon=float(routing.epsilon),
            sums_two=routing.group_score == "top2_sum",
            groups=groups,
            top_groups=(routing.top_groups or 1) if grouped else 1,
            group_size=experts // groups,
            padded_groups=triton.next_power_of_2(groups),
            padded_size=triton.next_power_of_2(experts // groups),
            shared=shared,
            pitch=pitch,
        )


@triton.jit
def _without_nan(values: tl.tensor) -> tl.tensor:
    return tl.where(values == values, values, float("-inf"))


@triton.jit
def _places(
    values: tl.tensor, available: tl.tensor, index: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """0 for the best value, 1 for the next, and so on; -1 beyond `COUNT`. Lower indices win."""
    # Integers that order as the floats do: their maximum takes one instruction for a warp.
    bits = tl.where(values == 0, 0.0, values).to(tl.int32, bitcast=True)
    keys = tl.where(available, bits ^ (bits >> 31 & 0x7FFFFFFF), _UNAVAILABLE)
    places = tl.full(keys.shape, -1, tl.int32)
    for place in range(COUNT):
        best = index == tl.min(tl.where(keys == tl.max(keys), index, 2**31 - 1))
        places = tl.where(best, place, places)
        keys = tl.where(best, _UNAVAILABLE, keys)
    return places


@triton.jit
def _in_kept_group(ranking: tl.tensor, RULE: tl.constexpr) -> tl.tensor:
    grid = ranking.reshape(RULE.padded_groups, RULE.padded_size)
    strength = tl.max(grid, 1)
    if RULE.sums_two:
        member = tl.arange(0, RULE.padded_size)[None, :]
        first = tl.min(tl.where(grid == strength[:, None], member, RULE.padded_size), 1)
        strength += tl.max(tl.where(member == first[:, None], float("-inf"), grid), 1)
    group = tl.arange(0, RULE.padded_groups)
    kept = _places(_without_nan(strength), group < RULE.groups, group, RULE.top_groups) >= 0
    return tl.broadcast_to(kept[:, None], grid.shape).reshape(ranking.shape)


@triton.jit
def route_kernel(
    logits_at: tl.tensor,
    bias_at: tl.tensor,
    weights_at: tl.tensor,
    ids_at: tl.tensor,
    routed_scale: tl.float32,
    RULE: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    follow_previous_kernel(ARCHITECTURE)
    token = tl.program_id(0).to(tl.int64)
    cell = tl.arange(0, RULE.padded_groups * RULE.padded_size)
    group, member = cell // RULE.padded_size, cell % RULE.padded_size
    expert = group * RULE.group_size + member
    real = (group < RULE.groups) & (member < RULE.group_size)

    logits_at += token * RULE.pitch
    logits = tl.load(logits_at + expert, real, float("-inf")).to(tl.float32)
    if RULE.softmax:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(logits)
    if bias_at is not None:
        ranking = scores + tl.load(bias_at + expert, real, 0.0)
    elif RULE.groups > 1:
        ranking = scores
    else:
        ranking = logits
    ranking = tl.where(real, _without_nan(ranking), float("-inf"))
    if RULE.groups > 1:
        real &= _in_kept_group(ranking, RULE)

    places = _places(ranking, real, cell, RULE.top_k)
    chosen = places >= 0
    if RULE.renormalize:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + RULE.epsilon
    first = token * (RULE.top_k + RULE.shared)
    tl.store(weights_at + first + places, scores * routed_scale, chosen)
    tl.store(ids_at + first + places, expert, chosen)
    EXPERTS: tl.constexpr = RULE.groups * RULE.group_size
    gate = 1.0
    if RULE.pitch > EXPERTS:
        gate = tl.sigmoid(tl.load(logits_at + EXPERTS).to(tl.float32))
    for each in range(RULE.shared):
        tl.store(weights_at + first + RULE.top_k + each, gate)
        tl.store(ids_at + first + RULE.top_k + each, EXPERTS + each)
