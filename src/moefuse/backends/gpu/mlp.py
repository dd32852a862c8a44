"""A dense MLP's activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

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


def activate(activation: Activation, gate: Tensor, up: Tensor, out: Tensor | None = None) -> Tensor:
    """`gate` and `up` are [T, I], with any distance between rows."""
    tokens, width = gate.shape
    out = torch.empty(tokens, width, dtype=gate.dtype, device=gate.device) if out is None else out
    strides, grid = (gate.stride(0), up.stride(0)), (tokens, triton.cdiv(width, _COLUMNS))
    launch(_activate_kernel, grid, gate, up, out, strides, activation, width, _COLUMNS)
    return out
