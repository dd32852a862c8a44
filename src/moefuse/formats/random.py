"""Random weights for timing, made in their final format: quantizing would take far longer."""

import torch

from moefuse.formats.format import ELEMENT_BITS, Format
from moefuse.formats.quantize import Scheme
from moefuse.formats.weight import Weight, assemble


def random_weight(
    shape: tuple[int, ...], scheme: Scheme | None, dtype: torch.dtype, device: torch.device
) -> Weight:
    """A weight [..., out, in] whose product is about as large as its input."""
    *leading, columns = shape
    if scheme is None:
        return torch.empty(shape, dtype=dtype, device=device).normal_(std=columns**-0.5)
    levels = 1 << ELEMENT_BITS[scheme.element]
    group_size = scheme.group_size if (scheme.group_size or columns) < columns else None
    groups = (*leading, -(-columns // (group_size or columns)))

    def integers(low: int, high: int, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=device)

    # Codes leave out 0, so that they centre on the middle one and sums stay free of drift.
    codes = integers(1, levels, shape)
    zeros = None if scheme.symmetric else integers(levels // 2 - 1, levels // 2 + 2, groups)
    step = (12 / columns) ** 0.5 / levels
    scale_type = "float16" if dtype == torch.float16 else "bfloat16"
    scales = torch.empty(groups, dtype=getattr(torch, scale_type), device=device)
    format = Format(scheme.element, group_size, scale_type, zeros is not None)
    return assemble(format, codes, scales.uniform_(0.5 * step, 1.5 * step), zeros)
