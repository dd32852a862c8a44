"""Rounding float weights to integer codes, without calibration data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse import choices
from moefuse.formats.format import ELEMENT_BITS
from moefuse.formats.weight import QuantizedWeight


@dataclass(frozen=True)
class Scheme:
    element: str
    group_size: int | None  # None: whole rows
    symmetric: bool
    used_bits: int | None = None  # if symmetric, keeps to the element's middle 2 ** used_bits codes

    @property
    def code_bits(self) -> int:
        return self.used_bits or ELEMENT_BITS[self.element]

    @property
    def lowest_code(self) -> int:
        return ((1 << ELEMENT_BITS[self.element]) - (1 << self.code_bits)) // 2

    @property
    def emphasis(self) -> float:
        """How much more the errors of large weights count; see `_importance`.

        More bits and short groups clip too little to gain from it, above all with zero points.
        """
        short_groups = (32,) if self.symmetric else (32, 64)
        return 0.0 if self.code_bits > 4 or self.group_size in short_groups else 0.5

    @property
    def step_fractions(self) -> tuple[float, ...]:
        """The steps that a group tries, as fractions of the one that would just span it.

        A shorter step clips the extremes to place the rest more finely. A long group has more to
        gain from that, and 256 levels nothing.
        """
        if self.code_bits == 8:
            return (1.0,)
        spacing = 1 / 64 if self.group_size is None else 1 / 128
        if self.code_bits > 4:
            spacing /= 2
        return tuple(1 - spacing * shorter for shorter in (*range(28), *range(-4, 0)))


def parse_scheme(name: str) -> Scheme:
    return Scheme(*choices.scheme_parts(name))


def scale_type(weight: Tensor) -> torch.dtype:
    return torch.float16 if weight.dtype == torch.float16 else torch.bfloat16


def quantize(weight: Tensor, scheme: Scheme) -> QuantizedWeight:
    """Round each group of a [..., out, in] weight to the even grid that serves it best."""
    columns = weight.shape[-1]
    group_size = min(scheme.group_size or columns, columns)
    groups = weight.detach().float()
    if columns % group_size:
        groups = torch.nn.functional.pad(groups, (0, -columns % group_size))
    groups = groups.unflatten(-1, (-1, group_size))
    # The range takes in zero, so that the zero point is itself a code.
    low = groups.amin(-1, keepdim=True).clamp_(max=0)
    high = groups.amax(-1, keepdim=True).clamp_(min=0)
    if not (high - low).isfinite().all():
        raise ValueError("a weight that holds NaN or infinity cannot be quantized")

    # Symmetric codes reach -8 but only 7, so a group with a positive peak takes a negative scale.
    negated = (high > -low) & (scheme.symmetric and scheme.code_bits == 4)
    groups = groups.where(~negated, -groups)
    low, high = low.where(~negated, -high), high.where(~negated, -low)

    top = (1 << scheme.code_bits) - 1
    half = (top + 1) // 2
    full = torch.maximum(-low / half, high / (half - 1)) if scheme.symmetric else (high - low) / top
    scales = _round_up(full * full.new_tensor(scheme.step_fractions), scale_type(weight))
    inverses = scales.float().reciprocal_()
    if scheme.symmetric:
        zeros = torch.full_like(inverses, half)
    else:  # centred, so that both ends are clipped alike
        zeros = (top / 2 - (high + low) / 2 * inverses).clamp_(0, top).round_()
    importance = _importance(groups * inverses[..., :1], columns, scheme.emphasis)
    best = _least_error(groups, importance, inverses, zeros, top)
    scales, inverses, zeros = (each.gather(-1, best) for each in (scales, inverses, zeros))
    codes = (groups * inverses).round_().add_(zeros).clamp_(0, top)
    return QuantizedWeight(
        codes.to(torch.uint8).add_(scheme.lowest_code).flatten(-2)[..., :columns],
        scales.where(~negated, -scales).squeeze(-1),
        element=scheme.element,
        group_size=scheme.group_size,
        zeros=None if scheme.symmetric else zeros.squeeze(-1).to(torch.uint8),
    )


def _importance(groups: Tensor, columns: int, emphasis: float) -> Tensor:
    """What each weight's squared error counts for: its group's mean square, plus some of its own.

    Counted alike, errors are least when a group's largest weights are clipped. But those meet the
    largest activations, with signs that agree, so their errors add up where the others' cancel.
    """
    squares, (count, size) = groups.square(), groups.shape[-2:]
    unpadded = (columns - size * torch.arange(count, device=groups.device)).clamp_(max=size)
    return emphasis * squares + squares.sum(-1, keepdim=True) / unpadded[:, None]


def _least_error(
    groups: Tensor, importance: Tensor, inverses: Tensor, zeros: Tensor, top: int
) -> Tensor:
    """Each group's best candidate. The last axis of `inverses` and `zeros` lists them."""
    errors = []
    for inverse, zero in zip(inverses.split(1, -1), zeros.split(1, -1), strict=True):
        steps = groups * inverse
        misses = steps.clamp(-zero, top - zero).round_().sub_(steps)
        errors.append(misses.square_().mul_(importance).sum(-1, keepdim=True))
    return (torch.cat(errors, -1) * (inverses[..., :1] / inverses).square_()).argmin(
        -1, keepdim=True
    )


def _round_up(steps: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded down, a tiny step could clip much of its group, and one of zero cannot divide."""
    steps = steps.clamp(min=torch.finfo(torch.float32).tiny)
    nearest = steps.to(dtype)
    return (nearest.view(torch.int16) + (nearest < steps)).view(dtype)
