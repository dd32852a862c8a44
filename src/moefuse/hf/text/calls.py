"""Reads and writes the tool calls of one format."""

import contextlib
import json
import re
import sys
from collections.abc import Mapping
from typing import Any

from moefuse.hf.text.formats import JSON_CALL, CallFormat
from moefuse.hf.text.markers import MARK, Markers, unmarked
from moefuse.hf.text.tools import NAME, Argument, Json, Tool

Call = tuple[str, Json]  # a name and its arguments

ID = "[0-9A-Za-z]{1,9}"
_PARTS = {"$name": r"(?P<name>[\w.-]++)", "$id": ID, "$key": r"(?P<key>[^\n]+?)"}
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as templates print them


def _finite(text: str) -> float:
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _refuse(constant: str) -> None:
    raise ValueError(f"JSON has no {constant}")


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_refuse, strict=False)


class CallReader:
    def __init__(self, format: CallFormat, markers: Markers) -> None:
        self._format, self._markers = format, markers
        head, tail = format.call.split("$arguments")
        between = self._pattern(format.between or "")
        own = markers.in_pattern(format.name_pattern)
        self._head = re.compile(rf"\s*+(?:{between})?{own or self._pattern(head)}\s*+", re.S)
        self._tail = re.compile(rf"\s*+{self._pattern(tail)}")
        if pairs := format.pairs:
            self._text_pair, self._json_pair = map(self._pair_pattern, (pairs.text, pairs.json))
            quote = re.escape(markers.mark(pairs.quote))
            key = rf'(?<=[{{,])\s*+(?P<key>[^{{}}\[\],:"{MARK}]++):'
            self._dialect = re.compile(
                rf'{quote}(?P<text>.*?){quote}|"(?:[^"\\]|\\.)*+"|{key}', re.S
            )

    def read(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        """The calls in what follows the format's opening, and the rest. ValueError if malformed."""
        if self._format.call.strip() == JSON_CALL:  # whose keys may come in any order
            text = unmarked(text).lstrip()
            value, at = _DECODER.raw_decode(text)
            calls = list(map(as_call, value if isinstance(value, list) else [value]))
        else:
            calls, at = [], 0
            while head := self._head.match(text, at):
                tool = tools.get(head["name"], Tool(head["name"], {}))
                arguments, at = self._read_arguments(text, head.end(), tool)
                calls.append(as_call({"name": tool.name, "arguments": arguments}))
        if not calls:
            raise ValueError("no call follows")
        return calls, text[at:].lstrip()

    def _read_arguments(self, text: str, at: int, tool: Tool) -> tuple[Any, int]:
        pairs = self._format.pairs
        if pairs is None:
            arguments, at = _DECODER.raw_decode(text, at)
        elif pairs.quote:
            return _DECODER.decode(self._dialect.sub(_as_json, "{" + text[at:])), len(text)
        else:
            arguments = {}
            while pair := self._text_pair.match(text, at) or self._json_pair.match(text, at):
                key, value, at = pair["key"], unmarked(pair["value"]), pair.end()
                if not pairs.json:
                    arguments[key] = _typed(value, Argument(tool.parameters, key), tool.is_strict)
                else:
                    arguments[key] = value if pair.re is self._text_pair else _DECODER.decode(value)
        if not (tail := self._tail.match(text, at)):
            raise ValueError("the call does not end")
        return arguments, tail.end()

    def _pattern(self, text: str) -> str:
        """Models are loose with the spaces between a call's parts."""
        pieces = re.split(r"(\$name|\$id|\$key|\s+)", self._markers.mark(text))
        return "".join(
            _PARTS.get(each, r"\s*+") if at % 2 else re.escape(each)
            for at, each in enumerate(pieces)
        )

    def _pair_pattern(self, pair: str) -> re.Pattern[str]:
        """But a value keeps its own, apart from one line break that the format puts at each end."""
        if not pair:
            return re.compile("(?!)")
        before, after = pair.split("$value")
        gap = r"\n?" * before.endswith("\n")
        before, after = self._pattern(before.rstrip()), self._pattern(after.lstrip())
        return re.compile(rf"\s*+{before}{gap}(?P<value>.*?){gap}{after}", re.S)


def as_call(value: Any) -> Call:
    """From an object with a name and arguments. ValueError if it is not one."""
    name = value.get("name") if isinstance(value, dict) else None
    if isinstance(name, str) and re.fullmatch(NAME, name):  # or it could not be sent back
        arguments = value.get("arguments", value.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = _DECODER.decode(arguments)
        if isinstance(arguments, dict):
            return name, arguments
    raise ValueError("this is not a call")


def write_calls(format: CallFormat, calls: list[Call]) -> str:
    """For a format whose arguments are JSON."""
    head, tail = format.call.split("$arguments")
    written = (
        head.replace("$name", name) + json.dumps(arguments, ensure_ascii=False) + tail
        for name, arguments in calls
    )
    body = (format.between or "").join(written).join(format.around)
    return format.opens + body + format.closes


def _typed(text: str, argument: Argument, is_strict: bool) -> Any:
    if is_strict and not argument.is_bare:  # the grammar has made it JSON
        return _DECODER.decode(text)
    with contextlib.suppress(ValueError):
        is_text = "string" in argument.types
        value = _DECODER.decode(text if is_text else _PYTHONS.get(text.strip(), text))
        if not isinstance(value, str) and (argument.allows(value) or not is_text):
            return value
    return text


def _as_json(match: re.Match[str]) -> str:
    if match["key"] is not None:
        return json.dumps(match["key"].strip()) + ":"
    return match[0] if match["text"] is None else json.dumps(match["text"], ensure_ascii=False)
