"""The neutral form of a weight: a float tensor, or codes with their scales and zero points."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from moefuse.formats.format import ELEMENT_BITS, FLOAT_ELEMENTS, Format
from moefuse.formats.validation import normalized, type_name

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_PER_ROW = ("codes", "scales", "zeros", "global_scale")


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix [out, in], or a stack [E, out, in], whose values are `(codes - zeros) * scales`.

    `codes` holds one code per byte. `scales` and `zeros` have one column for each `group_size`
    inputs; the last group may be short. `group_size` is 32, 64, a multiple of 128, or None (also
    -1) for whole rows. `g_idx`, [in] or [E, in], names each input's group where they are shuffled.

    - "int4", "int8": as uint8, codes run from 0, and `zeros=None` means the middle code (8 or
      128). As int8 they are signed, and `zeros=None` means 0.
    - "fp8": codes are float8_e4m3fn.
    - "fp4": codes are E2M1, 0 to 15. Scales are float8_e4m3fn in groups of 16 (NVFP4) or uint8
      exponents in groups of 32 (MXFP4). `global_scale`, one or one for each expert, multiplies.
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
        _assign(self, **normalized(self))


Weight = QuantizedWeight | Tensor


def _assign(weight: QuantizedWeight, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(weight, name, value)


def _tensors(weight: QuantizedWeight, names: Sequence[str] = _PER_ROW) -> dict[str, Tensor]:
    return {name: tensor for name in names if (tensor := getattr(weight, name)) is not None}


def _bytewise(change: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Several of torch's CUDA kernels lack the one-byte float types."""
    if tensors[0].element_size() > 1:
        return change(*tensors)
    return change(*(tensor.view(torch.uint8) for tensor in tensors)).view(tensors[0].dtype)


def values_of(weight: Weight) -> Tensor:
    """The tensor with one entry for each value: the codes, or the float weight itself."""
    return weight if isinstance(weight, Tensor) else weight.codes


def shape_of(weight: Weight) -> tuple[int, ...]:
    return tuple(values_of(weight).shape)


def format_of(weight: Weight) -> Format:
    if isinstance(weight, QuantizedWeight):
        extras = weight.zeros is not None, weight.global_scale is not None
        return Format(weight.element, weight.group_size, type_name(weight.scales), *extras)
    if type_name(weight) not in FLOAT_ELEMENTS:
        raise TypeError(f"a dense weight must be float16, bfloat16 or float32, not {weight.dtype}")
    return Format(type_name(weight))


def has_block_scales(weight: Weight) -> bool:
    """Whether each run of 128 rows shares its FP8 scales, as in checkpoints with blocks."""
    if isinstance(weight, Tensor) or weight.element != "fp8":
        return False
    first_rows = torch.arange(weight.scales.shape[-2], device=weight.scales.device) // 128 * 128
    return torch.equal(weight.scales, weight.scales.index_select(-2, first_rows))


def assemble(
    format: Format,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    global_scale: Tensor | None = None,
) -> QuantizedWeight:
    """A weight from parts that are known to be valid, with any number of leading axes."""
    weight = object.__new__(QuantizedWeight)
    _assign(weight, codes=codes, scales=scales, zeros=zeros, g_idx=None, global_scale=global_scale)
    _assign(weight, element=format.element, group_size=format.group_size)
    return weight


def derive(weight: QuantizedWeight, **fields: object) -> QuantizedWeight:
    """`dataclasses.replace` for changes that keep a weight valid, without another pass over it."""
    derived = copy.copy(weight)
    _assign(derived, **fields)
    return derived


def map_tensors(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    """Index or reshape a weight's experts and rows. `change` must leave the last axis alone."""
    if isinstance(weight, Tensor):
        return change(weight)
    changed = {name: _bytewise(change, tensor) for name, tensor in _tensors(weight).items()}
    if weight.g_idx is not None:
        changed["g_idx"] = change(weight.g_idx.expand(weight.codes.shape))[..., :1, :]
    return derive(weight, **changed)


def to_device(weight: Weight, device: torch.device) -> Weight:
    if isinstance(weight, Tensor):
        return weight.detach().to(device)
    tensors = _tensors(weight, (*_PER_ROW, "g_idx"))
    return derive(weight, **{name: tensor.to(device) for name, tensor in tensors.items()})


def _groups_of_columns(weight: QuantizedWeight) -> Tensor:
    """`g_idx`, spelled out even where the groups are in order."""
    if weight.g_idx is not None:
        return weight.g_idx
    *leading, _, columns = weight.codes.shape
    in_order = torch.arange(columns, dtype=torch.int32, device=weight.codes.device)
    return (in_order // (weight.group_size or columns)).expand(*leading, 1, columns)


def stack(weights: Sequence[Weight], dim: int = 0) -> Weight:
    """`torch.stack` for weights of one format and shape."""
    kinds = {f"{format_of(weight)} {list(shape_of(weight))}" for weight in weights}
    if len(kinds) > 1:
        raise ValueError(f"cannot stack {' and '.join(sorted(kinds))}")
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return torch.stack([values_of(weight) for weight in weights], dim)
    parts = {
        name: _bytewise(
            lambda *same: torch.stack(same, dim), *(getattr(each, name) for each in quantized)
        )
        for name in _tensors(quantized[0])
    }
    if any(each.g_idx is not None for each in quantized):
        parts["g_idx"] = torch.stack([_groups_of_columns(each) for each in quantized], dim)
    return derive(quantized[0], **parts)


def _decoded(weight: QuantizedWeight) -> Tensor:
    if weight.element == "fp8":
        return weight.codes.view(torch.float8_e4m3fn).float()
    if weight.element == "fp4":
        magnitudes = torch.tensor(_FP4_MAGNITUDES, dtype=torch.float32, device=weight.codes.device)
        return torch.cat([magnitudes, -magnitudes])[weight.codes.int()]
    middle = 1 << (ELEMENT_BITS[weight.element] - 1)
    return weight.codes.float() - (middle if weight.zeros is None else 0)


def dequantize(weight: Weight) -> Tensor:
    """The weight's values in float32."""
    if isinstance(weight, Tensor):
        return weight.float()
    groups = _groups_of_columns(weight).long().expand(weight.codes.shape)
    values = _decoded(weight)
    if weight.zeros is not None:
        values -= weight.zeros.gather(-1, groups)
    values *= weight.scales.float().gather(-1, groups)
    return values if weight.global_scale is None else values * weight.global_scale
