"""How a checkpoint stores each matrix, as far as its files' headers tell."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from moefuse import formats
from moefuse.checkpoints import layouts
from moefuse.checkpoints.dry_run import DryStore
from moefuse.checkpoints.experts import ExpertsShape, find_projections
from moefuse.checkpoints.index import Index
from moefuse.checkpoints.layouts import Shape
from moefuse.checkpoints.layouts.parts import infer_bits
from moefuse.checkpoints.projections import Projection, Separate
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.store import CPU, without_zeros
from moefuse.checkpoints.tables import StoredTable
from moefuse.formats import ELEMENT_BITS, Format


@dataclass(frozen=True)
class StoredMatrix:
    format: Format  # in memory
    shape: Shape
    stored_bits: int | None = None  # where files hold codes of another width
    act_order: bool = False  # by the config's word, since a header does not show a `g_idx`'s values

    @property
    def bytes(self) -> int:
        """In memory, before a backend's padding."""
        format, (rows, columns) = self.format, self.shape
        bits = rows * columns * format.bits + self.act_order * columns * 32
        if format.scale_type is not None:
            groups = rows * math.ceil(columns / (format.group_size or columns))
            bits += groups * (ELEMENT_BITS[format.scale_type] + 8 * format.has_zeros)
        return (bits + format.has_global_scale * rows * 32) // 8

    def __str__(self) -> str:
        widened = f", stored in {self.stored_bits} bits" if self.stored_bits else ""
        return f"{self.format}{widened}{', act-order' * self.act_order}"


class Headers:
    """The formats are those that the readers give in a dry run."""

    def __init__(
        self, index: Index, quantization: Quantization | None, rename: Callable[[str], str]
    ) -> None:
        self._store = DryStore(index, quantization, rename)
        self._says_shuffled = (
            any(rule.shuffled for rule in quantization.rules) if quantization else False
        )

    def has_matrix(self, module: str) -> bool:
        return any(part in layouts.CODE_PARTS for part in self._store.parts(module))

    def matrix(self, module: str, shape: Shape) -> StoredMatrix:
        return self._describe(Separate(self._store, [module], shape), 0)

    def table_type(self, module: str, shape: Shape) -> torch.dtype:
        return StoredTable(self._store, module, shape).dtype

    def experts(self, prefix: str, shape: ExpertsShape) -> Iterator[tuple[str, int, StoredMatrix]]:
        """Each projection's name, with an expert's number and its matrix."""
        projections = find_projections(self._store, prefix, shape)
        inner = ("gate", "up") if len(projections) == 3 else ("gate_up" if shape.gated else "up",)
        for name, projection in zip((*inner, "down"), projections, strict=True):
            for expert in range(shape.count):
                yield f"{name}_proj", expert, self._describe(projection, expert)

    def _describe(self, projection: Projection, expert: int) -> StoredMatrix:
        (stored,) = projection.alike(slice(expert, expert + 1), CPU)
        weight, (rows, columns) = stored.read(), stored.shape
        if self._store.zeros_are_needless([stored.parts]):
            weight = without_zeros(weight)
        format, bits = formats.format_of(weight), 4
        if format.element == "int4":
            words = stored.shapes.get("qweight") or stored.shapes["weight_packed"]
            bits = infer_bits(math.prod(words) // rows, columns)
        has_order = format.group_size is not None and any("g_idx" in part for part in stored.parts)
        act_order = has_order and self._says_shuffled
        return StoredMatrix(format, stored.shape, bits if bits != 4 else None, act_order)
