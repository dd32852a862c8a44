"""Random weights for timing, made in their final format: quantizing would take far longer."""

import torch

from moefuse.choices import SHUFFLED
from moefuse.formats.format import Format
from moefuse.formats.quantize import Scheme, parse_scheme
from moefuse.formats.weight import Weight, assemble, derive


def random_weight(
    shape: tuple[int, ...], scheme: Scheme | None, dtype: torch.dtype, device: torch.device
) -> Weight:
    """A weight [..., out, in] whose product is about as large as its input."""
    *leading, columns = shape
    if scheme is None:
        return torch.empty(shape, dtype=dtype, device=device).normal_(std=columns**-0.5)
    levels = 1 << scheme.code_bits
    group_size = scheme.group_size if (scheme.group_size or columns) < columns else None
    groups = (*leading, -(-columns // (group_size or columns)))

    def integers(low: int, high: int, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=device)

    # Codes leave out 0, so that they centre on the middle one and sums stay free of drift.
    codes = integers(scheme.lowest_code + 1, scheme.lowest_code + levels, shape)
    zeros = None if scheme.symmetric else integers(levels // 2 - 1, levels // 2 + 2, groups)
    step = (12 / columns) ** 0.5 / levels
    scale_type = "float16" if dtype == torch.float16 else "bfloat16"
    scales = torch.empty(groups, dtype=getattr(torch, scale_type), device=device)
    format = Format(scheme.element, group_size, scale_type, zeros is not None)
    return assemble(format, codes, scales.uniform_(0.5 * step, 1.5 * step), zeros)


_SMALL_FLOATS = {
    "fp8": Format("fp8", 128, "float32"),
    "fp8-channel": Format("fp8", None, "float32"),
    "mxfp4": Format("fp4", 32, "float8_e8m0fnu"),
    "nvfp4": Format("fp4", 16, "float8_e4m3fn", has_global_scale=True),
}


def random_named(
    shape: tuple[int, ...], name: str | None, dtype: torch.dtype, device: torch.device
) -> Weight:
    """Also for what checkpoints have but moefuse does not write: small floats, and act-order."""
    if name in _SMALL_FLOATS:
        return _random_small_floats(shape, _SMALL_FLOATS[name], device)
    scheme = None if name is None else parse_scheme(name.removesuffix(SHUFFLED))
    weight = random_weight(shape, scheme, dtype, device)
    if isinstance(weight, torch.Tensor) or not str(name).endswith(SHUFFLED):
        return weight
    places = torch.rand(shape[0], *[1] * (len(shape) - 2), shape[-1], device=device).argsort()
    g_idx = (places // (weight.group_size or shape[-1])).int()
    return derive(weight, g_idx=g_idx.expand(*shape[:-2], 1, -1))


def _random_small_floats(shape: tuple[int, ...], format: Format, device: torch.device) -> Weight:
    *rows, columns = shape
    codes = torch.randint(1 << format.bits, shape, dtype=torch.uint8, device=device)
    typical = 3 if format.bits == 4 else 0.5
    if format.bits == 8:
        codes &= 0b10111111  # below 2, and so never NaN
    size = 1 / (typical * columns**0.5)
    groups = (*rows, -(-columns // (format.group_size or columns)))
    scales, overall = torch.empty(groups, device=device).uniform_(0.5, 1.5), None
    if format.has_global_scale:
        overall = torch.full((*rows, 1), size, device=device)
    else:
        scales *= size
    if format.element == "fp8" and format.group_size:  # blocks, as in checkpoints
        scales = scales[..., torch.arange(rows[-1], device=device) // 128, :]
    return assemble(format, codes, scales.to(getattr(torch, str(format.scale_type))), None, overall)
