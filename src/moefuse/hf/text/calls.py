"""Reads and writes the tool calls of one format."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from moefuse.hf.text.formats import JSON_CALL, CallFormat
from moefuse.hf.text.markers import MARK, Markers, unmarked
from moefuse.hf.text.tools import NAME, Argument, Json, Tool

Call = tuple[str, Json]  # a name and its arguments

ID = "[0-9A-Za-z]{1,9}"
_PARTS = {"$name": r"(?P<name>[\w.-]++)", "$id": ID, "$key": r"(?P<key>[^\n]+?)"}
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_OWN_ID = rf', "id": "{ID}"'  # which Mistral v3 may add after the arguments
_SCALAR = re.compile(r'"(?:[^"\\]|\\.)*+"?|(?P<number>[-0-9][-+.0-9eE]*+)', re.S)  # or its start
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}


def _finite(text: str) -> float:
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))


def _refuse(constant: str) -> None:
    raise ValueError(f"JSON has no {constant}")


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_refuse, strict=False)


class CallReader:
    def __init__(self, format: CallFormat, markers: Markers) -> None:
        self._format, self._markers = format, markers
        head, tail = format.call.split("$arguments")
        before = "|".join(map(self._pattern, (format.between or "", format.around[0])))
        own = markers.in_pattern(format.name_pattern) or self._pattern(head.lstrip())
        self._head = re.compile(rf"\s*+(?:{before})?\s*+{own}\s*+", re.S)
        # Where nothing ends the pairs, a broken one must not pass for the text after the call.
        is_last = format.pairs is not None and not tail
        self._tail = re.compile(rf"(?:{_OWN_ID})?\s*+{self._pattern(tail)}" + r"\Z" * is_last)
        if pairs := format.pairs:
            self._text_pair, self._json_pair = map(self._pair_pattern, (pairs.text, pairs.json))
            opens, closes = pairs.text.split("$value")
            self._open_pair = self._pair_pattern(f"{opens}$value")
            self._held = len(markers.mark(closes))  # so much of a value may be its end
            self._quote = markers.mark(pairs.quote)
            quote = re.escape(self._quote)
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
            for name, arguments, end in self._scan(text, tools):
                if end is None:
                    raise ValueError("the call does not end")
                calls.append(as_call({"name": name, "arguments": _DECODER.decode(arguments)}))
                at = end
        if not calls:
            raise ValueError("no call follows")
        return calls, text[at:].lstrip()

    def begun(self, text: str, tools: Mapping[str, Tool]) -> Iterator[tuple[str, str]]:
        """The calls that an unfinished text begins, with as much of their JSON as is sure."""
        with contextlib.suppress(ValueError, RecursionError):  # `read` has the last word
            for name, arguments, _ in self._scan(text, tools):
                if not (re.fullmatch(NAME, name) and arguments.startswith("{")):
                    return
                yield name, _SCALAR.sub(_standard, unmarked(arguments))

    def _scan(self, text: str, tools: Mapping[str, Tool]) -> Iterator[tuple[str, str, int | None]]:
        """Each call's name, its arguments in JSON, and its end, unless the text ends first."""
        at: int | None = 0
        while at is not None and (head := self._head.match(text, at)):
            tool = tools.get(head["name"], Tool(head["name"], {}))
            arguments, at = self._arguments(text, head.end(), tool)
            yield tool.name, arguments, at

    def _arguments(self, text: str, at: int, tool: Tool) -> tuple[str, int | None]:
        if (pairs := self._format.pairs) is None:
            try:
                end = _DECODER.raw_decode(text, at)[1]
            except ValueError:
                return text[at:], None
            tail = self._tail.match(text, end)
            return text[at:end], tail and tail.end()
        if pairs.quote:
            return self._quoted(text, at)
        members = []
        while pair := self._text_pair.match(text, at) or self._json_pair.match(text, at):
            key, value, at = pair["key"], unmarked(pair["value"]), pair.end()
            if not pairs.json:
                value = _typed(value, Argument(tool.parameters, key), tool.is_strict)
            elif pair.re is self._json_pair:
                value = _DECODER.decode(value)
            members.append(as_json({key: value})[1:-1])
        if tail := self._tail.match(text, at):
            return "{" + ", ".join(members) + "}", tail.end()
        if pair := self._open_pair.match(text, at):
            key, value = pair["key"], unmarked(text[pair.start("value") : -self._held])
            if pairs.json or _is_surely_text(value, Argument(tool.parameters, key), tool.is_strict):
                members += [as_json({key: value})[1:-2]] * bool(value)
        return "{" + ", ".join(members), None

    def _quoted(self, text: str, at: int) -> tuple[str, int | None]:
        """Until the arguments are whole, they are sure as far as the last string goes."""
        quote, whole = self._quote, self._dialect.sub(_from_dialect, "{" + text[at:])
        with contextlib.suppress(ValueError):
            _DECODER.decode(whole)
            return whole.rstrip(), len(text)
        *pieces, last = text[at:].split(quote)
        pieces += [last[: -self._held]] * (len(pieces) % 2)
        return self._dialect.sub(_from_dialect, "{" + quote.join([*pieces, ""]))[:-1], None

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


def as_json(arguments: Json) -> str:
    """ValueError for what could not be sent back, such as half a surrogate pair."""
    return unmarked(json.dumps(arguments, ensure_ascii=False, allow_nan=False)).encode().decode()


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


def _is_surely_text(begun: str, argument: Argument, is_strict: bool) -> bool:
    """Whether `_typed` will leave a value that begins so as it is."""
    is_text = argument.types - {"null"} == {"string"} and (argument.is_bare or not is_strict)
    return is_text and not "null".startswith(begun.strip())


def _standard(scalar: re.Match[str]) -> str:
    """What `_DECODER` forgives, as any parser takes it: a string's line breaks, a huge number."""
    if (number := scalar["number"]) is None:
        return scalar[0].translate(_ESCAPES)
    return "" if scalar.end() == len(scalar.string) else json.dumps(_DECODER.decode(number))


def _from_dialect(match: re.Match[str]) -> str:
    if match["key"] is not None:
        return json.dumps(match["key"].strip()) + ":"
    return match[0] if match["text"] is None else json.dumps(match["text"], ensure_ascii=False)
