"""FP8: an E4M3 `weight` [out, in], times a scale for the matrix, for each row or for each block."""

import torch
from torch import Tensor

from moefuse.checkpoints.layouts import parts, spans
from moefuse.checkpoints.layouts.parts import EXPONENTS, FLOATS, BadTensor, Shape, Tensors, take
from moefuse.checkpoints.quantization import Quantization
from moefuse.formats import QuantizedWeight

SCALES = ("weight_scale", "weight_scale_inv", "scale")  # each multiplies, whatever its name
PARTS = ("weight", *SCALES)


def read(tensors: Tensors, shape: Shape, config: Quantization) -> QuantizedWeight:
    codes = take(tensors, "weight", (torch.float8_e4m3fn,), shape)
    usual = "weight_scale_inv" if config.layout == "fp8" and config.blocks else "weight_scale"
    part = parts.one_of(tensors, SCALES, usual)
    stored = tensors[part]
    scales = _as_floats(take({part: _as_matrix(stored)}, part, (*FLOATS, *EXPONENTS)))
    height, width = _block(part, stored, shape, config)
    scales = scales.repeat_interleave(min(height, shape[0]), 1)[:, : shape[0]]
    names = {"codes": "weight", "scales": part}
    return parts.finish(names, codes, scales, element="fp8", group_size=width)


def find_spans(shapes: spans.Shapes, shape: Shape, config: Quantization) -> spans.Spans:
    part = next((part for part in SCALES if part in shapes), SCALES[0])
    stored = shapes.get(part, ())
    height, width = _block(part, torch.empty(1, *stored, device="meta"), shape, config)
    down, across = spans.rows(height), spans.columns(width)
    axes = (down, None, across, None) if len(stored) == 4 else (down, across)[: len(stored)]
    codes = {"weight": (spans.rows(), spans.columns())}
    return spans.Spans(min(width, shape[1]), codes | ({part: axes} if axes else {}))


def _block(part: str, scales: Tensor, shape: Shape, config: Quantization) -> Shape:
    """It comes from the config: where the last one is short, shapes would give another."""
    rows, columns = shape
    blocks = (*config.blocks, (1, columns), (rows, columns))
    grids = [[-(-rows // height), -(-columns // width)] for height, width in blocks]
    if (grid := list(_as_matrix(scales).shape[1:])) not in grids:
        choices = " or ".join(dict.fromkeys(map(str, grids)))
        raise BadTensor(part, f"must have the shape {choices}, not {list(scales.shape[1:])}")
    return blocks[grids.index(grid)]


def _as_matrix(scales: Tensor) -> Tensor:
    if scales.ndim < 3:
        return scales.reshape(len(scales), -1, 1)
    return scales.squeeze((2, 4)) if scales.ndim == 5 else scales  # ModelOpt's blocks


def _as_floats(scales: Tensor) -> Tensor:
    if scales.dtype in FLOATS:
        return scales
    return scales.view(torch.float8_e8m0fnu).to(torch.bfloat16)  # exact: they share an exponent
