"""What a GEMM multiplies its weights by: the activations as they are, or rounded to 8 bits."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.choices import check_activation_dtype
from moefuse.formats.format import Format

GROUP_SIZE = 128  # of a token's values, which share a float32 scale
_WEIGHT_ELEMENTS = {"fp8": ("fp8", "int4", "fp4"), "int8": ("int8", "int4")}  # that each can meet
LARGEST_CODES = {"fp8": 448.0, "int8": 127.0}
LEAST_MAGNITUDE = 2.0**-100  # taken as a group's largest, so that zeros have a finite inverse


@dataclass(frozen=True)
class ActivationFormat:
    """Both what a caller asks for and, in a packed weight's layout, what its backend will do."""

    element: str = "float"  # the input's own type, "fp8" (E4M3) or "int8"
    optional: bool = False  # then a backend may keep floats, for some weights or token counts

    @property
    def is_quantized(self) -> bool:
        return self.element != "float"

    def suits(self, weights: Format) -> bool:
        """Whether tensor cores can multiply the two without rounding a weight."""
        if weights.element not in _WEIGHT_ELEMENTS[self.element] or weights.has_global_scale:
            return False
        if weights.element == "fp4":  # whose scales must be powers of two
            return weights.scale_type == "float8_e8m0fnu"
        return (weights.group_size or 0) % (32 if weights.bits == 4 else GROUP_SIZE) == 0


FLOAT_ACTIVATIONS = ActivationFormat()


def parse_activations(activation_dtype: str | None) -> ActivationFormat | None:
    """None leaves the choice to the backend."""
    check_activation_dtype(activation_dtype)
    return None if activation_dtype is None else ActivationFormat(activation_dtype)


def round_activations(x: Tensor, format: ActivationFormat) -> Tensor:
    """The float32 values that are multiplied in place of x. The CPU core's int8 has its own rule.

    Each group's largest magnitude becomes the largest code. NaN or infinity makes its group NaN.
    """
    if not format.is_quantized:
        return x.float()
    columns, top = x.shape[-1], x.new_tensor(LARGEST_CODES[format.element], dtype=torch.float32)
    groups = functional.pad(x.float(), (0, -columns % GROUP_SIZE)).unflatten(-1, (-1, GROUP_SIZE))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=LEAST_MAGNITUDE)
    scaled = groups * (top / largest)
    codes = scaled.round() if format.element == "int8" else scaled.to(torch.float8_e4m3fn).float()
    return (codes * (largest / top)).flatten(-2)[..., :columns]
