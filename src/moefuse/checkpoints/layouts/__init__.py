"""One reader for each layout on disk.

A reader does no I/O. It takes the tensors of E like linear layers, by their last names and stacked
along a first axis, the layers' shape [out, in] and the config. It gives a `formats` value
[E, out, in] on the device that the tensors are on.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

from moefuse.checkpoints.config import Quantization
from moefuse.checkpoints.layouts import awq, compressed_tensors, gptq, plain
from moefuse.checkpoints.layouts.parts import BadTensor, Shape, Tensors, check_shape
from moefuse.formats import Weight

__all__ = [
    "ALL_PARTS",
    "CODE_PARTS",
    "QUANTIZED_PARTS",
    "BadTensor",
    "Shape",
    "check_shape",
    "choose",
]

# Each layout's tensors, its codes first, and its reader.
_QUANTIZED = {
    "awq": (awq.PARTS, awq.read),
    "gptq": (gptq.PARTS, gptq.read),
    "gptq_v2": (gptq.PARTS, gptq.read),
    "compressed-tensors": (compressed_tensors.PARTS, compressed_tensors.read),
}
QUANTIZED_PARTS = tuple(dict.fromkeys(part for parts, _ in _QUANTIZED.values() for part in parts))
ALL_PARTS = (*plain.PARTS, *QUANTIZED_PARTS)
CODE_PARTS = {*plain.PARTS, *(parts[0] for parts, _ in _QUANTIZED.values())}


@dataclass(frozen=True)
class Layout:
    parts: tuple[str, ...]
    read: Callable[[Tensors, Shape], Weight]


def choose(present: Collection[str], quantization: Quantization | None) -> Layout:
    """The tensors that a module has decide whether it is quantized."""
    if not present or "weight" in present:
        return Layout(plain.PARTS, plain.read)
    if quantization is None:
        raise BadTensor(min(present), "is quantized, but config.json has no quantization_config")
    parts, read = _QUANTIZED[quantization.layout]
    return Layout(parts, functools.partial(read, config=quantization))
