"""Latent attention's products for each head: a token's to the latent and back, and a context's."""

import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.attention import PAGE, PagedLayer
from moefuse.backends.gpu.triton.backend import launch
from moefuse.backends.gpu.triton.targets import (
    follow_and_overlap,
    follow_previous_kernel,
    operand,
    store_rounded,
)

_ROWS = 16  # the smallest MMA
# Of a head's matrix, for one program. With more loads in a thread, ptxas makes them take turns.
_TILE_VALUES = 8192
_EXPANSION_TILE = 128  # tokens, and columns


@triton.jit(do_not_specialize=["tokens"])
def _by_head_kernel(
    x_at: tl.tensor,
    matrices_at: tl.tensor,
    out_at: tl.tensor,
    strides: tl.tuple,
    tokens: tl.int32,
    K: tl.constexpr,
    N: tl.constexpr,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    TYPE: tl.constexpr = x_at.dtype.element_ty
    PADDED: tl.constexpr = max(ROWS, triton.next_power_of_2(K))
    head, depth = tl.program_id(0), tl.arange(0, PADDED)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    matrices_at += head * strides[2] + depth[:, None] * strides[3] + column * strides[4]
    matrix = tl.load(matrices_at, (depth[:, None] < K) & (column < N), 0.0)
    follow_and_overlap(ARCHITECTURE)

    token = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[:, None]
    x_at += token * strides[0] + head * strides[1]
    out_at += (token * tl.num_programs(0) + head) * (KEPT + N)
    x = tl.load(x_at + depth[None, :], (token < tokens) & (depth[None, :] < K), 0.0)
    product = tl.dot(operand(x, TYPE, ARCHITECTURE), operand(matrix, TYPE, ARCHITECTURE))
    store_rounded(out_at + KEPT + column, product, (token < tokens) & (column < N), ARCHITECTURE)
    if KEPT:
        kept = tl.arange(0, triton.next_power_of_2(KEPT))[None, :]
        real = (token < tokens) & (kept < tl.where(tl.program_id(1) == 0, KEPT, 0))
        tl.store(out_at + kept, tl.load(x_at + K + kept, real), real)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["pages_at"])
def _expand_kernel(
    pages_at: tl.tensor,
    rotary_at: tl.tensor,
    latents_at: tl.tensor,
    matrices_at: tl.tensor,
    keys_at: tl.tensor,
    values_at: tl.tensor,
    tokens: tl.int32,
    ROTARY: tl.constexpr,
    RANK: tl.constexpr,
    PLAIN: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PAGE: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """A tile of one head's product, whose WIDTH columns are its plain key and then its value."""
    TYPE: tl.constexpr = keys_at.dtype.element_ty
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    head, first = tl.program_id(0) // TILES, tl.program_id(0) % TILES * TILE
    token = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    column, real = first + tl.arange(0, TILE)[None, :], token < tokens
    slot = tl.load(pages_at + token // PAGE, real, 0).to(tl.int64) * PAGE + token % PAGE
    follow_previous_kernel(ARCHITECTURE)

    matrices_at += (head * WIDTH + column) * RANK
    product = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, RANK, 64):
        depth = start + tl.arange(0, 64)
        latents = tl.load(latents_at + slot * RANK + depth[None, :], depth[None, :] < RANK, 0.0)
        inside = (depth[:, None] < RANK) & (column < WIDTH)
        matrix = operand(tl.load(matrices_at + depth[:, None], inside, 0.0), TYPE, ARCHITECTURE)
        product = tl.dot(operand(latents, TYPE, ARCHITECTURE), matrix, product)
    row = head.to(tl.int64) * tokens + token
    keys_at += row * (PLAIN + ROTARY)
    values_at += row * (WIDTH - PLAIN) - PLAIN
    store_rounded(keys_at + column, product, real & (column < PLAIN), ARCHITECTURE)
    is_value = (column >= PLAIN) & (column < WIDTH)
    store_rounded(values_at + column, product, real & is_value, ARCHITECTURE)
    if first == 0:
        pair = tl.arange(0, triton.next_power_of_2(ROTARY))[None, :]
        rotary = tl.load(rotary_at + slot * ROTARY + pair, pair < ROTARY)
        tl.store(keys_at + PLAIN + pair, rotary, real & (pair < ROTARY))


def expand(layer: PagedLayer, pages: Tensor, matrices: Tensor, out: PagedLayer) -> None:
    (heads, width, rank), (_, tokens, value_width) = matrices.shape, out.values.shape
    launch(
        _expand_kernel,
        (heads * triton.cdiv(width, _EXPANSION_TILE), triton.cdiv(tokens, _EXPANSION_TILE)),
        *(pages, layer.keys, layer.values, matrices, out.keys, out.values, tokens),
        *(layer.keys.shape[2], rank, width - value_width, width, _EXPANSION_TILE, PAGE),
        num_warps=8,
    )


def by_head(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    tokens, (heads, depth, width) = len(x), matrices.shape
    columns = min(64, max(_ROWS, _TILE_VALUES // triton.next_power_of_2(depth)))
    launch(
        _by_head_kernel,
        (heads, triton.cdiv(width, columns), triton.cdiv(tokens, _ROWS)),
        *(x, matrices, out, (*x.stride()[:2], *matrices.stride()), tokens),
        *(depth, width, x.shape[2] - depth, _ROWS, columns),
    )
