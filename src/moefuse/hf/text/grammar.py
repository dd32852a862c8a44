"""Writes what a request expects of an answer as a grammar, in llguidance's Lark."""

import json
import re
from typing import Any

from moefuse.hf.text.calls import ID
from moefuse.hf.text.formats import CallFormat, Pairs, ReasoningFormat
from moefuse.hf.text.markers import NO_MARKERS, Markers
from moefuse.hf.text.tools import ANNOTATIONS, DEFINITIONS, Argument, Expected, Json, Tool

MOST_BYTES = 1 << 18
MOST_DEPTH = 64  # of arrays and objects
MOST_LEVELS = 512  # through references too; the compiler overflows its stack at about 1500
MOST_PROPERTIES = 1024  # in one schema; the compiler's time grows with their square
MOST_PAIRS = 128  # in a tool whose arguments are written one by one
MOST_ITEMS = 10_000  # properties, and whatever minItems and the like count, in all the schemas

_ANY_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \n]{1,2}/?"
_KEY = r"/[0-9A-Za-z_.\-]+/"
# Where any run of spaces is allowed, a model may write nothing else.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SCOPE = re.compile(r'"\$?id": "')
_COUNTS = {"minItems", "maxItems", "minProperties", "maxProperties"}
_PLAIN_OBJECT = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}


class GrammarError(ValueError):
    """What is asked for cannot be enforced."""


class Grammar:
    """Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, markers: Markers = NO_MARKERS) -> None:
        self._markers = markers
        self._rules: list[str] = []
        self._bytes, self._items = 0, 0.0

    def text(
        self,
        expected: Expected,
        calls: CallFormat | None = None,
        reasoning: ReasoningFormat | None = None,
        state: str = "closed",
    ) -> str:
        """`state` tells how the prompt leaves the reasoning."""
        opens_answer = self._literal(reasoning.opens_answer) if reasoning else ""
        is_free = not expected.is_forced
        bodies = []
        if not expected.must_call:
            content = _ANY_TEXT if expected.schema is None else self._json(expected.schema)
            bodies.append(f"{opens_answer} {content}")
        if calls and expected.tools:
            opens = self._until if is_free and not opens_answer else self._literal
            either = " | ".join(opens(each) for each in (calls.opens, calls.also_opens) if each)
            bodies.append(f"({either}) {self._calls(calls, expected)}")
        start = f"({' | '.join(bodies)})"
        if reasoning and state != "closed":
            space = _SPACE * (not opens_answer)
            thought = f"{self._until(reasoning.closes)} {self._literal(reasoning.next_message)}"
            if state == "free":
                thought = f"{space} {self._literal(reasoning.opens)} {thought}"
            start = f"({thought} {space * (not is_free)}){'?' * (state == 'free')} {start}"
        return "\n".join([f"start: {start}", *self._rules])

    def _calls(self, row: CallFormat, expected: Expected) -> str:
        call = self._rule(" | ".join(self._call(row, each) for each in expected.tools.values()))
        if expected.is_parallel and row.between is not None:
            call = f"{call} ({self._literal(row.between)} {call})*"
        first, last = map(self._literal, row.around)
        return f"{first} {call} {last} {self._literal(row.closes)}"

    def _call(self, row: CallFormat, tool: Tool) -> str:
        head, tail = row.call.split("$arguments")
        pieces = (self._literal(each.replace("$name", tool.name)) for each in head.split("$id"))
        schema = tool.parameters if tool.is_strict else {}
        if schema.get("type", "object") != "object":
            raise GrammarError(f"the parameters of {tool.name} must be an object")
        if row.pairs is None:
            arguments = self._json(schema | {"type": "object"})
        else:
            arguments = (
                self._pairs(row.pairs, tool) if tool.is_strict else self._any_pairs(row.pairs)
            )
        return f"{f' /{ID}/ '.join(pieces)} {arguments} {self._literal(tail)}"

    def _pairs(self, row: Pairs, tool: Tool) -> str:
        """Those that the schema names, in its order."""
        schema = tool.parameters
        known, required = schema.get("properties", {}), schema.get("required", [])
        if others := schema.keys() - _PLAIN_OBJECT - set(DEFINITIONS):
            raise GrammarError(f"{tool.name}'s {min(others)} does not fit this model's format")
        is_listed = isinstance(known, dict) and isinstance(required, list)
        if not (is_listed and all(isinstance(each, str) and each in known for each in required)):
            raise GrammarError(f"{tool.name} must list its required parameters under properties")
        if len(known) > MOST_PAIRS:
            raise GrammarError(f"{tool.name} has more than {MOST_PAIRS} parameters")
        first = rest = ""  # from this key on: if none has come before, and if one has
        for key in reversed(sorted(known) if row.quote else list(known)):
            if not re.fullmatch(r"[\w.$@-]+", key):
                raise GrammarError(
                    f"{tool.name}'s parameter {key!r} does not fit this model's format"
                )
            pair, later = self._pair(row, schema, key), self._literal(row.between)
            if key in required:
                first, rest = f"{pair} {rest}", self._rule(f"{later} {pair} {rest}")
            else:
                first = self._rule(f"{pair} {rest} | {first}" if first else f"({pair} {rest})?")
                rest = self._rule(f"({later} {pair})? {rest}")
        return first

    def _pair(self, row: Pairs, parameters: Json, key: str) -> str:
        argument = Argument(parameters, key)
        text, other = (each.split("$value") for each in (row.text, row.json or row.text))

        def written(ends: list[str], value: str) -> str:
            return f"{self._literal(ends[0].replace('$key', key))} {value} {self._literal(ends[1])}"

        if not argument.is_bare:
            return self._rule(written(other, self._json(_with_definitions(argument, parameters))))
        if argument.choices is None:
            opens = self._literal(text[0].replace("$key", key))
            ways = [f"{opens} {self._until(text[1])}"]
        else:
            ways = [written(text, f"({' | '.join(map(_quoted, argument.choices))})")]
        if "null" in argument.types and (row.json or argument.choices is not None):
            ways.append(written(other, '"null"'))
        return self._rule(" | ".join(ways))

    def _any_pairs(self, row: Pairs) -> str:
        def opens(pair: str) -> str:
            return f" {_KEY} ".join(map(self._literal, pair.split("$value")[0].split("$key")))

        ways = [f"{opens(row.text)} {self._until(row.text.split('$value')[1])}"]
        if row.json:
            closes = self._literal(row.json.split("$value")[1])
            ways.append(f"{opens(row.json)} {self._json({})} {closes}")
        pair = self._rule(" | ".join(ways))
        return f"({pair} ({self._literal(row.between)} {pair})*)?"

    def _json(self, schema: Json) -> str:
        text = json.dumps(schema | {"x-guidance": _STYLE})
        name = self._rule(f"%json {text}")
        self._check(schema, has_scopes=bool(_SCOPE.search(text)))
        return name

    def _check(self, schema: Json, has_scopes: bool) -> None:
        """With scopes, references that are spelled alike may lead to different places."""
        level: list[Any] = [schema]
        depths: dict[str, int] = {}  # of the deepest reference to each target
        properties = 0
        for depth in range(1, MOST_DEPTH + 1):
            for each in (each for each in level if isinstance(each, dict)):
                if "$ref" in each:
                    depths[f"{each['$ref']}/{len(depths) * has_scopes}"] = depth
                if _is_number(each.get("minProperties")) and each["minProperties"] > 1:
                    raise GrammarError("minProperties above 1 could be met by repeating a key")
                named = each.get("properties"), each.get("required")
                properties += len({str(n) for x in named if isinstance(x, dict | list) for n in x})
                counts = (each[key] for key in _COUNTS & each.keys())
                self._items += sum(min(abs(n), 10**9) for n in counts if _is_number(n))
            held = (each.values() if isinstance(each, dict) else each for each in level)
            level = [each for values in held for each in values if isinstance(each, dict | list)]
        self._items += properties
        if level:
            raise GrammarError(f"it is more than {MOST_DEPTH} arrays and objects deep")
        if sum(depths.values()) > MOST_LEVELS:
            raise GrammarError(f"its references could lead more than {MOST_LEVELS} levels deep")
        if properties > MOST_PROPERTIES:
            raise GrammarError(f"it has more than {MOST_PROPERTIES} properties")
        if self._items > MOST_ITEMS:
            raise GrammarError(f"its properties and limits on items add up to over {MOST_ITEMS}")

    def _until(self, text: str) -> str:
        """Any text, and then this. The lexer is greedy, so ordinary text is part of the run."""
        pieces = self._markers.split(text.lstrip())
        if len(pieces) == 1:
            ends = text.strip()
            run = self._rule(f"{_ANY_TEXT} {_quoted(ends)}", "[lazy]")
            return f"{run} {self._literal(text.lstrip().removeprefix(ends))}"
        run = (
            self._rule(f"{_ANY_TEXT} {_quoted(pieces[0])}", name="RUN") if pieces[0] else _ANY_TEXT
        )
        return f"{run} {self._literal(''.join(pieces[1:]))}"

    def _literal(self, text: str) -> str:
        pieces = enumerate(self._markers.split(text))
        ids = self._markers.ids
        return " ".join(
            f"<[{ids[each]}]>" if at % 2 else _quoted(each) for at, each in pieces if each
        )

    def _rule(self, body: str, options: str = "", name: str = "rule") -> str:
        self._bytes += len(body)
        if self._bytes > MOST_BYTES:
            raise GrammarError(f"it takes more than {MOST_BYTES >> 10} KiB")
        name += str(len(self._rules))
        self._rules.append(f"{name}{options}: {body}")
        return name


def _with_definitions(argument: Argument, parameters: Json) -> Json:
    """As a schema of its own, in which a reference to anything but a definition would go astray."""
    definitions = {name: parameters[name] for name in DEFINITIONS if name in parameters}
    schema = {"allOf": [argument.schema]}
    if '"$ref"' in json.dumps(schema):
        schema |= definitions
        if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(schema)):
            raise GrammarError("in this model's format, a reference must lead to $defs")
    return schema


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
