"""What a dense MLP needs besides its products: its activation, and its sum with routed experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.gpu.norm import warps_for
from moefuse.backends.gpu.triton.backend import launch
from moefuse.backends.gpu.triton.gemm import activated
from moefuse.backends.gpu.triton.targets import follow_previous_kernel, store_rounded
from moefuse.spec import Activation

_COLUMNS = 1024  # of a program


@triton.jit
def _activate_kernel(
    gate_at: tl.tensor,
    up_at: tl.tensor,
    out_at: tl.tensor,
    strides: tl.tuple,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    token, column = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS),
    )
    follow_previous_kernel(ARCHITECTURE)
    gate = tl.load(gate_at + token * strides[0] + column, column < WIDTH, 0.0).to(tl.float32)
    up = tl.load(up_at + token * strides[1] + column, column < WIDTH, 0.0).to(tl.float32)
    store_rounded(
        out_at + token * WIDTH + column,
        activated(gate, up, ACTIVATION),
        column < WIDTH,
        ARCHITECTURE,
    )


@triton.jit
def _add_kernel(
    total_at: tl.tensor,
    shared_at: tl.tensor,
    x_at: tl.tensor,
    gate_at: tl.tensor,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    real, own = column < HIDDEN, tl.program_id(0).to(tl.int64) * HIDDEN + column
    if gate_at is not None:
        gate = tl.load(gate_at + column, real, 0.0).to(tl.float32)
    follow_previous_kernel(ARCHITECTURE)
    total = tl.load(total_at + own, real, 0.0).to(tl.float32)
    shared = tl.load(shared_at + own, real, 0.0).to(tl.float32)
    if gate_at is not None:
        shared *= tl.sigmoid(tl.sum(tl.load(x_at + own, real, 0.0).to(tl.float32) * gate))
    store_rounded(shared_at + own, total + shared, real, ARCHITECTURE)


def activate(activation: Activation, gate: Tensor, up: Tensor, out: Tensor | None = None) -> Tensor:
    """`gate` and `up` are [T, I], with any distance between rows."""
    tokens, width = gate.shape
    out = torch.empty(tokens, width, dtype=gate.dtype, device=gate.device) if out is None else out
    strides, grid = (gate.stride(0), up.stride(0)), (tokens, triton.cdiv(width, _COLUMNS))
    launch(_activate_kernel, grid, gate, up, out, strides, activation, width, _COLUMNS)
    return out


def add_shared(routed: Tensor, shared: Tensor, x: Tensor, gate: Tensor | None) -> Tensor:
    """`routed + shared * sigmoid(x @ gate.T)`, in the place of `shared`."""
    tokens, hidden = x.shape
    padded = triton.next_power_of_2(hidden)
    launch(
        _add_kernel, (tokens,), routed, shared, x, gate, hidden, padded, num_warps=warps_for(padded)
    )
    return shared
