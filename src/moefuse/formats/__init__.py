"""What a quantized matrix is, whichever file it came from and whichever backend will run it."""

from moefuse.formats.alignment import align, restore
from moefuse.formats.quantize import Scheme, parse_scheme, quantize
from moefuse.formats.weight import (
    ELEMENT_BITS,
    Format,
    QuantizedWeight,
    Weight,
    assemble,
    dequantize,
    format_of,
    map_tensors,
    shape_of,
    stack,
    values_of,
)

__all__ = [
    "ELEMENT_BITS",
    "Format",
    "QuantizedWeight",
    "Scheme",
    "Weight",
    "align",
    "assemble",
    "dequantize",
    "format_of",
    "map_tensors",
    "parse_scheme",
    "quantize",
    "restore",
    "shape_of",
    "stack",
    "values_of",
]
