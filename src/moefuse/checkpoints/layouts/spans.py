"""Which of a matrix's rows and columns each entry of a stored tensor serves.

From that follows what to read for a part of the matrix, whatever its layout.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

Shapes = Mapping[str, tuple[int, ...]]  # of one matrix's tensors, by their last names


class Span(NamedTuple):
    """An axis of a tensor, each of whose entries serves `size` rows (axis 0) or columns (1)."""

    axis: int
    size: Fraction


def rows(size: int | Fraction = 1) -> Span:
    return Span(0, Fraction(size))


def columns(size: int | Fraction = 1) -> Span:
    return Span(1, Fraction(size))


@dataclass(frozen=True)
class Spans:
    group_size: int | None  # None: floats
    parts: Mapping[str, tuple[Span | None, ...]]  # None: an axis that is always read whole


def extent(shapes: Shapes, part: str, axis: int) -> int:
    """1 if there is no such axis. The spans then do not fit, and the reader says what is wrong."""
    shape = shapes.get(part, ())
    return shape[axis] if axis < len(shape) else 1
