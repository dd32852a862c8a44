"""How a checkpoint stores each matrix, as far as its files' headers tell."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from moefuse.checkpoints import layouts
from moefuse.checkpoints.experts import ExpertsShape, find_projections
from moefuse.checkpoints.index import Entry, Index
from moefuse.checkpoints.layouts import BadTensor, Shape, fp8
from moefuse.checkpoints.layouts.parts import infer_bits, infer_group_size
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.store import Parts, Store
from moefuse.formats import ELEMENT_BITS, Format

_TYPE_NAMES = {
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F8_E8M0": "bfloat16",  # as the FP8 reader widens them
    "U8": "bfloat16",
}


@dataclass(frozen=True)
class StoredMatrix:
    format: Format  # in memory
    shape: Shape
    stored_bits: int | None = None  # where codes are widened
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
    """Fetches no weights, and reads none."""

    def __init__(
        self, index: Index, quantization: Quantization | None, rename: Callable[[str], str]
    ) -> None:
        self._store = Store(index, quantization, rename)

    def has_matrix(self, module: str) -> bool:
        return any(part in layouts.CODE_PARTS for part in self._store.parts(module))

    def matrix(self, module: str, shape: Shape) -> StoredMatrix:
        return self._describe(module, self._store.parts(module), shape, stacked=False)

    def experts(self, prefix: str, shape: ExpertsShape) -> Iterator[tuple[str, int, StoredMatrix]]:
        """Each projection's name, with an expert's number and its matrix."""
        projections = find_projections(self._store, prefix, shape)
        inner, outer = (shape.width, shape.hidden), (shape.hidden, shape.width)
        sizes = {"gate": inner, "up": inner, "down": outer}
        if len(projections) == 2:
            first = {"gate_up": (2 * shape.width, shape.hidden)} if shape.gated else {"up": inner}
            sizes = first | {"down": outer}
        for (name, size), projection in zip(sizes.items(), projections, strict=True):
            stacked = len(projection.matrices) < shape.count
            for expert in range(shape.count):
                parts = projection.matrices[0 if stacked else expert]
                module = f"{prefix}.{expert}.{name}_proj"
                yield f"{name}_proj", expert, self._describe(module, parts, size, stacked=stacked)

    def _describe(self, module: str, parts: Parts, shape: Shape, *, stacked: bool) -> StoredMatrix:
        store = self._store
        entries = {
            part: store[name]._replace(shape=store[name].shape[stacked:])
            for part, name in parts.items()
        }
        with store.blame(module, parts):
            # Refuses the same types as loading does.
            layouts.choose({part: each.dtype for part, each in entries.items()}, store.quantization)
            return _describe(entries, shape, store.quantization)


def _describe(entries: dict[str, Entry], shape: Shape, config: Quantization | None) -> StoredMatrix:
    part, codes = _first(entries, layouts.CODE_PARTS)
    if config is None or codes.dtype in layouts.FLOAT_TYPES:
        if shape not in (codes.shape, codes.shape[::-1]):  # a stack may be transposed
            layouts.check_shape(part, codes.shape, shape)
        return StoredMatrix(Format(_TYPE_NAMES[codes.dtype]), shape)
    scale_part, scales = _first(entries, ("scales", *fp8.SCALES))
    if codes.dtype in ("U8", "I8") and math.prod(codes.shape) < math.prod(shape):
        is_nvfp4 = scales.dtype == "F8_E4M3"
        grouping = (16, "float8_e4m3fn") if is_nvfp4 else (32, "float8_e8m0fnu")
        return StoredMatrix(Format("fp4", *grouping, has_global_scale=is_nvfp4), shape)
    if scales.dtype not in _TYPE_NAMES:
        raise BadTensor(scale_part, f"is stored as {scales.dtype}, which is not supported")
    if codes.dtype == "F8_E4M3":
        return StoredMatrix(_fp8_format(scales, shape, config), shape)
    return _integers(entries, shape, config)


def _fp8_format(scales: Entry, shape: Shape, config: Quantization) -> Format:
    rows, columns = shape
    widths = (
        width
        for height, width in config.blocks
        if math.prod(scales.shape) == math.ceil(rows / height) * math.ceil(columns / width)
    )
    width = next(widths, columns)
    return Format("fp8", width if width < columns else None, _TYPE_NAMES[scales.dtype])


def _integers(entries: dict[str, Entry], shape: Shape, config: Quantization) -> StoredMatrix:
    rows, columns = shape
    _, codes = _first(entries, layouts.CODE_PARTS)
    scale_part, scales = _first(entries, ("scales", "weight_scale"))
    words = math.prod(codes.shape) // rows
    bits = 8 if codes.dtype == "I8" else 4 if config.layout == "awq" else infer_bits(words, columns)
    groups = max(1, math.prod(scales.shape) // rows)
    group_size = infer_group_size(scale_part, groups, columns, config)
    has_zeros = "weight_zero_point" in entries or ("qzeros" in entries and not config.symmetric)
    format = Format(
        f"int{max(bits, 4)}",
        group_size if groups > 1 else None,
        _TYPE_NAMES[scales.dtype],
        has_zeros,
    )
    has_order = groups > 1 and ("g_idx" in entries or "weight_g_idx" in entries)
    act_order = has_order and any(rule.shuffled for rule in config.rules)
    return StoredMatrix(format, shape, bits if bits < 4 else None, act_order)


def _first(entries: dict[str, Entry], parts: tuple[str, ...]) -> tuple[str, Entry]:
    for part in parts:
        if part in entries:
            return part, entries[part]
    usual = "weight_scale" if parts[0] == "scales" and "qweight" not in entries else parts[0]
    raise BadTensor(usual, "is missing from the checkpoint")
