"""Host memory that the GPU's kernels can reach, and their launch."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse.backends import Bank, Packed
from moefuse.backends.cpu.huge_pages import HUGE_PAGE, empty_bytes
from moefuse.backends.gpu.triton.backend import target_of
from moefuse.layers.banks import map_matrices
from moefuse.layers.mapping import mapped


class Shared(NamedTuple):
    """The same memory, as each side sees it. Under Triton's interpreter, both are the host."""

    on_host: Tensor
    on_device: Tensor


def share(tensor: Tensor, device: torch.device) -> Shared:
    """In place if it has a mapping of its own; what malloc gave may share pages, and is copied."""
    if device.type == "cpu":
        return Shared(tensor, tensor)
    if tensor.nbytes < HUGE_PAGE:
        tensor = tensor.pin_memory()
    elif tensor.data_ptr() % HUGE_PAGE:
        tensor = empty_bytes(1, tensor.nbytes).view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return Shared(tensor, mapped(tensor, device))


def share_bank(bank: Bank, device: torch.device) -> tuple[Bank, Bank]:
    """As the host sees it, and as the GPU does."""
    shared: Any = functools.cache(
        lambda each: (None, None) if each is None else share(each, device)
    )

    def seen_by(side: int, matrix: Packed) -> Packed:
        tensors = matrix.data, matrix.bias, matrix.order
        return Packed(matrix.layout, *(shared(each)[side] for each in tensors))

    on_host, on_device = (map_matrices(bank, functools.partial(seen_by, side)) for side in (0, 1))
    return on_host, on_device


def launch(
    kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any
) -> None:
    """Without PDL: the expert kernels load weights early, which here are still being written."""
    kernel[grid](*arguments, target_of(device).architecture, enable_fp_fusion=True, **options)
