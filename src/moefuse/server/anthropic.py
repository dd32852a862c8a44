"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from moefuse.hf.text import Part
from moefuse.server.choices import Usage
from moefuse.server.errors import ApiError
from moefuse.server.fields import Fields, Json, Listed, invalid
from moefuse.server.prompts import reasoning_switch
from moefuse.server.replies import Event, new_id
from moefuse.server.schemas import ChatBody, Effort, Name, TextPart
from moefuse.server.translation import BlockReply, Translated, Translation

ROUTE = "/v1/messages"
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ROLES = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class Block(Fields):
    ignored = frozenset({"cache_control", "citations", "signature", "caller", "parsed_output"})
    type: Literal["text", "thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: Listed[TextPart] | str | None = None
    is_error: bool | None = None


class Turn(Fields):
    role: Literal["system", "user", "assistant"]
    content: Listed[Block] | str


class CustomTool(Fields):
    ignored = frozenset({"cache_control", "eager_input_streaming"})
    type: Literal["custom"] | None = None
    name: Name
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class Choice(Fields):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Fields):
    ignored = frozenset({"budget_tokens", "display"})
    type: Literal["enabled", "adaptive", "disabled"]


class Format(Fields):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class Output(Fields):
    effort: Effort | None = None
    format: Format | None = None


class Metadata(Fields):
    user_id: str | None = None


class MessagesBody(Translated):
    ignored = frozenset({"cache_control", "context_management", "service_tier", "inference_geo"})

    messages: Listed[Turn]
    system: Listed[TextPart] | str | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    stop_sequences: Listed[str] | None = None
    tools: Listed[CustomTool] | None = None
    tool_choice: Choice | None = None
    thinking: Thinking | None = None
    output_config: Output | None = None
    metadata: Metadata | None = None

    def translated(self, chat: Translation) -> ChatBody:
        if self.system:
            chat.add("system", "system", _joined(self.system))
        for at, turn in enumerate(self.messages):
            _add_turn(chat, turn, f"messages[{at}]")
        last = chat.messages[-1] if chat.messages else {}
        if last.get("role") == "assistant" and last["content"] and "tool_calls" not in last:
            chat.set("continue_final_message", True, f"messages[{len(self.messages) - 1}]")
        for tool in self.tools or ():
            own = tool.model_dump(include={"name", "description", "strict"})
            chat.add_tool(**own, parameters=tool.input_schema)
        if choice := self.tool_choice:
            named = {"type": "function", "function": {"name": choice.name}}
            chat.set("tool_choice", _CHOICES.get(choice.type, named), "tool_choice")
            chat.fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
        chat.set("stop", self.stop_sequences, "stop_sequences")
        chat.fields["max_tokens"] = self.max_tokens
        self._translate_options(chat)
        return chat.body(self)

    def _translate_options(self, chat: Translation) -> None:
        if self.metadata and self.metadata.user_id:
            chat.fields["user"] = self.metadata.user_id
        if self.thinking:
            switch = reasoning_switch(self.thinking.type != "disabled")
            chat.fields["chat_template_kwargs"] = switch | (self.chat_template_kwargs or {})
        if output := self.output_config:
            chat.fields["reasoning_effort"] = output.effort
            if output.format:
                format = {"type": "json_schema", "json_schema": {"schema": output.format.schema_}}
                chat.set("response_format", format, "output_config.format")


def _add_turn(chat: Translation, turn: Turn, path: str) -> None:
    content, texts = turn.content, []
    blocks = [Block(type="text", text=content)] if isinstance(content, str) else content
    for at, block in enumerate(blocks):
        source = f"{path}.content[{at}]"
        if _ROLES.get(block.type, turn.role) != turn.role:
            raise invalid(source, f"only the {_ROLES[block.type]}'s messages hold a {block.type}")
        if block.type == "thinking":
            chat.add_to_answer(source, "reasoning", block.thinking)
        elif block.type == "tool_use":
            chat.add_call(source, block.id, block.name, json.dumps(block.input))
        elif block.type == "tool_result":
            result = "Error: " * bool(block.is_error) + _joined(block.content or "")
            chat.add(source, "tool", result, tool_call_id=block.tool_use_id)
        else:
            texts.append(block.text)
    if turn.role == "assistant":
        chat.add_to_answer(path, "content", "\n".join(texts))
    elif texts:
        chat.add(path, turn.role, "\n".join(texts))


def _joined(content: list[TextPart] | str) -> str:
    return content if isinstance(content, str) else "\n".join(each.text for each in content)


def error_body(error: ApiError) -> Json:
    kind = _ERRORS.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


# For each kind of block: the type of its deltas, and the field that holds their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": name}

    def begin(self, usage: Usage) -> Iterator[Event]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {"type": "message_start", "message": self._head | empty | {"usage": _usage(usage)}}

    def open_block(self, first: Part) -> Iterator[Event]:
        block: Json = {"type": "text", "text": ""}
        if first.kind == "reasoning":
            block = {"type": "thinking", "thinking": "", "signature": ""}
        elif first.kind == "call":
            block = {"type": "tool_use", "id": new_id("toolu_"), "name": first.name, "input": {}}
        self.blocks.append(block)
        yield self._event("start", content_block=block)

    def extend_block(self, part: Part) -> Iterator[Event]:
        kind, name = _DELTAS[part.kind]
        yield self._event("delta", delta={"type": kind, name: part.text})

    def close_block(self, whole: Part) -> Iterator[Event]:
        filled = {_DELTAS[whole.kind][1]: whole.text}
        if whole.kind == "call":
            filled = {} if whole.is_open else {"input": json.loads(whole.text)}
        self.blocks[-1] = self.blocks[-1] | filled
        yield self._event("stop")

    def closing(self, usage: Usage) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Iterator[Event]:
        yield error_body(error)

    def result(self, usage: Usage) -> Json:
        return self._head | {"content": self.blocks, "usage": _usage(usage)} | self._ending()

    def _ending(self) -> Json:
        reason, found = _STOP_REASONS[self.last.finish_reason or "stop"], self.last.stop_string
        if found is None or reason != "end_turn":
            return {"stop_reason": reason, "stop_sequence": None}
        return {"stop_reason": "stop_sequence", "stop_sequence": found}

    def _event(self, what: str, **fields: object) -> Event:
        return {"type": f"content_block_{what}", "index": len(self.blocks) - 1, **fields}


def _usage(usage: Usage) -> Json:
    """Here the cached tokens are not among the input's."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.answer,
    }
