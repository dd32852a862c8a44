"""Activations in 8 bits; see formats/activations.py. Codes follow the weights' column order."""

import triton
import triton.language as tl

from moefuse.backends.gpu.triton.targets import follow_previous_kernel
from moefuse.formats import activations

_LEAST = tl.constexpr(activations.LEAST_MAGNITUDE)
_LARGEST_FP8 = tl.constexpr(activations.LARGEST_CODES["fp8"])
_LARGEST_INT8 = tl.constexpr(activations.LARGEST_CODES["int8"])


@triton.jit
def _to_multiple(values: tl.tensor, step: tl.tensor) -> tl.tensor:
    """To the nearest, and from a tie to the even one. `step` is a power of two."""
    return (values + step * 12582912.0) - step * 12582912.0


@triton.jit
def store_quantized(
    codes_at: tl.tensor,
    scales_at: tl.tensor,
    groups: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """`values` is float32 [groups, 128], and `groups` has their places among all the scales."""
    COUNT: tl.constexpr = values.shape[0]
    INTEGERS: tl.constexpr = codes_at.dtype.element_ty == tl.int8
    LARGEST: tl.constexpr = _LARGEST_INT8 if INTEGERS else _LARGEST_FP8
    # As integers, magnitudes keep their order, and NaN is the largest.
    largest = tl.max(tl.abs(values).to(tl.int32, bitcast=True), 1).to(tl.float32, bitcast=True)
    largest = tl.where(largest < _LEAST, _LEAST, largest)
    values *= tl.div_rn(tl.full([COUNT], LARGEST, tl.float32), largest)[:, None]
    if INTEGERS:
        values = _to_multiple(tl.clamp(values, -LARGEST, LARGEST), 1.0)  # which no FMA can skip
    elif not ARCHITECTURE:  # the interpreter's own conversion rounds wrongly
        power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        values = _to_multiple(values, tl.maximum(power, 1 / 64) / 8)
    codes = values.reshape(COUNT, 8, 2, 4, 2).permute(0, 1, 3, 4, 2).reshape(COUNT, 128)
    tl.store(codes_at + groups[:, None] * 128 + tl.arange(0, 128), codes, live[:, None])
    tl.store(scales_at + groups, largest / LARGEST, live)


@triton.jit(do_not_specialize=["count"])
def quantize_kernel(
    x_at: tl.tensor,
    codes_at: tl.tensor,
    scales_at: tl.tensor,
    count: tl.int32,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Each program takes `GROUPS` of the `count` groups in x [rows, WIDTH]."""
    IN_ROW: tl.constexpr = (WIDTH + 127) // 128
    follow_previous_kernel(ARCHITECTURE)
    groups = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    columns, live = (groups % IN_ROW * 128)[:, None] + tl.arange(0, 128), groups < count
    x_at += (groups // IN_ROW * WIDTH)[:, None] + columns
    values = tl.load(x_at, live[:, None] & (columns < WIDTH), 0.0).to(tl.float32)
    store_quantized(codes_at, scales_at, groups, live, values, ARCHITECTURE)
