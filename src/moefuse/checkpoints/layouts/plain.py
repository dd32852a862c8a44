"""Unquantized weights: `weight` [out, in]."""

from torch import Tensor

from moefuse.checkpoints.layouts import spans
from moefuse.checkpoints.layouts.parts import FLOATS, Shape, Tensors, take

PARTS = ("weight",)


def read(tensors: Tensors, shape: Shape) -> Tensor:
    return take(tensors, "weight", FLOATS, shape)


def find_spans(shapes: spans.Shapes, shape: Shape) -> spans.Spans:
    return spans.Spans(None, {"weight": (spans.rows(), spans.columns())})
