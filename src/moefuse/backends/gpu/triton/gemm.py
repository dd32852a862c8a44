"""The grouped GEMM: a tile of one expert's weight times that expert's tokens."""

import triton
import triton.language as tl

from moefuse.backends.gpu.triton.dequantize import load_row_scales, load_weights, multiply_codes
from moefuse.backends.gpu.triton.quantize import store_quantized
from moefuse.backends.gpu.triton.slots import local_experts
from moefuse.backends.gpu.triton.targets import (
    follow_previous_kernel,
    operand,
    store_rounded,
    wait_for_product,
)


@triton.jit
def _sorted_tile(
    tile: tl.tensor,
    spans_at: tl.tensor,
    sorted_at: tl.tensor,
    CHOICES: tl.constexpr,
    TILE_N: tl.constexpr,
) -> tl.tuple:
    """An N tile's expert (-1 if it has no work), its slots, and which of them are real."""
    each = tl.arange(0, CHOICES.padded_experts)
    tiles = tl.cdiv(tl.load(spans_at + 2 * each + 1, each < CHOICES.experts, 0), TILE_N)
    # One sum counts both the experts that end before this tile, and their tiles.
    passed = tl.sum(tl.where(tl.cumsum(tiles) <= tile, tiles * 2048 + 1, 0))
    expert, places = passed % 2048, (tile - passed // 2048) * TILE_N + tl.arange(0, TILE_N)
    found = expert < CHOICES.experts
    start = tl.load(spans_at + 2 * expert, found, 0)
    live = places < tl.load(spans_at + 2 * expert + 1, found, 0)
    return tl.where(found, expert, -1), tl.load(sorted_at + start + places, live, 0), live


@triton.jit
def _clamp(values: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """Unlike a minimum and a maximum, this lets NaN through."""
    return tl.where(values > high, high, tl.where(values < low, low, values))


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.limit is not None:
        gate = _clamp(gate, float("-inf"), ACTIVATION.limit)
    if ACTIVATION.kind == "relu2":
        gate = tl.where(gate < 0, 0.0, gate * gate)
    elif ACTIVATION.kind == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    elif ACTIVATION.kind == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        gate *= tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        gate *= tl.fdiv(1.0, 1.0 + tl.exp(-ACTIVATION.alpha * gate))
    if up is not None:
        if ACTIVATION.limit is not None:
            up = _clamp(up, -ACTIVATION.limit, ACTIVATION.limit)
        if ACTIVATION.kind == "gpt_oss":
            up += 1
        gate *= up
    return gate


@triton.jit
def _bias(bias_at: tl.tensor, part: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.load(bias_at + part * ROWS + rows, rows < ROWS, 0.0).to(tl.float32)[:, None]


@triton.jit(do_not_specialize=["slot_count", "raster_group"])
def gemm_kernel(
    x_at: tl.tensor,
    x_scales_at: tl.tensor,
    data_at: tl.tensor,
    shared_at: tl.tensor,
    bias_at: tl.tensor,
    y_at: tl.tensor,
    y_scales_at: tl.tensor,
    ids_at: tl.tensor,
    map_at: tl.tensor,
    spans_at: tl.tensor,
    sorted_at: tl.tensor,
    slot_count: tl.int32,
    raster_group: tl.int32,
    MATRIX: tl.constexpr,
    FIRST_SHARED: tl.constexpr,
    CHOICES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Write y [slots, splits, rows of a part]. The weight is the MMA's wide, register operand.

    With scales, x or y has 8 bits and whole groups in each row. A program then writes one of y's.
    """
    ROWS: tl.constexpr = TILES.m
    TILE_N: tl.constexpr = TILES.n
    M_PROGRAMS: tl.constexpr = MATRIX.m_tiles * 64 // ROWS
    TYPE: tl.constexpr = x_at.dtype.element_ty
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    n_tile = program // (M_PROGRAMS * raster_group) * raster_group + program % raster_group
    m_index = program // raster_group % M_PROGRAMS
    follow_previous_kernel(ARCHITECTURE)
    lane = tl.arange(0, TILE_N)
    if ids_at is None:  # a dense layer
        slots = n_tile * TILE_N + lane
        expert, live = tl.where(n_tile * TILE_N < slot_count, 0, -1), slots < slot_count
    elif spans_at is None:  # so few slots that each has a tile of its own
        expert = local_experts(ids_at + n_tile, n_tile < slot_count, map_at, CHOICES)
        slots, live = n_tile + lane * 0, lane == 0
    else:
        expert, slots, live = _sorted_tile(n_tile, spans_at, sorted_at, CHOICES, TILE_N)
    if expert < 0:
        return

    place = expert
    if shared_at is not None and expert >= FIRST_SHARED:
        data_at, place = shared_at, expert - FIRST_SHARED
    expert_at = data_at.to(tl.pointer_type(tl.int32)) + place.to(tl.int64) * MATRIX.expert_size
    m_tile = (m_index * (ROWS // 64)).to(tl.int64)
    m_tile_at = expert_at + m_tile * (MATRIX.blocks * MATRIX.block_size)
    GROUPS: tl.constexpr = 1 if x_scales_at is None else MATRIX.groups
    SPAN: tl.constexpr = TILES.k // GROUPS
    k = tl.arange(0, SPAN)[:, None]
    # The first GEMM reads tokens; the second reads what the first wrote for each slot.
    x_rows = slots if ACTIVATION is None else slots // CHOICES.top_k
    PITCH: tl.constexpr = MATRIX.columns if x_scales_at is None else MATRIX.blocks * 128
    x_at += (x_rows * PITCH)[None, :] + k
    total = tl.zeros([ROWS, TILE_N], tl.float32)
    STEPS: tl.constexpr = (MATRIX.columns + TILES.k - 1) // TILES.k
    for step in range(split * STEPS // splits, (split + 1) * STEPS // splits):
        column = step * TILES.k
        present = live[None, :]
        if x_scales_at is None:
            weights = load_weights(m_tile_at, column, MATRIX, TILES, TYPE, ARCHITECTURE)
            if MATRIX.columns % TILES.k:
                present &= column + k < MATRIX.columns
            x = operand(tl.load(x_at + column, present, 0.0), TYPE, ARCHITECTURE)
            total = tl.dot(weights, x, total)
            wait_for_product(ARCHITECTURE)
        else:
            block_at = m_tile_at + step * MATRIX.block_size
            scales = tl.load(x_scales_at + x_rows * MATRIX.blocks + step, live, 0.0)
            for group in tl.static_range(GROUPS):
                x = tl.load(x_at + column + group * SPAN, present, 0.0)
                sums = multiply_codes(block_at, x, group, MATRIX, TILES, ARCHITECTURE)
                total += sums * scales[None, :]

    if MATRIX.has_row_scales:
        total *= load_row_scales(expert_at, m_index * ROWS + tl.arange(0, ROWS), MATRIX)[:, None]
    HEIGHT: tl.constexpr = ROWS // MATRIX.parts
    rows = m_index * HEIGHT + tl.arange(0, HEIGHT)
    up = None
    if MATRIX.parts == 2:
        gate, lower = total.reshape(HEIGHT // 8, 2, 8, TILE_N).permute(0, 2, 3, 1).split()
        total = gate.reshape(HEIGHT, TILE_N)
        up = lower.reshape(HEIGHT, TILE_N)
        if bias_at is not None:
            up += _bias(bias_at, expert * 2 + 1, rows, MATRIX.rows)
    if bias_at is not None:
        total += tl.where(split == 0, _bias(bias_at, expert * MATRIX.parts, rows, MATRIX.rows), 0.0)
    if ACTIVATION is not None:
        total = activated(total, up, ACTIVATION)
    if y_scales_at is None:
        y_at += ((slots * splits + split) * MATRIX.rows)[None, :] + rows[:, None]
        store_rounded(y_at, total, live[None, :] & (rows < MATRIX.rows)[:, None], ARCHITECTURE)
    else:
        groups = slots * M_PROGRAMS + m_index
        store_quantized(y_at, y_scales_at, groups, live, total.trans(), ARCHITECTURE)
