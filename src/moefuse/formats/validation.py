"""Checks the parts of a `QuantizedWeight`, and brings each into its one spelling."""

import math
from typing import Any

import numpy
import torch
from torch import Tensor

from moefuse.formats.format import (
    BYTE_SCALES,
    ELEMENT_BITS,
    FLOAT_ELEMENTS,
    INTEGER_ELEMENTS,
    SMALL_FLOAT_ELEMENTS,
)
from moefuse.spec import check_choice

_CODE_TYPES = {"fp8": ("float8_e4m3fn", "uint8"), "fp4": ("uint8",)}


def type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def normalized(given: Any) -> dict[str, Any]:
    """The fields that replace those of a weight as its user gave them."""
    element = given.element
    check_choice("element", element, INTEGER_ELEMENTS + SMALL_FLOAT_ELEMENTS)
    _check_tensors(given)
    scales = _scales(given.scales.detach(), element)
    group_size = _group_size(given.group_size, given.codes.shape[-1], type_name(scales))
    _check_groups(given, group_size)
    signed = given.codes.dtype == torch.int8
    return {
        "codes": _codes("codes", given.codes, element, signed),
        "scales": scales,
        "zeros": None if given.zeros is None else _codes("zeros", given.zeros, element, signed),
        "group_size": group_size,
        "g_idx": _g_idx(given.g_idx, given.codes, group_size),
        "global_scale": _global_scale(given.global_scale, given.codes, element),
    }


def _check_tensors(given: Any) -> None:
    for name in "codes", "scales", "zeros", "g_idx":
        tensor = getattr(given, name)
        if tensor is None and name in ("zeros", "g_idx"):
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.device != given.codes.device:
            raise ValueError(f"{name} is on {tensor.device}, but codes is on {given.codes.device}")
        if name in ("zeros", "g_idx") and tensor.is_floating_point():
            raise TypeError(f"{name} must be integers, not {tensor.dtype}")
    types = _CODE_TYPES.get(given.element, ("uint8", "int8"))
    if type_name(given.codes) not in types:
        choices = " or ".join(types)
        raise TypeError(f"codes must be {choices}, one code a byte, not {given.codes.dtype}")
    if given.codes.ndim not in (2, 3) or 0 in given.codes.shape:
        raise ValueError(f"codes must be [out, in] or [E, out, in], not {list(given.codes.shape)}")
    if given.zeros is not None and given.element not in INTEGER_ELEMENTS:
        raise ValueError(f"{given.element} has no zero points; leave zeros out")


def _holds_nan(codes: Tensor) -> bool:
    """For E4M3 as bytes. Kernels decode it by moving bits, which would turn NaN into 480."""
    return bool(codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F)


def _scales(scales: Tensor, element: str) -> Tensor:
    if element != "fp4":
        if type_name(scales) not in FLOAT_ELEMENTS:
            raise TypeError(f"scales must be float16, bfloat16 or float32, not {scales.dtype}")
        finite = not scales.numel() or all(map(math.isfinite, scales.aminmax()))
    else:
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        if type_name(scales) not in BYTE_SCALES:
            raise TypeError(
                "fp4 takes float8_e4m3fn scales (NVFP4), or exponents as uint8 or float8_e8m0fnu "
                f"(MXFP4), not {scales.dtype}"
            )
        raw, exponents = scales.view(torch.uint8), scales.dtype == torch.float8_e8m0fnu
        finite = not raw.numel() or not (bool(raw.max() == 0xFF) if exponents else _holds_nan(raw))
    if not finite:
        raise ValueError("scales must be finite, but holds NaN or infinity")
    return scales


def _group_size(group_size: int | None, columns: int, scale_type: str) -> int | None:
    if scale_type in BYTE_SCALES:
        if group_size != (needed := BYTE_SCALES[scale_type]):
            raise ValueError(f"{scale_type} scales need group_size={needed}, not {group_size}")
        return needed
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


def _check_groups(given: Any, group_size: int | None) -> None:
    *leading, columns = given.codes.shape
    group_size = group_size or columns
    expected = [*leading, -(-columns // group_size)]
    for name, tensor in ("scales", given.scales), ("zeros", given.zeros):
        if tensor is not None and list(tensor.shape) != expected:
            raise ValueError(
                f"{name} must be {expected} for codes {list(given.codes.shape)} in groups of "
                f"{group_size}, not {list(tensor.shape)}"
            )


def _codes(name: str, values: Tensor, element: str, signed: bool) -> Tensor:
    """As unsigned bytes."""
    if element == "fp8":
        codes = values.detach().view(torch.uint8)
        if _holds_nan(codes):
            raise ValueError("codes must be finite, but holds NaN")
        return codes
    levels = 1 << ELEMENT_BITS[element]
    lowest = -levels // 2 if signed else 0
    least, most = (int(value) for value in values.aminmax())
    if least < lowest or most >= lowest + levels:
        raise ValueError(
            f"{name} must lie in {lowest}..{lowest + levels - 1}, but spans {least}..{most}"
        )
    unsigned = values.to(torch.uint8)
    return unsigned + -lowest if lowest else unsigned  # wraps as two's complement does


def _g_idx(g_idx: Tensor | None, codes: Tensor, group_size: int | None) -> Tensor | None:
    """int32 [..., 1, in], or None where the groups are in order."""
    if g_idx is None:
        return None
    *experts, _, columns = codes.shape
    if g_idx.shape not in ((columns,), (*experts, columns), (*experts, 1, columns)):
        raise ValueError(
            f"g_idx must be {[*experts, columns]}, a group for each input, not {list(g_idx.shape)}"
        )
    g_idx = g_idx.reshape(-1, 1, columns) if experts else g_idx.reshape(1, columns)
    size, groups = group_size or columns, g_idx.cpu().numpy()  # NumPy is quicker at so few values
    in_order, last = numpy.arange(columns) // size, (columns - 1) // size
    if (groups == in_order).all():
        return None
    if groups.min() < 0 or groups.max() > last:
        raise ValueError(f"g_idx must lie in 0..{last}, but spans {groups.min()}..{groups.max()}")
    if (numpy.sort(groups.astype(numpy.int32)) != in_order).any():
        raise ValueError(f"g_idx must give {group_size} inputs to each group but the last")
    return g_idx.int().expand(*experts, 1, columns)


def _global_scale(scale: Tensor | float | None, codes: Tensor, element: str) -> Tensor | None:
    """float32 [..., out, 1]."""
    if scale is None:
        return None
    if element != "fp4":
        raise ValueError(f"{element} takes no global_scale; multiply it into scales")
    if not isinstance(scale, (Tensor, int, float)):
        raise TypeError(f"global_scale must be a tensor or a number, not {type(scale).__name__}")
    scale = torch.as_tensor(scale).detach().to(codes.device, torch.float32)
    shape = *codes.shape[:-1], 1
    if scale.numel() == 1:
        scale = scale.reshape(())
    elif codes.ndim == 3 and scale.shape in (shape[:1], (shape[0], 1)):
        scale = scale.reshape(-1, 1, 1)
    elif scale.shape != shape:
        raise ValueError(
            f"global_scale must be one number, one for each expert, or {list(shape)}, "
            f"not {list(scale.shape)}"
        )
    if not bool(scale.isfinite().all()):
        raise ValueError("global_scale must be finite, but holds NaN or infinity")
    return scale.expand(shape)
