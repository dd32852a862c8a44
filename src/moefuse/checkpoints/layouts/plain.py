"""Unquantized weights: `weight` [out, in]."""

from torch import Tensor

from moefuse.checkpoints.layouts.parts import FLOATS, BadTensor, Shape, Tensors, check_shape

PARTS = ("weight",)


def read(tensors: Tensors, shape: Shape) -> Tensor:
    if "weight" not in tensors:
        raise BadTensor("weight", "is missing from the checkpoint")
    weight = checked("weight", tensors["weight"])
    check_shape("weight", weight.shape[1:], shape)
    return weight


def checked(part: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in FLOATS:
        raise BadTensor(part, f"is stored as {tensor.dtype}, which is not supported yet")
    return tensor
