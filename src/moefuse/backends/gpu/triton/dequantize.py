"""From the packed layout to a tile of 16-bit weights. Its reshapes compile to nothing."""

from dataclasses import dataclass

import triton
import triton.language as tl

from moefuse.backends.gpu.layout import geometry
from moefuse.backends.gpu.triton.targets import halves, operand
from moefuse.backends.interface import Layout


@dataclass(frozen=True)
class Matrix:
    """A packed matrix as the kernels see it. Offsets and sizes count 32-bit words."""

    rows: int
    columns: int
    parts: int
    m_tiles: int
    blocks: int
    element: str
    bits: int
    groups: int
    float_type: str  # of the scales, or of the elements where they have none
    has_zeros: bool
    scales_offset: int
    zeros_offset: int
    block_size: int
    expert_size: int
    has_row_scales: bool

    @staticmethod
    def of(layout: Layout) -> "Matrix":
        sizes, format = geometry(layout), layout.format
        return Matrix(
            rows=layout.rows,
            columns=layout.columns,
            parts=layout.parts,
            m_tiles=sizes.m_tiles,
            blocks=sizes.blocks,
            element=format.element,
            bits=format.bits,
            groups=sizes.groups,
            float_type=format.scale_type or format.element,
            has_zeros=format.has_zeros,
            scales_offset=sizes.code_bytes // 4,
            zeros_offset=(sizes.code_bytes + sizes.scale_bytes) // 4,
            block_size=sizes.block_bytes // 4,
            expert_size=sizes.expert_bytes // 4,
            has_row_scales=sizes.has_row_scales,
        )


@triton.jit
def _stored_floats(words: tl.tensor, MATRIX: tl.constexpr, ARCHITECTURE: tl.constexpr) -> tl.tensor:
    if MATRIX.float_type == "float16":
        return halves(words, tl.float16, ARCHITECTURE)
    else:
        return halves(words, tl.bfloat16, ARCHITECTURE)


@triton.jit
def _shifted_codes(
    words: tl.tensor, SHIFT: tl.constexpr, TYPE: tl.constexpr, ARCHITECTURE: tl.constexpr
) -> tl.tensor:
    """Two int4 codes as 1024 + code (float16) or 128 + code (bfloat16), with no conversion."""
    EXPONENT: tl.constexpr = 0x64006400 if tl.float16 == TYPE else 0x43004300
    if ARCHITECTURE:  # with two constants, the compiler would make this two instructions
        words = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, 0x000f000f, $2, 0xea;",
            "=r,r,r",
            [words >> SHIFT, tl.full([], EXPONENT, tl.int32)],
            tl.int32,
            True,
            1,
        )
    else:
        words = words >> SHIFT & 0x000F000F | EXPONENT
    return operand(halves(words, TYPE, ARCHITECTURE), TYPE, ARCHITECTURE)


@triton.jit
def _small_floats(codes: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """float32 values of the codes in the low bits, through float16, which has subnormals too."""
    WIDTH: tl.constexpr = EXPONENT + MANTISSA
    moved = (codes & (1 << WIDTH) - 1) << 10 - MANTISSA | (codes >> WIDTH & 1) << 15
    values = moved.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return values * (1 << 16 - (1 << EXPONENT - 1))


@triton.jit
def _load_values(
    block_at: tl.tensor,
    column: tl.tensor,
    MATRIX: tl.constexpr,
    TILES: tl.constexpr,
    TYPE: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> tl.tensor:
    """[m, k] unscaled elements: int4 as `_shifted_codes` gives them, int8 as they are."""
    CHUNKS: tl.constexpr = TILES.k * MATRIX.bits // 256
    WARPS: tl.constexpr = TILES.m // 16
    chunk, warp = tl.arange(0, CHUNKS)[:, None, None], tl.arange(0, WARPS)[None, :, None]
    offsets = warp // 4 * (MATRIX.blocks * MATRIX.block_size) + warp % 4 * 128 + chunk * 512
    words = tl.load(block_at + column * (2 * MATRIX.bits) + offsets + tl.arange(0, 128))
    # Each branch gives the axes (warp, half, lane / 4) and (chunk, step, +8, lane % 4, neighbour).
    if MATRIX.element == "fp4":
        words = words.reshape(CHUNKS, WARPS, 8, 4, 4)
        words = tl.join(words, words >> 16)
        codes = tl.join(tl.join(words, words >> 4), tl.join(words >> 8, words >> 12))
        values = _small_floats(codes, 2, 1).permute(1, 6, 2, 0, 4, 7, 3, 5)
    elif MATRIX.bits == 4:
        words = words.reshape(CHUNKS, WARPS, 8, 4, 4)
        near = tl.join(
            _shifted_codes(words, 0, TYPE, ARCHITECTURE),
            _shifted_codes(words, 4, TYPE, ARCHITECTURE),
        )
        far = tl.join(
            _shifted_codes(words, 8, TYPE, ARCHITECTURE),
            _shifted_codes(words, 12, TYPE, ARCHITECTURE),
        )
        values = tl.join(near, far).permute(1, 6, 2, 0, 4, 7, 3, 5)
    elif MATRIX.bits == 8:
        words = words.reshape(CHUNKS, WARPS, 2, 2, 8, 4)
        near = tl.join(words & 255, words >> 16 & 255)
        far = tl.join(words >> 8 & 255, words >> 24 & 255)
        values = tl.join(near, far).permute(1, 2, 4, 0, 3, 7, 5, 6)
        if MATRIX.element == "fp8":  # the scales take the 256, clear of float16's subnormals
            values = _small_floats(values, 4, 3) * (1 / 256)
        else:
            values = values.to(tl.float32)
    else:
        words = words.reshape(CHUNKS, WARPS, 2, 2, 8, 4)
        values = _stored_floats(words, MATRIX, ARCHITECTURE).permute(1, 2, 4, 0, 3, 5, 6)
    return operand(values.reshape(TILES.m, TILES.k), TYPE, ARCHITECTURE)


@triton.jit
def _per_value(per_pair: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """[pairs, groups, half] spread over [m, k]."""
    ROWS: tl.constexpr = TILES.m
    GROUPS: tl.constexpr = per_pair.shape[1]
    GROUP_SIZE: tl.constexpr = TILES.k // GROUPS
    per_row = per_pair.reshape(ROWS // 16, 8, GROUPS, 2).permute(0, 3, 1, 2)
    spread = per_row.reshape(ROWS, GROUPS, 1).broadcast_to(ROWS, GROUPS, GROUP_SIZE)
    return spread.reshape(ROWS, TILES.k)


@triton.jit
def _load_byte_pairs(at: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """Loads whole words, because narrower loads are left out of the pipeline."""
    words = tl.load(at + entry // 2) >> entry % 2 * 16
    return tl.join(words & 255, words >> 8 & 255)


@triton.jit
def _load_scales(
    scales_at: tl.tensor, entry: tl.tensor, MATRIX: tl.constexpr, ARCHITECTURE: tl.constexpr
) -> tl.tensor:
    """A last axis is added, for the two rows of a pair."""
    if MATRIX.float_type == "float32":
        words = tl.join(tl.load(scales_at + 2 * entry), tl.load(scales_at + 2 * entry + 1))
        scales = words.to(tl.float32, bitcast=True)
    elif MATRIX.float_type == "float8_e4m3fn":
        scales = _small_floats(_load_byte_pairs(scales_at, entry), 4, 3)
    elif MATRIX.float_type == "float8_e8m0fnu":
        scales = (_load_byte_pairs(scales_at, entry) << 23).to(tl.float32, bitcast=True)
    else:
        scales = _stored_floats(tl.load(scales_at + entry), MATRIX, ARCHITECTURE)
    return scales


@triton.jit
def load_row_scales(expert_at: tl.tensor, rows: tl.tensor, MATRIX: tl.constexpr) -> tl.tensor:
    """The global scale of each of these stored rows."""
    in_pairs = rows // 16 * 16 + rows % 8 * 2 + rows // 8 % 2
    words = tl.load(expert_at + (MATRIX.expert_size - MATRIX.m_tiles * 64) + in_pairs)
    return words.to(tl.float32, bitcast=True)


@triton.jit
def load_weights(
    m_tile_at: tl.tensor,
    first_column: tl.tensor,
    MATRIX: tl.constexpr,
    TILES: tl.constexpr,
    TYPE: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> tl.tensor:
    """The weights [m, k] that start at this M tile and column."""
    block_at, column = m_tile_at + first_column // 128 * MATRIX.block_size, first_column % 128
    values = _load_values(block_at, column, MATRIX, TILES, TYPE, ARCHITECTURE)
    if MATRIX.groups:
        GROUPS: tl.constexpr = max(1, MATRIX.groups * TILES.k // 128)
        pair = tl.arange(0, TILES.m // 2)[:, None]
        entry = pair % 32 * MATRIX.groups + column * MATRIX.groups // 128 + tl.arange(0, GROUPS)
        block_at += pair // 32 * (MATRIX.blocks * MATRIX.block_size)
        scales = _load_scales(block_at + MATRIX.scales_offset, entry, MATRIX, ARCHITECTURE)
        if MATRIX.element == "fp8":
            scales = scales.to(tl.float32) * 256

        SHIFT: tl.constexpr = 0 if MATRIX.bits == 8 else 1024 if tl.float16 == TYPE else 128
        if MATRIX.has_zeros:
            zeros = (_load_byte_pairs(block_at + MATRIX.zeros_offset, entry) + SHIFT).to(tl.float32)
            values -= _per_value(operand(zeros, TYPE, ARCHITECTURE), TILES)
        elif MATRIX.element == "int4" or MATRIX.element == "int8":
            values -= SHIFT + (1 << MATRIX.bits - 1)
        values *= _per_value(operand(scales, TYPE, ARCHITECTURE), TILES)
    return values


@triton.jit
def _of_rows(per_pair: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Each row's own, from its pair's [rows, 2]."""
    first, second = per_pair.split()
    return tl.where(row // 8 % 2 == 0, first, second)


@triton.jit
def _nibbles(
    block_at: tl.tensor, row: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    """[rows, COUNT] 4-bit codes from column FIRST on, in the order of 8-bit activations."""
    step, lane = tl.arange(0, COUNT // 4) // 4 + FIRST // 16, tl.arange(0, COUNT // 4) % 4
    words_at = block_at + row % 64 // 16 * 128 + row % 8 * 16
    words = tl.load(words_at[:, None] + (step // 4 * 512 + lane * 4 + step % 4)[None, :])
    words >>= (row // 8 % 2 * 4)[:, None]
    codes = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)) & 15
    return codes.reshape(row.shape[0], COUNT)


@triton.jit
def multiply_codes(
    block_at: tl.tensor,
    x: tl.tensor,
    GROUP: tl.constexpr,
    MATRIX: tl.constexpr,
    TILES: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> tl.tensor:
    """One of a block's groups times 8-bit x [its columns, n]. Only the sums are dequantized."""
    row, k = tl.arange(0, TILES.m), tl.arange(0, 128)
    block_at += row // 64 * (MATRIX.blocks * MATRIX.block_size)
    entry = (row % 64 // 16 * 8 + row % 8) * MATRIX.groups + GROUP
    zeros = tl.full([TILES.m], 1 << MATRIX.bits - 1, tl.int32)
    if MATRIX.has_zeros:
        zeros = _of_rows(_load_byte_pairs(block_at + MATRIX.zeros_offset, entry), row)
    if MATRIX.bits == 4:
        codes = _nibbles(block_at, row, GROUP * x.shape[0], x.shape[0])
        values = _small_floats(codes, 2, 1) if MATRIX.element == "fp4" else codes - zeros[:, None]
        if x.dtype == tl.int8:
            sums = tl.dot(values.to(tl.int8), x, out_dtype=tl.int32)
        else:
            sums = tl.dot(values.to(tl.float32).to(x.dtype), x)
    else:
        codes_at = block_at.to(tl.pointer_type(x.dtype)) + row % 64 // 8 * 256 + row % 8 * 16
        codes = tl.load(codes_at[:, None] + (k // 32 * 2048 + k // 16 % 2 * 128 + k % 16)[None, :])
        if MATRIX.element == "fp8":
            sums = tl.dot(codes, x)
        else:
            sums = tl.dot(codes ^ -128, x, out_dtype=tl.int32)
            if MATRIX.has_zeros:
                sums -= (zeros - 128)[:, None] * tl.sum(x.to(tl.int32), 0)[None, :]
    scales = _load_scales(block_at + MATRIX.scales_offset, entry, MATRIX, ARCHITECTURE)
    return sums.to(tl.float32) * _of_rows(scales.to(tl.float32), row)[:, None]
