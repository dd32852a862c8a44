"""What the readers share: checks on a layer's tensors, and unpacking of 32-bit words."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from moefuse.checkpoints.config import Quantization
from moefuse.formats import QuantizedWeight

Tensors = Mapping[str, Tensor]
Shape = tuple[int, int]

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
WORDS = (torch.int32,)


class BadTensor(Exception):
    def __init__(self, part: str, problem: str) -> None:
        super().__init__(f"{part} {problem}")


def check_shape(part: str, shape: Sequence[int], expected: Sequence[int]) -> None:
    if list(shape) != list(expected):
        raise BadTensor(part, f"must have the shape {list(expected)}, not {list(shape)}")


def take(
    tensors: Tensors, part: str, dtypes: Sequence[torch.dtype], shape: Sequence[int] | None = None
) -> Tensor:
    """`shape` is one layer's. Without it, any matrix will do."""
    if part not in tensors:
        raise BadTensor(part, "is missing from the checkpoint")
    tensor = tensors[part]
    if tensor.dtype not in dtypes:
        raise BadTensor(part, f"must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    if shape is not None:
        check_shape(part, tensor.shape[1:], shape)
    elif tensor.ndim != 3:
        raise BadTensor(part, f"must be a matrix, but has the shape {list(tensor.shape[1:])}")
    return tensor


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def infer_bits(part: str, words: int, count: int) -> int:
    """The width of a code, given that `count` of them fill `words`. A misfit counts as 4 bits."""
    bits = next((bits for bits in (4, 8, 2, 3) if words_for(count, bits) == words), 4)
    if bits < 4:
        raise BadTensor(part, f"holds {bits}-bit codes, which are not supported yet (only 4 and 8)")
    return bits


def infer_group_size(part: str, groups: int, columns: int, config: Quantization) -> int:
    if groups == 1:
        return columns
    fitting = [size for size in config.group_sizes if -(-columns // size) == groups]
    if len(fitting) == 1:
        return fitting[0]
    if groups == 0 or columns % groups:
        raise BadTensor(part, f"has {groups} groups, which do not fit {columns} inputs")
    return columns // groups


def unpack_words(words: Tensor, bits: int, count: int) -> Tensor:
    """One byte for each of the first `count` fields along the last axis, lowest bits first."""
    fields = words.contiguous().flatten().view(torch.uint8)
    if bits == 4:  # widen each byte to two, so that every step is a contiguous pass
        pairs = fields.to(torch.int16)
        fields = pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    return fields.view(*words.shape[:-1], -1)[..., :count].contiguous()


def check_column_order(tensors: Tensors, part: str, columns: int, group_size: int) -> None:
    if part not in tensors:
        return
    order = take(tensors, part, (torch.int32, torch.int64), (columns,))
    in_order = torch.arange(columns, device=order.device) // group_size
    if (order != in_order).any():
        if order.min() < 0 or order.max() > in_order[-1]:
            raise BadTensor(part, f"names groups outside 0..{int(in_order[-1])}")
        raise BadTensor(part, "is shuffled (act-order), which is not supported yet")


def finish(
    scales_part: str,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    group_size: int,
) -> QuantizedWeight:
    try:
        return QuantizedWeight(
            codes, scales.contiguous(), element=f"int{bits}", group_size=group_size, zeros=zeros
        )
    except ValueError as error:  # shapes are checked and codes cannot be out of range
        raise BadTensor(scales_part, f"cannot be used: {error}") from None
