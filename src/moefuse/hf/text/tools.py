"""What a request asks of an answer's shape, and what a tool's schema says of its arguments."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

NAME = "[A-Za-z0-9_.-]{1,128}"
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
DEFINITIONS = "$defs", "definitions"
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_MOST_BRANCHES = 64


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Json
    is_strict: bool = False  # whether its calls are held to the parameters


@dataclass(frozen=True)
class Expected:
    tools: Mapping[str, Tool] = field(default_factory=dict)  # that may be called
    must_call: bool = False
    is_parallel: bool = True
    schema: Json | None = None  # of the content
    holds_form: bool = False  # whether any call must at least be well formed

    @property
    def is_forced(self) -> bool:
        """Whether free text will not do."""
        return self.schema is not None or self.must_call

    @property
    def is_constrained(self) -> bool:
        is_held = self.holds_form or not self.is_parallel
        held = (each.is_strict or is_held for each in self.tools.values())
        return self.is_forced or any(held)


class Argument:
    """One parameter, for formats in which a string has no quotes and so only the schema tells."""

    def __init__(self, parameters: Json, key: str) -> None:
        known = parameters.get("properties")
        self.schema = known.get(key, {}) if isinstance(known, dict) else {}
        self._branches = list(_branches(self.schema, parameters))
        self.types = {name for each in self._branches for name in _types(each)}

    @property
    def is_bare(self) -> bool:
        """Whether all that it allows is any string, listed strings, or null."""
        return "string" in self.types and all(
            each.keys() <= ANNOTATIONS | {"type", "enum"}
            and _types(each)
            and _types(each) <= {"string", "null"}
            and ("enum" not in each or _lists_its_type(each))
            for each in self._branches
        )

    @property
    def choices(self) -> list[str] | None:
        """The strings that a bare argument allows, or None for any."""
        strings = [each for each in self._branches if "string" in _types(each)]
        if any("enum" not in each for each in strings):
            return None
        return [value for each in strings for value in each["enum"] if value is not None]

    def allows(self, value: object) -> bool:
        """By its type alone."""
        name = type_of(value)
        return name in self.types or (name == "integer" and "number" in self.types)


def type_of(value: object) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


def _branches(schema: object, root: Json) -> Iterator[Json]:
    """Through unions and references. A branch that is not understood allows no known type."""
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return
        each = waiting.pop()
        if not isinstance(each, dict):
            yield {}
        elif (keys := each.keys() - ANNOTATIONS) == {"anyOf"} and isinstance(each["anyOf"], list):
            waiting += each["anyOf"]
        elif keys == {"$ref"}:
            waiting.append(_definition(str(each["$ref"]), root))
        else:
            yield each
    yield {}


def _definition(reference: str, root: Json) -> object:
    group, _, name = reference.removeprefix("#/").partition("/")
    is_known = group in DEFINITIONS and isinstance(root.get(group), dict)
    return root[group].get(name) if is_known else None


def _types(schema: Json) -> set[str]:
    if isinstance(listed := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return set(map(type_of, listed))
    return _stated_types(schema)


def _stated_types(schema: Json) -> set[str]:
    stated = schema.get("type", [])
    return set(map(str, stated if isinstance(stated, list) else [stated]))


def _lists_its_type(schema: Json) -> bool:
    is_typed = "type" not in schema or _types(schema) <= _stated_types(schema)
    return isinstance(schema["enum"], list) and is_typed
