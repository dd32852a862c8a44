"""One launch for all that lies between two parts of a layer: the sum into the residual stream,
the RMS norms on either side of it and, before experts, the router's logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.decoder import Norm
from moefuse.backends.gpu.triton.backend import launch
from moefuse.backends.gpu.triton.targets import follow_and_overlap, store_rounded


class Term(NamedTuple):
    values: Tensor  # [T, H]
    norm: Norm | None = None
    gate: tuple[Tensor, Tensor] | None = None  # x and w, for a factor of sigmoid(x @ w.T)


class Update(NamedTuple):
    """Takes the residual stream to `(stream + multiplier * norm(first + second)) * scale`."""

    first: Term
    second: Term | None = None
    norm: Norm | None = None
    multiplier: float = 1.0
    scale: Tensor | None = None


class Router(NamedTuple):
    weight: Tensor  # [E, H]
    bias: Tensor | None = None
    scale: float = 1.0


# The kernel takes these records as the tuples of `_fields`.


@triton.jit
def _row(given: tl.tuple, INDEX: tl.constexpr, column: tl.tensor, real: tl.tensor) -> tl.tensor:
    row = 0.0
    if len(given) > INDEX:
        row = tl.load(given[INDEX] + column, real, 0.0).to(tl.float32)
    return row


@triton.jit
def _gain(norm: tl.tuple, column: tl.tensor, real: tl.tensor) -> tl.tensor:
    gain = 1.0
    if len(norm) > 1:
        gain = _row(norm, 1, column, real) + norm[2]
    return gain


@triton.jit
def _normalized(x: tl.tensor, norm: tl.tuple, gain: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    if len(norm) > 0:
        x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + norm[0]) * gain
    return x


@triton.jit
def _norm_kernel(
    like_at: tl.tensor,
    stream_at: tl.tensor,
    terms: tl.tuple,
    update_norm: tl.tuple,
    multiplier: tl.float32,
    scale_at: tl.tensor,
    norms: tl.tuple,
    router: tl.tuple,
    sum_at: tl.tensor,
    normals_at: tl.tuple,
    logits_at: tl.tensor,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """A program for each token and expert. Repeating the norm costs less than waiting for one."""
    expert, token = tl.program_id(0) % EXPERTS, (tl.program_id(0) // EXPERTS).to(tl.int64)
    column = tl.arange(0, PADDED)
    real, cell = column < HIDDEN, token * HIDDEN + column
    # No kernel writes the weights, so they may arrive while earlier ones still run.
    weights: tl.tuple = ()
    gains: tl.tuple = ()
    for index in tl.static_range(len(terms)):
        weights += ((_gain(terms[index][0], column, real), _row(terms[index], 3, column, real)),)
    for index in tl.static_range(len(norms)):
        gains += (_gain(norms[index], token % GROUPS * HIDDEN + column, real),)
    update_gain = _gain(update_norm, column, real)
    scale = 1.0 if scale_at is None else tl.load(scale_at).to(tl.float32)
    row, bias = _row(router, 1, expert * HIDDEN + column, real), _row(router, 2, expert, True)
    follow_and_overlap(ARCHITECTURE)

    # The loads come before the sums, whose barriers would keep them from overlapping.
    inputs: tl.tuple = ()
    for index in tl.static_range(len(terms)):
        inputs += ((_row(terms[index], 1, cell, real), _row(terms[index], 2, cell, real)),)
    total = 0.0 if stream_at is None else tl.load(stream_at + cell, real, 0.0).to(tl.float32)
    update = 0.0
    for index in tl.static_range(len(terms)):
        values = _normalized(inputs[index][0], terms[index][0], weights[index][0], HIDDEN)
        if len(terms[index]) > 2:
            values *= tl.sigmoid(tl.sum(inputs[index][1] * weights[index][1]))
        update += values
    total = (total + multiplier * _normalized(update, update_norm, update_gain, HIDDEN)) * scale
    square = tl.sum(total * total) / HIDDEN
    normals: tl.tuple = ()
    for index in tl.static_range(len(norms)):
        normals += (total * tl.rsqrt(square + norms[index][0]) * gains[index],)
    if expert == 0:
        if sum_at is not None:
            store_rounded(sum_at + cell, total, real, ARCHITECTURE)
        for index in tl.static_range(len(norms)):
            store_rounded(normals_at[index] + cell, normals[index], real, ARCHITECTURE)
    if logits_at is not None:
        logit = tl.sum(normals[len(norms) - 1] * row) + bias
        tl.store(logits_at + token * EXPERTS + expert, logit * router[0])


def add_and_normalize(
    stream: Tensor | None, update: Update, norms: Sequence[Norm], router: Router | None = None
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """The updated stream [T, H], each norm of it, and the router's float32 logits of the last."""
    like, logits = update.first.values, None
    total = torch.empty_like(like if stream is None else stream)
    normals = [torch.empty_like(like) for _ in norms]
    if router is not None:
        logits = like.new_empty((len(like), len(router.weight)), dtype=torch.float32)
    _launch(stream, update, norms, router, total, tuple(normals), logits)
    return total, normals, logits


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    """Along the last axis or, for a gain [groups, width], within each group of that axis."""
    if norm is None:
        return x
    rows = x.contiguous() if norm.gain is None else x.contiguous().view(-1, norm.gain.shape[-1])
    normal = torch.empty_like(rows)
    _launch(None, Update(Term(rows)), [norm], None, None, (normal,), None)
    return normal.view(x.shape)


def _fields(record: Norm | Term | Router | None) -> tuple[Any, ...]:
    """What is absent is left off the end, since Triton 3.6 takes no None within a tuple."""
    match record:
        case Norm(gain, epsilon, offset):
            return float(epsilon), *(() if gain is None else (gain, float(offset)))
        case Term(values, norm, gate):
            return _fields(norm), values, *(gate or ())
        case Router(weight, bias, scale):
            return float(scale), weight, *(() if bias is None else (bias,))
    return ()


def _launch(
    stream: Tensor | None,
    update: Update,
    norms: Sequence[Norm],
    router: Router | None,
    *outputs: Any,
) -> None:
    like, gain = update.first.values, norms[0].gain
    hidden, experts = like.shape[-1], 1 if router is None else len(router.weight)
    groups = 1 if gain is None else gain.numel() // hidden
    padded = triton.next_power_of_2(hidden)
    terms = tuple(_fields(each) for each in update[:2] if each is not None)
    launch(
        _norm_kernel,
        (experts * like.numel() // hidden,),
        *(like, stream, terms, _fields(update.norm), float(update.multiplier), update.scale),
        *(tuple(map(_fields, norms)), _fields(router)),
        *(*outputs, experts, groups, hidden, padded),
        num_warps=min(8, max(1, padded // 256)),  # few, to fit beside a GEMM on a multiprocessor
    )
