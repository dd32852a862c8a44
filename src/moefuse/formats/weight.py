"""The neutral form of a weight: a float tensor, or codes with their scales and zero points."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from moefuse.spec import check_choice

INTEGER_ELEMENTS = ("int4", "int8")
FLOAT_ELEMENTS = ("float16", "bfloat16", "float32")
ELEMENT_BITS = {"int4": 4, "int8": 8, "float16": 16, "bfloat16": 16, "float32": 32}


@dataclass(frozen=True)
class Format:
    """How a weight's values are stored. Weights of one format can share a kernel launch."""

    element: str
    group_size: int | None = None  # None: a whole row
    scale_type: str | None = None  # None: float elements, which have no scales
    has_zeros: bool = False

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.element]

    @property
    def is_integer(self) -> bool:
        return self.element in INTEGER_ELEMENTS

    def __str__(self) -> str:
        if not self.is_integer:
            return self.element
        groups = f"groups of {self.group_size}" if self.group_size else "whole rows"
        zeros = "zero points" if self.has_zeros else "symmetric"
        return f"{self.element} ({groups}, {zeros}, {self.scale_type} scales)"


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix [out, in], or a stack [E, out, in], whose values are `(codes - zeros) * scales`.

    `codes` holds one code per byte. As uint8 they run from 0, and `zeros=None` means the middle
    code (8 or 128). As int8 they are signed, and `zeros=None` means 0. `scales` and `zeros` have
    one column for each `group_size` inputs; the last group may be short. `group_size` is 32, 64, a
    multiple of 128, or None (also -1) for whole rows.
    """

    codes: Tensor
    scales: Tensor
    _: KW_ONLY
    element: str = "int4"
    group_size: int | None = 128
    zeros: Tensor | None = None
    g_idx: Tensor | None = None
    global_scale: Tensor | None = None

    def __post_init__(self) -> None:
        check_choice("element", self.element, INTEGER_ELEMENTS)
        _check_types(self)
        group_size = _normal_group_size(self.group_size, self.codes.shape[-1])
        _check_groups(self, group_size)
        levels = 1 << ELEMENT_BITS[self.element]
        lowest = -levels // 2 if self.codes.dtype == torch.int8 else 0
        # From here on there is one spelling: unsigned bytes, and no column order.
        _assign(
            self,
            codes=_unsigned("codes", self.codes, lowest, levels),
            scales=self.scales.detach(),
            zeros=None if self.zeros is None else _unsigned("zeros", self.zeros, lowest, levels),
            group_size=group_size,
            g_idx=None,
        )


Weight = QuantizedWeight | Tensor


def _assign(weight: QuantizedWeight, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(weight, name, value)


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _check_types(weight: QuantizedWeight) -> None:
    given = {"codes": weight.codes, "scales": weight.scales}
    if weight.zeros is not None:
        given["zeros"] = weight.zeros
    for name, tensor in given.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.device != weight.codes.device:
            raise ValueError(f"{name} is on {tensor.device}, but codes is on {weight.codes.device}")
    if weight.codes.dtype not in (torch.uint8, torch.int8):
        raise TypeError(f"codes must be uint8 or int8, one code a byte, not {weight.codes.dtype}")
    if weight.codes.ndim not in (2, 3) or 0 in weight.codes.shape:
        raise ValueError(f"codes must be [out, in] or [E, out, in], not {list(weight.codes.shape)}")
    if _type_name(weight.scales) not in FLOAT_ELEMENTS:
        raise TypeError(f"scales must be float16, bfloat16 or float32, not {weight.scales.dtype}")
    if weight.zeros is not None and weight.zeros.is_floating_point():
        raise TypeError(f"zeros must be integers, not {weight.zeros.dtype}")
    if weight.global_scale is not None:
        raise ValueError(f"{weight.element} takes no global_scale; multiply it into scales")


def _normal_group_size(group_size: int | None, columns: int) -> int | None:
    if group_size is None or group_size == -1:
        return None
    if not isinstance(group_size, int):
        raise TypeError(f"group_size must be an int or None, not {type(group_size).__name__}")
    if group_size >= columns:
        return None
    if group_size in (32, 64) or (group_size > 0 and group_size % 128 == 0):
        return group_size
    raise ValueError(
        f"group_size must be 32, 64, a multiple of 128, or None for whole rows, not {group_size}"
    )


def _check_groups(weight: QuantizedWeight, group_size: int | None) -> None:
    *leading, columns = weight.codes.shape
    group_size = group_size or columns
    expected = [*leading, -(-columns // group_size)]
    for name, tensor in ("scales", weight.scales), ("zeros", weight.zeros):
        if tensor is not None and list(tensor.shape) != expected:
            raise ValueError(
                f"{name} must be {expected} for codes {list(weight.codes.shape)} in groups of "
                f"{group_size}, not {list(tensor.shape)}"
            )
    if not weight.scales.isfinite().all():
        raise ValueError("scales must be finite, but holds NaN or infinity")
    if weight.g_idx is not None:
        if not isinstance(weight.g_idx, Tensor) or weight.g_idx.shape[-1:] != (columns,):
            raise ValueError(f"g_idx must be a tensor with one entry for each of {columns} inputs")
        in_order = torch.arange(columns, device=weight.g_idx.device) // group_size
        if (weight.g_idx != in_order).any():
            raise ValueError("g_idx is shuffled (act-order), which is not supported yet")


def _unsigned(name: str, values: Tensor, lowest: int, levels: int) -> Tensor:
    least, most = (int(value) for value in values.aminmax())
    if least < lowest or most >= lowest + levels:
        raise ValueError(
            f"{name} must lie in {lowest}..{lowest + levels - 1}, but spans {least}..{most}"
        )
    unsigned = values.to(torch.uint8)
    return unsigned + -lowest if lowest else unsigned  # wraps as two's complement does


def values_of(weight: Weight) -> Tensor:
    """The tensor with one entry for each value: the codes, or the float weight itself."""
    return weight if isinstance(weight, Tensor) else weight.codes


def shape_of(weight: Weight) -> tuple[int, ...]:
    return tuple(values_of(weight).shape)


def format_of(weight: Weight) -> Format:
    if isinstance(weight, QuantizedWeight):
        has_zeros = weight.zeros is not None
        return Format(weight.element, weight.group_size, _type_name(weight.scales), has_zeros)
    if _type_name(weight) not in FLOAT_ELEMENTS:
        raise TypeError(f"a dense weight must be float16, bfloat16 or float32, not {weight.dtype}")
    return Format(_type_name(weight))


def assemble(
    format: Format, codes: Tensor, scales: Tensor, zeros: Tensor | None
) -> QuantizedWeight:
    """A weight from parts that are known to be valid, with any number of leading axes."""
    weight = object.__new__(QuantizedWeight)
    _assign(weight, codes=codes, scales=scales, zeros=zeros, g_idx=None, global_scale=None)
    _assign(weight, element=format.element, group_size=format.group_size)
    return weight


def derive(weight: QuantizedWeight, **fields: object) -> QuantizedWeight:
    """`dataclasses.replace` for changes that keep a weight valid, without another pass over it."""
    derived = copy.copy(weight)
    _assign(derived, **fields)
    return derived


def map_tensors(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    """Move a weight, or index its experts or rows. `change` must leave the last axis alone."""
    if isinstance(weight, Tensor):
        return change(weight)
    zeros = None if weight.zeros is None else change(weight.zeros)
    return derive(weight, codes=change(weight.codes), scales=change(weight.scales), zeros=zeros)


def stack(weights: Sequence[Weight], dim: int = 0) -> Weight:
    """`torch.stack` for weights of one format and shape."""
    kinds = {f"{format_of(weight)} {list(shape_of(weight))}" for weight in weights}
    if len(kinds) > 1:
        raise ValueError(f"mixing {' and '.join(sorted(kinds))} is not supported yet")
    first = weights[0]
    if isinstance(first, Tensor):
        return torch.stack([values_of(weight) for weight in weights], dim)
    names = ["codes", "scales"] if first.zeros is None else ["codes", "scales", "zeros"]
    parts = {name: torch.stack([getattr(each, name) for each in weights], dim) for name in names}
    return derive(first, **parts)


def dequantize(weight: Weight) -> Tensor:
    """The weight's values in float32."""
    if isinstance(weight, Tensor):
        return weight.float()
    columns = weight.codes.shape[-1]

    def per_column(per_group: Tensor) -> Tensor:
        return per_group.float().repeat_interleave(weight.group_size or columns, -1)[..., :columns]

    middle = 1 << (ELEMENT_BITS[weight.element] - 1)
    zeros = middle if weight.zeros is None else per_column(weight.zeros)
    return (weight.codes.float() - zeros) * per_column(weight.scales)
