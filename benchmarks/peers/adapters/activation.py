"""The steps around a peer's products: silu(gate) * up, and quantizing to FP8.

vLLM's kernels for them live in its main library, which is too large to carry around. These
read and write the same bytes, which is all that such a kernel's time depends on.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_RUN = 1024


@triton.jit
def _activate_kernel(
    gate_up_at: tl.tensor,
    hidden_at: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * RUN + tl.arange(0, RUN)
    gates_at = gate_up_at + places // WIDTH * (2 * WIDTH) + places % WIDTH
    inside = places < count
    gate = tl.load(gates_at, mask=inside).to(tl.float32)
    up = tl.load(gates_at + WIDTH, mask=inside).to(tl.float32)
    tl.store(hidden_at + places, gate * tl.sigmoid(gate) * up, mask=inside)


def activate(gate_up: Tensor) -> Tensor:
    """From [T K, 2 I] to [T K, I]."""
    slots, width = len(gate_up), gate_up.shape[1] // 2
    hidden = gate_up.new_empty(slots, width)
    count = slots * width
    _activate_kernel[(triton.cdiv(count, _RUN),)](gate_up, hidden, count, width, _RUN)
    return hidden


@triton.jit
def _quantize_kernel(
    rows_at: tl.tensor,
    codes_at: tl.tensor,
    scales_at: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    within = tl.arange(0, PADDED_SIZE)[None, :]
    inside = (groups < count)[:, None] & (within < SIZE)
    firsts = groups * SIZE
    rows_at += (firsts + GATED * (firsts // WIDTH * WIDTH))[:, None] + within
    values = tl.load(rows_at, inside, 0.0).to(tl.float32)
    if GATED:
        values *= tl.sigmoid(values) * tl.load(rows_at + WIDTH, inside, 0.0).to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
    tl.store(codes_at + firsts[:, None] + within, values * (1 / scales)[:, None], inside)
    tl.store(scales_at + groups, scales, groups < count)


def quantize(rows: Tensor, group_size: int | None, *, gated: bool) -> tuple[Tensor, Tensor]:
    """FP8 codes, and a scale for each group or row. If `gated`, of `activate(rows)`."""
    width = rows.shape[1] // (1 + gated)
    size = group_size or width
    codes = rows.new_empty(len(rows), width, dtype=torch.float8_e4m3fn)
    scales = rows.new_empty(len(rows), width // size, dtype=torch.float32)
    padded = triton.next_power_of_2(size)
    groups = max(1, 2 * _RUN // padded)
    sizes = scales.numel(), width, size, padded, groups, int(gated)
    grid = (triton.cdiv(scales.numel(), groups),)
    _quantize_kernel[grid](rows, codes, scales, *sizes, num_warps=4 if padded <= 4096 else 16)
    return codes, scales
