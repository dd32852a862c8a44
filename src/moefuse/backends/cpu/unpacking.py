"""The core's versions of some passes over a checkpoint's codes; see csrc/gemm/unpacking.h."""

import torch
from torch import Tensor

from moefuse.backends.cpu.core import _core


def nibbles_along_rows(words: Tensor) -> Tensor:
    """[..., in / 8, out] to [..., out, in]."""
    *leading, height, rows = words.shape
    codes = words.new_empty((*leading, rows, 8 * height), dtype=torch.uint8)
    _core.nibbles_along_rows(words.contiguous(), height, rows, codes)
    return codes


def nibbles_across_rows(words: Tensor) -> Tensor:
    """[..., in, out / 8], in AWQ's order, to [..., out, in]."""
    *leading, columns, width = words.shape
    codes = words.new_empty((*leading, 8 * width, columns), dtype=torch.uint8)
    _core.nibbles_across_rows(words.contiguous(), columns, width, codes)
    return codes


def unfold_zeros(words: Tensor, group_size: int) -> tuple[Tensor, Tensor] | None:
    """[..., in * 5 / 32] to 4-bit codes [..., in] and zero points, unless they need five bits."""
    *leading, width = words.shape
    columns = width * 32 // 5
    codes = words.new_empty((*leading, columns), dtype=torch.uint8)
    zeros = codes.new_empty((*leading, columns // group_size))
    fits = _core.unfold_zeros(words.contiguous(), group_size, codes, zeros)
    return (codes, zeros) if fits else None


def take_columns(codes: Tensor, order: Tensor) -> Tensor:
    """Of bytes [..., out, in], in an order [..., 1, in]."""
    taken, columns = codes.new_empty(codes.shape), codes.shape[-1]
    orders = order.int().expand(*codes.shape[:-2], 1, columns)
    _core.take_columns(codes.contiguous(), orders.contiguous(), columns, taken)
    return taken
