"""Brings experts from pinned host memory into slots, and repacks them on the way.

The source has the layout of csrc/gemm/layout.h, and a slot that of `gpu/layout.py`. An M tile is
always four panels: with two parts, two of gate and the same two of up.

Read as it lies, in runs that start anywhere, a panel crosses the bus at half to three quarters of
its rate. So a program first copies whole 128-byte lines to scratch memory, which stays in L2.
"""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends import Layout, Packed
from moefuse.backends.cpu.core import _core, native_layout
from moefuse.backends.gpu.layout import geometry
from moefuse.offload.mailbox import copy_values
from moefuse.offload.pinning import launch

# A few large programs fill the bus, and leave the other multiprocessors to the GEMMs.
_PROGRAMS, _WARPS, _TASK_BYTES = 16, 32, 32 << 10


@dataclass(frozen=True)
class Source:
    """A matrix on the host, in the words of csrc/gemm/layout.h."""

    bits: int
    parts: int
    line_units: int  # the 16-bit units that a row has in a line
    tiles: int
    padded_columns: int
    group_columns: int
    groups: int
    scale_bytes: int
    header_bytes: int
    panel_bytes: int
    tile_step: int
    stream_bytes: int


@dataclass(frozen=True)
class Slot:
    """The same matrix on the GPU, in the words of `Geometry`."""

    m_tiles: int
    blocks: int
    groups: int
    code_bytes: int
    scale_bytes: int
    block_bytes: int
    expert_bytes: int
    has_row_scales: bool


@dataclass(frozen=True)
class Task:
    """Some blocks of one M tile."""

    blocks: int
    piece_bytes: int  # the most that it reads of one panel, from the start of a line
    padded_vectors: int  # of 16 bytes in a piece, as a power of two


@functools.cache
def _describe(layout: Layout) -> tuple[Source, Slot, Task]:
    format, sizes = layout.format, geometry(layout)
    line_units = 1 if format.bits == 16 or format.element == "fp8" else 2
    source = Source(
        format.bits, layout.parts, line_units, **_core.strides_of(native_layout(layout))
    )
    slot = Slot(*(getattr(sizes, name) for name in Slot.__dataclass_fields__))
    blocks = min(_TASK_BYTES // sizes.code_bytes, triton.next_power_of_2(sizes.blocks))
    headers = triton.cdiv(128 * blocks, source.group_columns) + 1
    piece = triton.cdiv(blocks * sizes.code_bytes // 4 + headers * source.header_bytes, 128) + 1
    return source, slot, Task(blocks, 128 * piece, triton.next_power_of_2(8 * piece))


def fetch(fetches: Tensor, source: Packed, slots: Packed) -> None:
    """`fetches` is a count, and then so many of (expert, slot). `source` is as the GPU sees it."""
    *_, task = described = _describe(source.layout)
    scratch = slots.data.new_empty(_PROGRAMS, 4 * task.piece_bytes)
    data = source.data, scratch, slots.data
    units = tuple(each.view(torch.uint16) for each in data)
    rows = source.bias, slots.bias, source.order, slots.order
    lengths = (0 if each is None else each.numel() // len(each) for each in rows[::2])
    arguments = fetches, data, units, *rows, *lengths, *described
    launch(fetch_kernel, (_PROGRAMS,), fetches.device, *arguments, num_warps=_WARPS)


@triton.jit
def _panels(expert: tl.tensor, m_tile: tl.tensor, FROM: tl.constexpr) -> tl.tuple:
    """Where an M tile's panels start, in vectors, and whether they exist: a slot pads more."""
    each = tl.arange(0, 4)
    panel = m_tile * (4 // FROM.parts) + each // FROM.parts
    tile, stream = panel // 4, expert * 4 + panel % 4
    within = (tile * FROM.parts + each % FROM.parts) * (FROM.tile_step // 16)
    return stream * (FROM.stream_bytes // 16) + within, tile < FROM.tiles


@triton.jit
def _pair_and_half(panel: tl.tensor, row: tl.tensor, FROM: tl.constexpr) -> tl.tuple:
    if FROM.parts == 1:
        return panel * 8 + row % 8, row // 8 + panel * 0
    else:
        return panel // 2 * 16 + row, panel % 2 + row * 0


@triton.jit
def _bytes_interleaved(units: tl.tensor) -> tl.tensor:
    """Transposes the two bytes of the two units along the last axis."""
    first, second = tl.split(units)
    return tl.join(first & 0xFF | second << 8, first >> 8 | second & 0xFF00)


@triton.jit
def _in_slot_order(lines: tl.tensor, FROM: tl.constexpr, BLOCKS: tl.constexpr) -> tl.tensor:
    """From [panel, line, row and unit] to [block, unit]."""
    CHUNKS: tl.constexpr = BLOCKS * FROM.bits // 2
    tile = lines.reshape(2, 2, lines.shape[1], 2, 8, FROM.line_units)
    # To [warp, half, lane / 4, unit].
    tile = tile.permute(0, 1, 3, 4, 2, 5) if FROM.parts == 1 else tile.permute(0, 3, 1, 4, 2, 5)
    if FROM.bits == 16:
        units = tile.reshape(4, 2, 8, CHUNKS, 2, 8).permute(3, 0, 1, 4, 2, 5)
    elif FROM.bits == 8:
        pairs = tile.reshape(4, 2, 8, CHUNKS, 2, 2, 4).permute(3, 0, 1, 4, 2, 6, 5)
        units = _bytes_interleaved(pairs)
    else:
        # A unit's low nibbles are one lane's, and its high ones belong two lanes on.
        upper, lower = tl.split(tile.reshape(4, 2, 8, CHUNKS, 4, 2, 2).permute(3, 0, 2, 6, 4, 5, 1))
        both = tl.join(upper & 0x0F0F | (lower & 0x0F0F) << 4, upper >> 4 & 0x0F0F | lower & 0xF0F0)
        units = _bytes_interleaved(both.permute(0, 1, 2, 6, 3, 4, 5))
    return units.reshape(BLOCKS, 512 * FROM.bits)


@triton.jit
def _codes_offset(column: tl.tensor, FROM: tl.constexpr) -> tl.tensor:
    """Within a panel, in vectors of 16 bytes."""
    return (column // FROM.group_columns + 1) * (FROM.header_bytes // 16) + column * FROM.bits // 8


@triton.jit
def _stage(
    host_at: tl.tensor,
    scratch_at: tl.tensor,
    starts: tl.tensor,
    exists: tl.tensor,
    first: tl.tensor,
    FROM: tl.constexpr,
    TASK: tl.constexpr,
) -> tl.tensor:
    """Copies a task's piece of each panel. Gives where the panels would start, were they whole."""
    column, header = first * 128, FROM.header_bytes // 16
    begin = starts + _codes_offset(column, FROM) - header
    end = _codes_offset(column + 128 * TASK.blocks, FROM) - header * (128 % FROM.group_columns == 0)
    end = starts + tl.minimum(end, FROM.panel_bytes // 16)
    begin -= begin % 8
    vector, within = tl.arange(0, TASK.padded_vectors)[None, :], tl.arange(0, 8)
    live = (exists[:, None] & (begin[:, None] + vector < end[:, None]))[:, :, None]
    units = tl.load(host_at + (begin[:, None] + vector)[:, :, None] * 8 + within, live)
    pieces = (tl.program_id(0) * 4 + tl.arange(0, 4)) * (TASK.piece_bytes // 16)
    tl.debug_barrier()  # the last task has read its own
    tl.store(scratch_at + (pieces[:, None] + vector)[:, :, None] * 8 + within, units, live)
    tl.debug_barrier()
    return pieces - (begin - starts).to(tl.int32)


@triton.jit
def _move_codes(
    source_at: tl.tensor,
    starts: tl.tensor,
    exists: tl.tensor,
    tile_at: tl.tensor,
    first: tl.tensor,
    FROM: tl.constexpr,
    TO: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    LINE_COLUMNS: tl.constexpr = FROM.line_units * 16 // FROM.bits
    column = first * 128 + tl.arange(0, BLOCKS * 128 // LINE_COLUMNS) * LINE_COLUMNS
    vectors = starts[:, None] + _codes_offset(column, FROM)[None, :]
    live = (exists[:, None] & (column < FROM.padded_columns)[None, :])[:, :, None]
    lines = tl.load(
        source_at + vectors[:, :, None] * 8 + tl.arange(0, 16 * FROM.line_units), live, 0
    )
    block = (first + tl.arange(0, BLOCKS))[:, None]
    to = block * (TO.block_bytes // 2) + tl.arange(0, TO.code_bytes // 2)
    tl.store(tile_at + to, _in_slot_order(lines, FROM, BLOCKS), block < TO.blocks)


@triton.jit
def _move_headers(
    source_at: tl.tensor,
    starts: tl.tensor,
    exists: tl.tensor,
    tile_at: tl.tensor,
    first: tl.tensor,
    FROM: tl.constexpr,
    TO: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Scales and zero points, byte by byte. A group of several blocks is repeated in each."""
    SIZE: tl.constexpr = FROM.scale_bytes
    each = (first * TO.groups + tl.arange(0, BLOCKS * TO.groups))[None, :, None]
    byte = tl.arange(0, 32 * SIZE)[None, None, :]
    block, group = each // TO.groups, each * (128 // TO.groups) // FROM.group_columns
    at = starts[:, None, None] * 16 + group * (
        FROM.header_bytes + FROM.group_columns * 2 * FROM.bits
    )
    wanted = (byte < FROM.header_bytes) & (block < TO.blocks)
    values = tl.load(
        source_at + at + byte, wanted & exists[:, None, None] & (group < FROM.groups), 0
    )
    is_scale = byte < 16 * SIZE
    row = tl.where(is_scale, byte // SIZE, byte % 16)
    pair, half = _pair_and_half(tl.arange(0, 4)[:, None, None], row, FROM)
    place = (pair * TO.groups + each % TO.groups) * 2 + half
    within = tl.where(is_scale, place * SIZE + byte % SIZE, TO.scale_bytes + place)
    tl.store(tile_at + block * TO.block_bytes + TO.code_bytes + within, values, wanted)


@triton.jit
def _move_row_scales(
    source_at: tl.tensor,
    starts: tl.tensor,
    exists: tl.tensor,
    target_at: tl.tensor,
    FROM: tl.constexpr,
) -> None:
    byte = tl.arange(0, 64)[None, :]
    values = tl.load(source_at + starts[:, None] * 16 + FROM.panel_bytes + byte, exists[:, None], 0)
    pair, half = _pair_and_half(tl.arange(0, 4)[:, None], byte // 4, FROM)
    tl.store(target_at + (pair * 2 + half) * 4 + byte % 4, values)


@triton.jit(do_not_specialize_on_alignment=["fetches_at"])
def fetch_kernel(
    fetches_at: tl.tensor,
    in_bytes: tl.tuple,
    in_units: tl.tuple,
    host_biases_at: tl.tensor,
    slot_biases_at: tl.tensor,
    host_orders_at: tl.tensor,
    slot_orders_at: tl.tensor,
    BIAS: tl.constexpr,
    ORDER: tl.constexpr,
    FROM: tl.constexpr,
    TO: tl.constexpr,
    TASK: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """The host's stack, the scratch and the slots come as bytes, and again as 16-bit units."""
    host_at, scratch_at, slots_at = in_bytes
    BLOCKS: tl.constexpr = TASK.blocks
    STEPS: tl.constexpr = (TO.blocks + BLOCKS - 1) // BLOCKS
    TASKS: tl.constexpr = TO.m_tiles * STEPS
    for task in range(tl.program_id(0), tl.load(fetches_at) * TASKS, tl.num_programs(0)):
        entry = fetches_at + 1 + task // TASKS * 2
        expert, slot = tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64)
        m_tile, first = task % TASKS // STEPS, task % STEPS * BLOCKS
        starts, exists = _panels(expert, m_tile, FROM)
        staged = _stage(in_units[0], in_units[1], starts, exists, first, FROM, TASK)
        tile = slot * (TO.expert_bytes // 2) + m_tile * (TO.blocks * TO.block_bytes // 2)
        _move_codes(in_units[1], staged, exists, in_units[2] + tile, first, FROM, TO, BLOCKS)
        tile_at = slots_at + 2 * tile
        if TO.groups > 0 and FROM.group_columns <= 128:
            _move_headers(scratch_at, staged, exists, tile_at, first, FROM, TO, BLOCKS)
        elif TO.groups > 0:  # a long group's header may lie before the piece
            _move_headers(host_at, starts, exists, tile_at, first, FROM, TO, BLOCKS)
        if TO.has_row_scales and first == 0:
            scales_at = slots_at + (slot + 1) * TO.expert_bytes - (TO.m_tiles - m_tile) * 256
            _move_row_scales(host_at, starts, exists, scales_at, FROM)
        if BIAS > 0 and task % TASKS == 0:
            copy_values(host_biases_at + expert * BIAS, slot_biases_at + slot * BIAS, BIAS, 4096)
        if ORDER > 0 and task % TASKS == 0:
            copy_values(host_orders_at + expert * ORDER, slot_orders_at + slot * ORDER, ORDER, 4096)
