"""Checks on tensor arguments. They read no values, so they never wait for a GPU."""

import torch
from torch import Tensor

from moefuse.ops import gradients

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int32, torch.int64)


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: tuple[int | str, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
) -> None:
    """A string in `shape` stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        choices = " or ".join(str(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must be {choices}, not {tensor.dtype}")
    actual = tensor.shape
    fits = len(actual) == len(shape)
    for axis, wanted in enumerate(shape):
        fits = fits and (type(wanted) is str or actual[axis] == wanted)
    if not fits:
        expected = ", ".join(str(size) for size in shape)
        raise ValueError(f"{name} must have the shape [{expected}], not {list(actual)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device}; move it there")


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    """Whether a call must go through `torch.library`, which costs more than a small kernel.

    Tracing needs the registered operation. So does autograd: the operation refuses to be
    differentiated, where a direct call would silently cut the graph.
    """
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or gradients.is_transformed()
    ):
        return True
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.requires_grad and torch.is_grad_enabled():
            return True
        if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
            return True
    return False
