"""Which formats a checkpoint uses, found by trying its chat template."""

import contextlib
import functools
import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

from transformers.utils.chat_parsing.response_templates import load_response_template

from moefuse.checkpoints.errors import one_line
from moefuse.hf.text.calls import CallReader
from moefuse.hf.text.encoding import TextError
from moefuse.hf.text.formats import CALL_FORMATS, REASONING_FORMATS, ReasoningFormat
from moefuse.hf.text.grammar import Grammar, GrammarError
from moefuse.hf.text.markers import Markers
from moefuse.hf.text.reading import CALLS_FIELD, REASONING_FIELDS, Reading
from moefuse.hf.text.template import Template
from moefuse.hf.text.tools import Expected, Json

_PROBE_ID, _DESCRIPTION, _VALUE = "000000000", "40917", "58236"
_PROBE_TOOL = {
    "name": "probe",
    "description": _DESCRIPTION,
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "-"}}},
}
_TAIL_TOKENS = 32


class Syntax:
    """A known format comes before the checkpoint's response template, which cannot constrain."""

    def __init__(self, template: Template) -> None:
        tokenizer = self._tokenizer = template.tokenizer
        self.sample, self.quotes_arguments = _render_probe(template)
        self.shows_tools, self.shows_calls = _DESCRIPTION in self.sample, _VALUE in self.sample
        added = {each.content: id for id, each in tokenizer.added_tokens_decoder.items()}
        self.calls = next((row for row in CALL_FORMATS.values() if row.sign in self.sample), None)
        self._own = None if self.calls else _own_template(tokenizer)
        self.reasoning = _reasoning_format(template.source, added, self._own)

        def spelled(*rows: Any) -> str:
            return " ".join(_texts([astuple(row) for row in rows if row is not None]))

        self.markers = Markers(added, spelled(self.reasoning, self.calls))
        self._reasoning_markers = Markers(added, spelled(self.reasoning))
        own = json.dumps(self._own and tokenizer.response_template, ensure_ascii=False)
        self.own_markers = Markers(added, own.replace("\\", ""), are_marked=False)
        ends = self.calls.ends if self.calls else ()
        self.ends = frozenset(added[each] for each in ends if each in added)
        self._call_reader = CallReader(self.calls, self.markers) if self.calls else None
        self._template = functools.cache(self._make_template)

    def check_tools(self) -> None:
        if self.calls is None and not (self._own and CALLS_FIELD in self._own.fields):
            raise TextError(
                "this model's format for tool calls is unknown: its chat template writes none that "
                "moefuse knows, and tokenizer_config.json has no response_template that reads one"
            )

    def reading(self, prompt: Sequence[int], expected: Expected, begun: str = "") -> Reading:
        """`begun` is the last message, if the answer goes on from it."""
        if self._own and not expected.is_constrained:
            prefix = self._own.truncate_past_last_anchor(self._decode(prompt))
            return Reading(expected, self.own_markers, self._own, prefix)
        calls = self.calls if expected.tools else None
        markers = self.markers if calls else self._reasoning_markers
        if self.reasoning and self._reasoning_state(prompt) == "open":
            begun = self.reasoning.opens
        template, closes = self._template(calls is not None), calls.closes if calls else ""
        return Reading(expected, markers, template, markers.mark(begun), self._call_reader, closes)

    def grammar(self, prompt: Sequence[int], expected: Expected) -> str:
        if expected.tools and self.calls is None:
            raise GrammarError(
                "this model's response template can read calls, but not constrain them"
            )
        state = self._reasoning_state(prompt)
        return Grammar(self.markers).text(expected, self.calls, self.reasoning, state)

    def _reasoning_state(self, prompt: Sequence[int]) -> str:
        """Whether the template has left it "open", or "closed", or to the model: "free"."""
        tail, row = self._decode(prompt[-_TAIL_TOKENS:]).rstrip(), self.reasoning
        if row is None or (tail.endswith(row.closes) and not row.next_message):
            return "closed"
        return "open" if tail.endswith(row.opens) else "free"

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def _make_template(self, has_calls: bool) -> Any:
        mark, in_pattern = self.markers.mark, self.markers.in_pattern
        fields: dict[str, Json] = {}
        if row := self.reasoning:
            # Later on, an answer may well mention the marker.
            opens = r"\A\s*" * (not row.next_message) + re.escape(mark(row.opens))
            fields["reasoning"] = {"open_pattern": opens, "close": mark(row.closes)}
            if row.headers:
                fields["header"] = {"open_pattern": in_pattern(row.headers), "close_pattern": ""}
        if has_calls and (calls := self.calls):
            spelled = (re.escape(each) for each in (calls.opens, calls.also_opens) if each)
            opening = in_pattern(calls.opens_pattern or "|".join(spelled))
            fields[CALLS_FIELD] = {"open_pattern": f"(?P<it>{opening})", "transform": "{it}"}
            if calls.closes:
                fields[CALLS_FIELD]["close"] = mark(calls.closes)
        if not fields:
            return None
        spec = {"start_anchor_pattern": r"\A", "fields": fields | {"content": {}}}
        return load_response_template(spec)


def _render_probe(template: Template) -> tuple[str, bool]:
    """A round trip with a tool, and whether the template needs the arguments as a string."""
    tools = [{"type": "function", "function": _PROBE_TOOL}]
    for arguments in {"key": _VALUE}, json.dumps({"key": _VALUE}):
        function = {"name": "probe", "arguments": arguments}
        call = {"id": _PROBE_ID, "type": "function", "function": function}
        messages: list[Json] = [
            {"role": "user", "content": "-"},
            {"role": "assistant", "content": "", "reasoning_content": "-", "tool_calls": [call]},
            {"role": "tool", "content": "-", "name": "probe", "tool_call_id": _PROBE_ID},
        ]
        with contextlib.suppress(Exception):  # a template is a program, and may raise anything
            text = template.render(messages, tools=tools, add_generation_prompt=True)
            return text, isinstance(arguments, str)
    return "", False


def _own_template(tokenizer: Any) -> Any:
    if (spec := getattr(tokenizer, "response_template", None)) is None:
        return None
    try:
        return load_response_template(spec)
    except (ValueError, TypeError) as error:  # it may be meant for a later transformers
        message = f"tokenizer_config.json's response_template is not used: {one_line(error)}"
        warnings.warn(message, stacklevel=2)
        return None


def _reasoning_format(source: str, added: dict[str, int], own: Any) -> ReasoningFormat | None:
    for row in REASONING_FORMATS:
        if row.opens in source or row.opens in added:
            return row
    for name in REASONING_FIELDS if own else ():
        if (field := own.fields.get(name)) and field.open_literals and field.close_literals:
            return ReasoningFormat(field.open_literals[0].strip(), field.close_literals[0].strip())
    return None


def _texts(value: object) -> list[str]:
    if isinstance(value, tuple | list):
        return [text for each in value for text in _texts(each)]
    return [value] if isinstance(value, str) else []
