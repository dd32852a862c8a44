"""One launch for a residual sum, its RMS norm and, before an MoE layer, the router's logits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.decoder import Norm
from moefuse.backends.gpu.triton.backend import launch
from moefuse.backends.gpu.triton.targets import follow_previous_kernel, store_rounded


@triton.jit
def _norm_kernel(
    residual_at: tl.tensor,
    update_at: tl.tensor,
    gain_at: tl.tensor,
    router_at: tl.tensor,
    bias_at: tl.tensor,
    scale_at: tl.tensor,
    sum_at: tl.tensor,
    normal_at: tl.tensor,
    logits_at: tl.tensor,
    multiplier: tl.float32,
    epsilon: tl.float32,
    GAIN_OFFSET: tl.constexpr,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """A program for each token and expert. Repeating the norm costs less than waiting for one."""
    expert, token = tl.program_id(0) % EXPERTS, (tl.program_id(0) // EXPERTS).to(tl.int64)
    column = tl.arange(0, PADDED)
    real = column < HIDDEN
    # No kernel writes the weights, so they may arrive while the previous one still runs.
    gain = 1.0
    if gain_at is not None:
        gain = tl.load(gain_at + token % GROUPS * HIDDEN + column, real, 0.0).to(tl.float32)
        if GAIN_OFFSET != 0:
            gain += GAIN_OFFSET
    if router_at is not None:
        router = tl.load(router_at + expert * HIDDEN + column, real, 0.0).to(tl.float32)
        bias = 0.0 if bias_at is None else tl.load(bias_at + expert).to(tl.float32)
    scale = 1.0 if scale_at is None else tl.load(scale_at).to(tl.float32)
    follow_previous_kernel(ARCHITECTURE)

    column = token * HIDDEN + column
    total = tl.load(update_at + column, real, 0.0).to(tl.float32) * multiplier
    if residual_at is not None:
        total += tl.load(residual_at + column, real, 0.0).to(tl.float32)
    total *= scale
    normal = total * tl.rsqrt(tl.sum(total * total) / HIDDEN + epsilon) * gain
    if expert == 0:
        if sum_at is not None:
            store_rounded(sum_at + column, total, real, ARCHITECTURE)
        store_rounded(normal_at + column, normal, real, ARCHITECTURE)
    if router_at is not None:
        tl.store(logits_at + token * EXPERTS + expert, tl.sum(normal * router) + bias)


def add_and_normalize(
    residual: Tensor | None,
    update: Tensor,
    norm: Norm,
    *,
    multiplier: float,
    scale: Tensor | None = None,
    router: tuple[Tensor, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`(residual + multiplier * update) * scale` [T, H], its norm, and the float32 logits of a
    `router`, which is a weight [E, H] and a bias."""
    total, normal = torch.empty_like(update), torch.empty_like(update)
    logits = None
    if router is not None:
        logits = update.new_empty((len(update), len(router[0])), dtype=torch.float32)
    inputs = residual, update, norm.gain, *(router or (None, None)), scale
    _launch(inputs, (total, normal, logits), multiplier, norm)
    return total, normal, logits


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    """Along the last axis or, for a gain [groups, width], within each group of that axis."""
    if norm is None:
        return x
    rows = x.contiguous() if norm.gain is None else x.contiguous().view(-1, norm.gain.shape[-1])
    normal = torch.empty_like(rows)
    _launch((None, rows, norm.gain, None, None, None), (None, normal, None), 1, norm)
    return normal.view(x.shape)


def warps_for(padded: int) -> int:
    """Of a row, so that each thread makes one 16-byte load."""
    return min(16, max(1, padded // 256))


def _launch(
    inputs: tuple[Any, ...], outputs: tuple[Any, ...], multiplier: float, norm: Norm
) -> None:
    _, update, gain, router, *_ = inputs
    hidden, experts = update.shape[-1], 1 if router is None else len(router)
    groups = 1 if gain is None else gain.numel() // hidden
    padded = triton.next_power_of_2(hidden)
    launch(
        _norm_kernel,
        (experts * update.numel() // hidden,),
        *(*inputs, *outputs, float(multiplier), float(norm.epsilon)),
        *(float(norm.offset), experts, groups, hidden, padded),
        num_warps=warps_for(padded),
    )
