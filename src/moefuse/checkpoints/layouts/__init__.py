"""One reader for each layout on disk.

A reader does no I/O. It takes the tensors of E like linear layers, by their last names and stacked
along a first axis, the layers' shape [out, in] and the config. It gives a `formats` value
[E, out, in] on the device that the tensors are on.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import ModuleType

from moefuse.checkpoints.layouts import awq, compressed_tensors, fp4, fp8, gptq, plain
from moefuse.checkpoints.layouts.parts import FLOATS, BadTensor, Shape, Tensors, take
from moefuse.checkpoints.layouts.spans import Shapes, Spans
from moefuse.checkpoints.quantization import Quantization
from moefuse.formats import Weight

__all__ = [
    "ALL_PARTS",
    "CODE_PARTS",
    "FLOATS",
    "FLOAT_TYPES",
    "QUANTIZED_PARTS",
    "BadTensor",
    "Shape",
    "choose",
    "take",
]

FLOAT_TYPES = ("F16", "BF16", "F32")  # as safetensors spells them
CODE_PARTS = ("weight", "qweight", "weight_packed", "blocks")
_READERS = (plain, awq, gptq, compressed_tensors, fp8, fp4)
ALL_PARTS = tuple(dict.fromkeys(part for reader in _READERS for part in reader.PARTS))
QUANTIZED_PARTS = tuple(part for part in ALL_PARTS if part != "weight")
# AWQ and GPTQ give their tensors the same names and types, so only the config tells them apart.
_WORD_READERS = {"awq": awq, "gptq": gptq, "gptq_v2": gptq}


@dataclass(frozen=True)
class Layout:
    parts: tuple[str, ...]
    read: Callable[[Tensors, Shape], Weight]
    spans: Callable[[Shapes, Shape], Spans]


def choose(types: Mapping[str, str], quantization: Quantization | None) -> Layout:
    """A module's tensors decide its layout. `types` has the safetensors type of each."""
    if not types or types.get("weight") in FLOAT_TYPES:
        return Layout(plain.PARTS, plain.read, plain.find_spans)
    codes = next((part for part in CODE_PARTS if part in types), None)
    if quantization is None:
        raise BadTensor(
            codes or min(types), "is quantized, but config.json has no quantization_config"
        )
    reader = _reader(codes, types, quantization.layout)
    read, spans = (
        functools.partial(each, config=quantization) for each in (reader.read, reader.find_spans)
    )
    return Layout(reader.PARTS, read, spans)


def _reader(codes: str | None, types: Mapping[str, str], layout: str) -> ModuleType:
    if codes is None:
        usual = {"compressed-tensors": "weight_packed", "mxfp4": "blocks"}.get(layout, "weight")
        missing = "qweight" if layout in _WORD_READERS else usual
        raise BadTensor(missing, "is missing from the checkpoint")
    match codes, types[codes]:
        case "qweight", _ if layout in _WORD_READERS:
            return _WORD_READERS[layout]
        case "weight", "F8_E4M3":
            return fp8
        case ("weight_packed", "I32") | ("weight", "I8") if layout == "compressed-tensors":
            return compressed_tensors
        case "weight" | "weight_packed" | "blocks", "U8" | "I8":
            return fp4
    raise BadTensor(codes, f"is stored as {types[codes]}, which is not supported for {layout}")
