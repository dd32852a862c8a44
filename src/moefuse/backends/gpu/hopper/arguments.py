"""The kernels' argument structures. Compilation checks each against its namesake in device/."""

import ctypes
from ctypes import Structure, c_float, c_int, c_int64, c_void_p
from typing import Any


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class Choices(Structure):
    _fields_ = _fields(
        (c_void_p, "source weights expert_map"), (c_float, "scale"), (c_int, "mapped experts tokens")
    )


class Matrix(Structure):
    _fields_ = _fields((c_void_p, "data bias"), (c_int64, "expert_bytes"), (c_int, "rows pieces"))


class Schedule(Structure):
    _fields_ = _fields((c_void_p, "counters spans sorted_tokens"), (c_int, "widest"))


class Phase(Structure):
    _fields_ = _fields((Matrix, "matrix"), (c_int, "strips split item_strips row_items"))


class RouteArguments(Structure):
    _fields_ = _fields((c_void_p, "logits bias weights ids"), (c_float, "scale"), (c_int, "tokens"))


class DispatchArguments(Structure):
    _fields_ = _fields(
        (Choices, "choices"), (Schedule, "schedule"), (c_void_p, "positions weights")
    )


class CombineArguments(Structure):
    _fields_ = _fields((c_void_p, "y positions weights out"), (c_int, "vectors tokens"))


class NarrowArguments(Structure):
    _fields_ = _fields(
        (Choices, "choices"),
        (Matrix, "matrix"),
        (c_void_p, "input output"),
        (c_int, "columns pitch stages"),
    )


class WideArguments(Structure):
    _fields_ = _fields(
        (Phase * 2, "phases"),
        (Schedule, "schedule"),
        (c_void_p, "x hidden y"),
        (c_int, "tokens columns hidden_rows pitch stages input_bytes warm_strips warm_bytes"),
        (c_int, "spares_cache"),
    )


def assertions(structure: type[Structure]) -> str:
    """CUDA source that compiles only if the device's structure is laid out like this one."""
    name = structure.__name__
    lines = [f"static_assert(sizeof({name}) == {ctypes.sizeof(structure)});"]
    for field, kind, *_ in structure._fields_:
        offset = getattr(structure, field).offset
        lines.append(f"static_assert(__INTADDR__(&(({name}*)0)->{field}) == {offset});")
        inner = kind._type_ if issubclass(kind, ctypes.Array) else kind
        if issubclass(inner, Structure):
            lines.append(assertions(inner))
    return "\n".join(lines)
