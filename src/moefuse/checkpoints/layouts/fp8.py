"""FP8: an E4M3 `weight` [out, in], times a scale for the matrix, for each row or for each block."""

import torch
from torch import Tensor

from moefuse.checkpoints.layouts import parts
from moefuse.checkpoints.layouts.parts import EXPONENTS, FLOATS, BadTensor, Shape, Tensors, take
from moefuse.checkpoints.quantization import Quantization
from moefuse.formats import QuantizedWeight

SCALES = ("weight_scale", "weight_scale_inv", "scale")  # each multiplies, whatever its name
PARTS = ("weight", *SCALES)


def read(tensors: Tensors, shape: Shape, config: Quantization) -> QuantizedWeight:
    rows, columns = shape
    codes = take(tensors, "weight", (torch.float8_e4m3fn,), shape)
    usual = "weight_scale_inv" if config.layout == "fp8" and config.blocks else "weight_scale"
    part = parts.one_of(tensors, SCALES, usual)
    stored = tensors[part]
    scales = _as_floats(take({part: _as_matrix(stored)}, part, (*FLOATS, *EXPONENTS)))
    # The block comes from the config: where the last one is short, shapes would give another.
    blocks = (*config.blocks, (1, columns), (rows, columns))
    grids = [[-(-rows // height), -(-columns // width)] for height, width in blocks]
    if (grid := list(scales.shape[1:])) not in grids:
        choices = " or ".join(dict.fromkeys(map(str, grids)))
        raise BadTensor(part, f"must have the shape {choices}, not {list(stored.shape[1:])}")
    height, width = blocks[grids.index(grid)]
    scales = scales.repeat_interleave(height, 1)[:, :rows]
    names = {"codes": "weight", "scales": part}
    return parts.finish(names, codes, scales, element="fp8", group_size=width)


def _as_matrix(scales: Tensor) -> Tensor:
    if scales.ndim < 3:
        return scales.reshape(len(scales), -1, 1)
    return scales.squeeze((2, 4)) if scales.ndim == 5 else scales  # ModelOpt's blocks


def _as_floats(scales: Tensor) -> Tensor:
    if scales.dtype in FLOATS:
        return scales
    return scales.view(torch.float8_e8m0fnu).to(torch.bfloat16)  # exact: they share an exponent
