"""The packed layout on a GPU: each thread's 16 bytes are its own tensor-core operands.

A matrix is a series of M tiles of 64 rows, and an M tile a series of blocks of 128 columns:

    block  = codes [chunk][warp: 4][lane: 32][16 bytes], scales [pair: 32][group][2], zeros likewise

The weight is the 16-by-16 A operand of each warp's MMA, so one layout serves any number of
tokens. A lane holds rows `lane / 4` and `lane / 4 + 8` (a *pair*) of its warp's 16, and of each 16
columns those at `lane % 4 * 2` plus 0, 1, 8 and 9. Neighbouring columns sit 16 bits apart in a
word, so one mask gives the two halves of an operand register. Gate and up alternate every 8 rows,
which makes each pair one gate row and its up row.

An expert with a global scale ends in one float32 for each row, in pairs too.

Hopper's tensor cores can read 8-bit and 16-bit elements straight from shared memory. So for those,
a warp's 512 bytes are instead four core matrices of 8 rows by 16 bytes, [row / 8][bytes / 16], and
`ldmatrix` gives each lane its word of each. In 8 bits that word is the lane's four columns, in the
order 0, 8, 1, 9 as in 4 bits, and 8-bit activations are written in that order too.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse import formats
from moefuse.backends.interface import Layout
from moefuse.formats import Weight

TILE_M = 64
BLOCK_COLUMNS = 128


@dataclass(frozen=True)
class Geometry:
    """The padded sizes of one expert's packed matrix."""

    parts: int
    part_rows: int  # a whole number of blocks, since they become the next GEMM's columns
    blocks: int  # in an M tile
    groups: int  # in a block; 0 for float elements
    code_bytes: int  # in a block, as are the next two
    scale_bytes: int
    zero_bytes: int
    has_row_scales: bool

    @property
    def m_tiles(self) -> int:
        return self.parts * self.part_rows // TILE_M

    @property
    def block_bytes(self) -> int:
        return self.code_bytes + self.scale_bytes + self.zero_bytes

    @property
    def blocks_bytes(self) -> int:
        return self.m_tiles * self.blocks * self.block_bytes

    @property
    def expert_bytes(self) -> int:
        return self.blocks_bytes + 4 * TILE_M * self.m_tiles * self.has_row_scales


@functools.cache
def geometry(layout: Layout) -> Geometry:
    format = layout.format
    if format.bits > 16:
        raise TypeError("on a GPU, dense weights must be bfloat16 or float16, not float32")
    groups = scale_bytes = 0
    if format.scale_type is not None:
        groups = BLOCK_COLUMNS // min(format.group_size or BLOCK_COLUMNS, BLOCK_COLUMNS)
        scale_bytes = groups * TILE_M * formats.ELEMENT_BITS[format.scale_type] // 8
    return Geometry(
        parts=layout.parts,
        part_rows=math.ceil(layout.rows / BLOCK_COLUMNS) * BLOCK_COLUMNS,
        blocks=math.ceil(layout.columns / BLOCK_COLUMNS),
        groups=groups,
        code_bytes=TILE_M * BLOCK_COLUMNS * format.bits // 8,
        scale_bytes=scale_bytes,
        zero_bytes=groups * TILE_M * format.has_zeros,
        has_row_scales=format.has_global_scale,
    )


@dataclass(frozen=True)
class _Shuffle:
    """Splits a tensor's axes into `shape` and lists them in `order`; can be undone."""

    shape: tuple[int, ...]
    order: tuple[int, ...]

    def apply(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, *self.shape).permute(0, *self.order).contiguous()

    def undo(self, tensor: Tensor) -> Tensor:
        shuffled = tensor.reshape(-1, *(self.shape[axis - 1] for axis in self.order))
        inverse = (self.order.index(axis) + 1 for axis in range(1, len(self.order) + 1))
        return shuffled.permute(0, *inverse).contiguous()


_ROW_ORDER = _Shuffle((4, 2, 8), (1, 3, 2))


def _shuffles(sizes: Geometry, bits: int) -> tuple[_Shuffle, _Shuffle]:
    """How to order an M tile's values, and how to order its scales and zeros."""
    # Rows are (warp, half, lane / 4); columns are (chunk, step, +8, lane % 4, neighbour).
    steps = 16 // bits
    shape = (4, 2, 8, sizes.blocks * 8 // steps, steps, 2, 4, 2)
    within_warp = {4: (3, 7, 5, 8, 6, 2), 8: (2, 5, 3, 7, 8, 6), 16: (5, 2, 6, 3, 7, 8)}[bits]
    values = _Shuffle(shape, (4, 1, *within_warp))
    groups = _Shuffle((4, 2, 8, sizes.blocks, sizes.groups), (4, 1, 3, 5, 2))
    return values, groups


def pack(weight: Weight, layout: Layout) -> Tensor:
    sizes, experts = geometry(layout), formats.shape_of(weight)[0]
    group_size = BLOCK_COLUMNS // max(sizes.groups, 1)
    weight = formats.align(weight, sizes.part_rows, sizes.blocks * BLOCK_COLUMNS, group_size)
    value_order, group_order = _shuffles(sizes, layout.format.bits)

    def interleaved(tensor: Tensor) -> Tensor:
        return tensor.unflatten(2, (-1, 8)).transpose(1, 2)

    values = value_order.apply(interleaved(formats.values_of(weight)))
    pieces = [values[..., 0] | values[..., 1] << 4 if layout.format.bits == 4 else values]
    if not isinstance(weight, Tensor):
        per_group = [weight.scales] if weight.zeros is None else [weight.scales, weight.zeros]
        pieces += [group_order.apply(interleaved(tensor)) for tensor in per_group]
    blocks = experts * sizes.m_tiles * sizes.blocks
    in_bytes = [piece.reshape(blocks, -1).view(torch.uint8) for piece in pieces]
    data = torch.cat(in_bytes, 1).view(experts, -1)
    if isinstance(weight, Tensor) or weight.global_scale is None:
        return data
    row_scales = _ROW_ORDER.apply(interleaved(weight.global_scale))
    return torch.cat([data, row_scales.view(experts, -1).view(torch.uint8)], 1)


def unpack(data: Tensor, layout: Layout) -> Weight:
    sizes, format = geometry(layout), layout.format
    value_order, group_order = _shuffles(sizes, format.bits)
    piece_bytes = [sizes.code_bytes, sizes.scale_bytes, sizes.zero_bytes]
    m_tiles, row_scales = data[:, : sizes.blocks_bytes], data[:, sizes.blocks_bytes :]
    codes, scales, zeros = m_tiles.reshape(-1, sizes.block_bytes).split(piece_bytes, 1)

    def restored(piece: Tensor, type_name: str, order: _Shuffle) -> Tensor:
        rows = order.undo(piece.contiguous().view(getattr(torch, type_name)))
        runs = rows.view(len(data), sizes.part_rows // 8, sizes.parts, 8, -1)
        return runs.transpose(1, 2).flatten(2, 3)

    if format.scale_type is None:
        aligned: Weight = restored(codes, format.element, value_order)
    else:
        if format.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], -1)
        aligned = formats.assemble(
            dataclasses.replace(format, group_size=BLOCK_COLUMNS // sizes.groups),
            restored(codes, "uint8", value_order),
            restored(scales, format.scale_type, group_order),
            restored(zeros, "uint8", group_order) if format.has_zeros else None,
            restored(row_scales, "float32", _ROW_ORDER) if sizes.has_row_scales else None,
        )
    return formats.restore(aligned, layout.rows, layout.columns, format.group_size)
