"""What latent attention does around its cache: a norm, a rotation, a product for each head."""

import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.decoder import Norm
from moefuse.backends.gpu.triton.backend import launch
from moefuse.backends.gpu.triton.targets import follow_previous_kernel, operand, store_rounded

_ROWS = 16  # the smallest MMA
_TILE_VALUES = 16384  # of a head's matrix, which a program holds in registers


@triton.jit
def _turned(at: tl.tensor, real: tl.tensor, angles: tl.tuple, DISTANCE: tl.constexpr) -> tl.tuple:
    first = tl.load(at, real, 0.0).to(tl.float32)
    second = tl.load(at + DISTANCE, real, 0.0).to(tl.float32)
    return first * angles[0] - second * angles[1], second * angles[0] + first * angles[1]


@triton.jit
def _prepare_kernel(
    queries_at: tl.tensor,
    latents_at: tl.tensor,
    strides: tl.tuple,
    angles_at: tl.tensor,
    gain_at: tl.tensor,
    epsilon: tl.float32,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """The rotary key goes with the queries, as one more head."""
    DISTANCE: tl.constexpr = 1 if INTERLEAVED else PAIRS
    token = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, triton.next_power_of_2(PAIRS))[None, :]
    head = tl.arange(0, triton.next_power_of_2(HEADS + 1))[:, None]
    column = tl.arange(0, triton.next_power_of_2(RANK))
    gain = tl.load(gain_at + column, column < RANK, 0.0).to(tl.float32)
    follow_previous_kernel(ARCHITECTURE)

    angles_at += (token * PAIRS + pair) * 2
    angles = tl.load(angles_at, pair < PAIRS, 0.0), tl.load(angles_at + 1, pair < PAIRS, 0.0)
    latents_at += token * strides[2]
    at = tl.where(
        head < HEADS, queries_at + token * strides[0] + head * strides[1], latents_at + RANK
    )
    at, real = at + pair * (2 if INTERLEAVED else 1), (head <= HEADS) & (pair < PAIRS)
    first, second = _turned(at, real, angles, DISTANCE)
    latent = tl.load(latents_at + column, column < RANK, 0.0).to(tl.float32)
    latent *= tl.rsqrt(tl.sum(latent * latent) / RANK + epsilon) * gain
    tl.debug_barrier()  # several threads may have read a value that one of them now replaces
    store_rounded(at, first, real, ARCHITECTURE)
    store_rounded(at + DISTANCE, second, real, ARCHITECTURE)
    store_rounded(latents_at + column, latent, column < RANK, ARCHITECTURE)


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
    follow_previous_kernel(ARCHITECTURE)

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


def prepare_latents(
    queries: Tensor, latents: Tensor, norm: Norm, angles: Tensor, is_interleaved: bool
) -> None:
    """In place. `queries` are the rotary parts [T, heads, n], and `latents` [T, rank + n] end in
    the rotary key. `angles` are as in `Rotary`."""
    _, heads, width = queries.shape
    launch(
        _prepare_kernel,
        (len(queries),),
        *(queries, latents, (*queries.stride()[:2], latents.stride(0))),
        *(angles, norm.gain, float(norm.epsilon)),
        *(heads, latents.shape[1] - width, width // 2, is_interleaved),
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
