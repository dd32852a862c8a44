"""Rounding float weights to integer codes, without calibration data."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse.formats.weight import ELEMENT_BITS, QuantizedWeight


@dataclass(frozen=True)
class Scheme:
    element: str
    group_size: int | None  # None: whole rows
    symmetric: bool


# A bare name is a recommendation and may improve. A spelled-out one never changes.
_RECOMMENDED = {"int4": "int4-g64", "int8": "int8-g128-sym"}
_SPELLED_OUT = re.compile(r"(int4|int8)-(?:g(32|64|128)|row)(-sym)?")


def parse_scheme(name: str) -> Scheme:
    if not isinstance(name, str):
        raise TypeError(f"quantize must be a string such as 'int4', not {type(name).__name__}")
    match = _SPELLED_OUT.fullmatch(_RECOMMENDED.get(name, name))
    if match is None:
        raise ValueError(
            f"quantize must be 'int4' or 'int8', optionally followed by -g32, -g64, -g128 or -row "
            f"and then by -sym, not {name!r}"
        )
    element, group_size, symmetric = match.groups()
    return Scheme(element, int(group_size) if group_size else None, symmetric is not None)


def quantize(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    """Round each group of a [..., out, in] weight to the nearest of evenly spaced levels."""
    columns = weight.shape[-1]
    group_size = min(scheme.group_size or columns, columns)
    groups = weight.detach().to(torch.float32, copy=True)
    if columns % group_size:
        groups = torch.nn.functional.pad(groups, (0, -columns % group_size))
    groups = groups.unflatten(-1, (-1, group_size))
    # The range takes in zero, so that the zero point is itself a code.
    low = groups.amin(-1, keepdim=True).clamp_(max=0)
    high = groups.amax(-1, keepdim=True).clamp_(min=0)
    if not (high - low).isfinite().all():
        raise ValueError("a weight that holds NaN or infinity cannot be quantized")

    top = (1 << ELEMENT_BITS[scheme.element]) - 1
    steps = torch.maximum(-low, high) / (top // 2) if scheme.symmetric else (high - low) / top
    scales = _round_up(steps, torch.float16 if weight.dtype == torch.float16 else torch.bfloat16)
    steps = scales.float()
    zeros = None if scheme.symmetric else (-low / steps).round_().clamp_(0, top)
    groups.div_(steps).round_().add_(top // 2 + 1 if zeros is None else zeros).clamp_(0, top)
    return QuantizedWeight(
        groups.to(torch.uint8).flatten(-2)[..., :columns],
        scales.squeeze(-1),
        element=scheme.element,
        group_size=scheme.group_size,
        zeros=None if zeros is None else zeros.squeeze(-1).to(torch.uint8),
    )


def _round_up(steps: Tensor, dtype: torch.dtype) -> Tensor:
    """A step rounded down would clip its group's largest values, and one of zero cannot divide."""
    steps = steps.clamp(min=torch.finfo(torch.float32).tiny)
    nearest = steps.to(dtype)
    return (nearest.view(torch.int16) + (nearest < steps)).view(dtype)
