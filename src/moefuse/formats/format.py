"""The types that a weight's elements and scales can have, and a record of which it has."""

from dataclasses import dataclass

INTEGER_ELEMENTS = ("int4", "int8")
SMALL_FLOAT_ELEMENTS = ("fp8", "fp4")  # E4M3 without infinities, and E2M1
FLOAT_ELEMENTS = ("float16", "bfloat16", "float32")
# The one-byte scales of fp4, each with its group size: NVFP4's and MXFP4's.
BYTE_SCALES = {"float8_e4m3fn": 16, "float8_e8m0fnu": 32}
ELEMENT_BITS = {
    **{"int4": 4, "fp4": 4, "int8": 8, "fp8": 8, "float16": 16, "bfloat16": 16, "float32": 32},
    **dict.fromkeys(BYTE_SCALES, 8),
}


@dataclass(frozen=True)
class Format:
    """How a weight's values are stored. Weights of one format can share a kernel launch."""

    element: str
    group_size: int | None = None  # None: a whole row
    scale_type: str | None = None  # None: float elements, which have no scales
    has_zeros: bool = False
    has_global_scale: bool = False  # a float32 factor for each row, beside the groups' scales

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.element]

    @property
    def is_integer(self) -> bool:
        return self.element in INTEGER_ELEMENTS

    def __str__(self) -> str:
        if self.scale_type is None:
            return self.element
        if self.element == "fp4":
            return f"fp4 ({'NVFP4' if self.scale_type == 'float8_e4m3fn' else 'MXFP4'})"
        groups = f"groups of {self.group_size}" if self.group_size else "whole rows"
        zeros = ", zero points" if self.has_zeros else ", symmetric" * self.is_integer
        return f"{self.element} ({groups}{zeros}, {self.scale_type} scales)"
