"""What a quantized matrix is, whichever file it came from and whichever backend will run it."""

from moefuse.formats.activations import (
    FLOAT_ACTIVATIONS,
    ActivationFormat,
    parse_activations,
    round_activations,
)
from moefuse.formats.alignment import align, restore
from moefuse.formats.format import ELEMENT_BITS, Format
from moefuse.formats.ordering import sort_columns, unsort
from moefuse.formats.quantize import Scheme, parse_scheme, quantize
from moefuse.formats.slicing import (
    column_unit,
    gather_rows,
    slice_columns,
    slice_rows,
    take_columns,
)
from moefuse.formats.weight import (
    QuantizedWeight,
    Weight,
    assemble,
    dequantize,
    format_of,
    has_block_scales,
    map_tensors,
    shape_of,
    stack,
    to_device,
    values_of,
)

__all__ = [
    "ELEMENT_BITS",
    "FLOAT_ACTIVATIONS",
    "ActivationFormat",
    "Format",
    "QuantizedWeight",
    "Scheme",
    "Weight",
    "align",
    "assemble",
    "column_unit",
    "dequantize",
    "format_of",
    "gather_rows",
    "has_block_scales",
    "map_tensors",
    "parse_activations",
    "parse_scheme",
    "quantize",
    "restore",
    "round_activations",
    "shape_of",
    "slice_columns",
    "slice_rows",
    "sort_columns",
    "stack",
    "take_columns",
    "to_device",
    "unsort",
    "values_of",
]
