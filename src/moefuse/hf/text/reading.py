"""Takes an answer apart into reasoning, content and tool calls, while its text arrives."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from moefuse.hf.text.calls import Call, CallReader, as_call, as_json
from moefuse.hf.text.markers import NO_MARKERS, Markers, unmarked
from moefuse.hf.text.parts import CallStream, Part
from moefuse.hf.text.tools import Expected

REASONING_FIELDS = "reasoning_content", "reasoning", "thinking"
CALLS_FIELD = "tool_calls"
_MALFORMED = ValueError, KeyError, RecursionError


class MalformedCall(Exception):
    """Names the tool. Pieces of the call have been given out, so it cannot become content."""


@dataclass(frozen=True)
class Reading:
    """How the answers to one prompt are read."""

    expected: Expected
    markers: Markers = NO_MARKERS
    template: Any = None  # a response template of transformers', which finds the regions
    prefix: str = ""  # what the prompt holds of the answer
    calls: CallReader | None = None  # without it the template reads calls, and not just openings
    closes_calls: str = ""


class Reader:
    """Line breaks that only set two parts apart are dropped. A malformed call is content.

    If it `streams_calls`, they come in pieces, and one that is cut short stays open.
    """

    def __init__(self, reading: Reading, streams_calls: bool = False) -> None:
        self._reading, self._parser = reading, None
        self._field, self._call_text = "content", ""
        self._breaks, self._is_fresh = "", False
        self._streams_calls = streams_calls
        self._stream = self._new_stream()
        if reading.template is not None:
            tools = () if reading.calls else reading.expected.tools.values()
            typed: list[Any] = [
                {"name": each.name, "parameters": each.parameters} for each in tools
            ]
            try:
                self._parser = ResponseParser(reading.template, reading.prefix, tools=typed)
                list(self._parts(self._parser.initial_events))
            except _MALFORMED:
                self._parser = None

    @property
    def is_reasoning(self) -> bool:
        return self._field in REASONING_FIELDS

    def add(self, text: str) -> list[Part]:
        if self._parser is None:
            return [Part("content", unmarked(text))] if text else []
        try:
            events = self._parser.feed(text)
        except _MALFORMED:  # only a checkpoint's own template reads a region, and so raises
            return self._give_up(text)
        parts = list(self._parts(events))
        if self._stream and self._call_text:
            parts += self._stream.add(self._call_text)
        return parts

    def end(self, is_cut: bool) -> list[Part]:
        """A call that was cut short may look whole, and must not be run."""
        if self._parser is None:
            return []
        try:
            _, events = self._parser.finalize()
        except _MALFORMED:
            return self._give_up("")
        return list(self._parts(events, is_end=True, is_cut=is_cut))

    def _new_stream(self) -> CallStream | None:
        calls, tools = self._reading.calls, self._reading.expected.tools
        return CallStream(calls, tools) if calls and self._streams_calls else None

    def _give_up(self, text: str) -> list[Part]:
        self._parser, self._field = None, "content"
        return self.add(self._call_text + text)

    def _parts(
        self, events: list[dict[str, Any]], is_end: bool = False, is_cut: bool = False
    ) -> Iterator[Part]:
        for event in events:
            field = event["field"]
            if event["type"] == "region_chunk":
                if field == CALLS_FIELD:
                    self._call_text += event["text"]
                else:
                    yield from self._text(event["text"])
            elif event["type"] == "region_open":
                self._enter(field)
            elif field == CALLS_FIELD:
                self._enter("content")
                yield from self._calls(event["value"], is_end, is_cut)
            else:
                is_last = is_end and event is events[-1]
                if is_last and self._breaks and not self.is_reasoning:
                    yield Part("content", self._breaks)
                self._enter("content")

    def _enter(self, field: str) -> None:
        if field != self._field:
            self._field, self._breaks, self._is_fresh = field, "", True

    def _text(self, text: str) -> Iterator[Part]:
        text = unmarked(text.lstrip("\n") if self._is_fresh else self._breaks + text)
        kept = text.rstrip("\n")
        self._breaks = text[len(kept) :]
        if kept:
            self._is_fresh = False
            yield Part("reasoning" if self.is_reasoning else "content", kept)

    def _calls(self, value: Any, is_end: bool, is_cut: bool) -> Iterator[Part]:
        text, self._call_text = self._call_text, ""
        stream, self._stream = self._stream, self._new_stream()
        closes = self._reading.closes_calls
        needs_close = closes or self._reading.calls is None  # or else JSON shows where it ends
        try:
            if (is_cut and needs_close) or not self._reading.expected.tools:
                raise ValueError("no call can be made")
            calls, rest = self._read_calls(text, value)
            parts = [Part("call", as_json(arguments), name) for name, arguments in calls]
            parts = stream.rest(text, parts) if stream else parts
        except _MALFORMED:
            if stream and stream.open_call:
                if is_cut:
                    return
                raise MalformedCall(stream.open_call) from None
            opens = value if self._reading.calls else ""
            parts, rest = [], opens + text + closes * (not is_end)
        yield from parts
        yield from self._text(rest)

    def _read_calls(self, text: str, value: Any) -> tuple[list[Call], str]:
        if self._reading.calls is not None:
            return self._reading.calls.read(text, self._reading.expected.tools)
        listed = value if isinstance(value, list) else [value]
        inner = (each.get("function", each) if isinstance(each, dict) else each for each in listed)
        return list(map(as_call, inner)), ""
