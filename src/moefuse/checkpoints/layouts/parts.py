"""What the readers share: checks on a layer's tensors, and unpacking of 32-bit words."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse.checkpoints.quantization import Quantization
from moefuse.formats import QuantizedWeight

Tensors = Mapping[str, Tensor]
Shape = tuple[int, int]

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
WORDS = (torch.int32,)
EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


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


def one_of(tensors: Tensors, spellings: Sequence[str], usual: str) -> str:
    """The name under which a part is stored."""
    found = [part for part in spellings if part in tensors]
    if not found:
        raise BadTensor(usual, "is missing from the checkpoint")
    if len(found) > 1:
        raise BadTensor(found[0], f"and {found[1]} are both stored, and only one can apply")
    return found[0]


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def infer_bits(words: int, count: int) -> int:
    """The width of a code, given that `count` of them fill `words`. A misfit counts as 4 bits."""
    return next((bits for bits in (4, 8, 2, 3, 5) if words_for(count, bits) == words), 4)


def stated_bits(part: str, bits: int, config: Quantization) -> int:
    """Half of a tensor looks like codes of half the width, so the config has to allow `bits`."""
    stated = [rule.bits or bits for rule in config.rules]
    own = [rule.bits or bits for rule in config.own(config.rules)]
    read = (2, 3, 4, 5, 8) if config.layout == "compressed-tensors" else (2, 3, 4, 8)
    if unread := [each for each in own if each not in read]:
        raise BadTensor(part, f"may hold {unread[0]}-bit codes; only 2, 3, 4 and 8 bits are read")
    return bits if bits in stated or not stated else stated[0]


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
    # Each step widens the type and spreads the fields, so that it is one contiguous pass.
    if bits == 4:
        fields = _spread(fields.to(torch.int16), (4, 0x0F0F))
    elif bits == 2:
        fields = _spread(fields.to(torch.int32), (12, 0x000F000F), (6, 0x03030303))
    elif bits in (3, 5):  # so many bytes hold eight fields
        rows = fields.view(*words.shape[:-1], -1)
        runs = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % bits)).view(-1, bits)
        eights = torch.nn.functional.pad(runs, (0, 8 - bits)).view(torch.int64)
        high = torch.empty_like(eights)
        for half, places in (4, 1), (2, 0x0000000100000001), (1, 0x0001000100010001):
            torch.bitwise_and(eights, ((1 << half * bits) - 1) * places << half * bits, out=high)
            eights.add_(high, alpha=(1 << half * (8 - bits)) - 1)  # moves each upper half up
        fields = eights.view(torch.uint8)
    return fields.view(*words.shape[:-1], -1)[..., :count].contiguous()


def _spread(wide: Tensor, *steps: tuple[int, int]) -> Tensor:
    for shift, mask in steps:
        wide.bitwise_or_(wide << shift).bitwise_and_(mask)
    return wide.view(torch.uint8)


def column_groups(tensors: Tensors, part: str, columns: int, needed: bool) -> Tensor | None:
    if part not in tensors and not needed:
        return None
    return take(tensors, part, (torch.int32, torch.int64), (columns,))


def finish_integers(
    names: Mapping[str, str], codes: Tensor, scales: Tensor, bits: int, **fields: Any
) -> QuantizedWeight:
    """Codes of 2 or 3 bits become 4-bit ones with the same values."""
    if bits < 4 and fields["zeros"] is None:
        codes = codes + (8 - (1 << (bits - 1)))
    return finish(names, codes, scales, element=f"int{max(bits, 4)}", **fields)


def finish(
    names: Mapping[str, str], codes: Tensor, scales: Tensor, **fields: Any
) -> QuantizedWeight:
    """`names` gives the stored part behind a field of the weight, for an error to blame."""
    try:
        return QuantizedWeight(codes, scales.contiguous(), **fields)
    except ValueError as error:  # its message starts with the field
        part = names.get(str(error).partition(" ")[0], names["scales"])
        raise BadTensor(part, f"cannot be used: {error}") from None
