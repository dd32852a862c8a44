"""MXFP4 and NVFP4: two E2M1 codes in each byte, [out, in/2], and a one-byte scale for each group.

gpt-oss cuts the same bytes into `blocks` [out, in/32, 16].
"""

import torch
from torch import Tensor

from moefuse.checkpoints.layouts import parts, spans
from moefuse.checkpoints.layouts.parts import EXPONENTS, BadTensor, Shape, Tensors, take
from moefuse.checkpoints.quantization import Quantization
from moefuse.formats import QuantizedWeight

_CODES = ("weight", "weight_packed", "blocks")
_SCALES = ("weight_scale", "scales", "weight_scale_inv", "scale")
# compressed-tensors divides by its global scale, and ModelOpt multiplies by its own.
_DIVISOR, _FACTOR = "weight_global_scale", "weight_scale_2"
PARTS = (*_CODES, *_SCALES, _DIVISOR, _FACTOR)


def read(tensors: Tensors, shape: Shape, config: Quantization) -> QuantizedWeight:
    rows, columns = shape
    code_part = parts.one_of(tensors, _CODES, "weight")
    scale_part = parts.one_of(tensors, _SCALES, _SCALES[code_part == "blocks"])
    stored = (rows, columns // 32, 16) if code_part == "blocks" else (rows, -(-columns // 2))
    pairs = take(tensors, code_part, (torch.uint8, torch.int8), stored).flatten(2)
    types = (*EXPONENTS, torch.float8_e4m3fn)
    is_nvfp4 = take(tensors, scale_part, types).dtype == torch.float8_e4m3fn
    group_size = 16 if is_nvfp4 else 32
    scales = take(tensors, scale_part, types, (rows, -(-columns // group_size)))
    global_scale = None
    if is_nvfp4 or _DIVISOR in tensors or _FACTOR in tensors:
        usual = _DIVISOR if code_part == "weight_packed" else _FACTOR
        global_scale = _global_scale(
            tensors, parts.one_of(tensors, (_DIVISOR, _FACTOR), usual), rows
        )
    return parts.finish(
        {"scales": scale_part},
        parts.unpack_words(pairs, 4, columns),
        scales,
        element="fp4",
        group_size=group_size,
        global_scale=global_scale,
    )


def find_spans(shapes: spans.Shapes, shape: Shape, config: Quantization) -> spans.Spans:
    scale_part = next((part for part in _SCALES if part in shapes), _SCALES[0])
    size = 16 if spans.extent(shapes, scale_part, 1) == -(-shape[1] // 16) else 32
    axes: dict[str, tuple[spans.Span | None, ...]] = {
        "weight": (spans.rows(), spans.columns(2)),
        "weight_packed": (spans.rows(), spans.columns(2)),
        "blocks": (spans.rows(), spans.columns(32), None),
        scale_part: (spans.rows(), spans.columns(size)),
    }
    for part in _DIVISOR, _FACTOR:
        if spans.extent(shapes, part, 0) > 1:
            axes[part] = spans.rows(), None
    return spans.Spans(size, axes)


def _global_scale(tensors: Tensors, part: str, rows: int) -> Tensor:
    stored = tensors[part]
    if stored.shape[1:] not in ((), (1,), (1, 1), (rows, 1)):
        raise BadTensor(part, f"must be one number, but has the shape {list(stored.shape[1:])}")
    values = take({part: stored.reshape(len(stored), -1, 1)}, part, parts.FLOATS).float()
    factors = 1 / values if part == _DIVISOR else values
    if not (values.isfinite() & factors.isfinite()).all():
        raise BadTensor(part, "cannot be used: it must give a finite scale")
    return factors.expand(-1, rows, 1)
