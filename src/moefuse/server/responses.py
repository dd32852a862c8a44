"""OpenAI's Responses API, without anything stored."""

import itertools
import time
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from moefuse.hf.text import Part
from moefuse.server.choices import Usage
from moefuse.server.errors import ApiError
from moefuse.server.fields import Fields, Json, Listed, invalid
from moefuse.server.jobs import Job
from moefuse.server.replies import Event, new_id
from moefuse.server.schemas import HINTS, ChatBody, Effort, Name
from moefuse.server.translation import BlockReply, Translated, Translation


class Text(Fields):
    ignored = frozenset({"annotations", "logprobs", "parsed"})
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class Item(Fields):
    ignored = frozenset({"id", "status", "phase", "encrypted_content", "parsed_arguments"})
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Listed[Text] | str | None = None
    summary: Listed[Text] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Listed[Text] | str | None = None


class Function(Fields):
    ignored = frozenset({"output_schema"})
    idle: ClassVar[dict[str, tuple[object, ...]]] = {"defer_loading": (False,)}
    type: Literal["function"]
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class NamedFunction(Fields):
    type: Literal["function"]
    name: Name


class Format(Fields):
    ignored = frozenset({"name", "description", "strict"})
    type: Literal["text", "json_object", "json_schema"]
    schema_: Json | None = Field(None, alias="schema")


class TextOptions(Fields):
    ignored = frozenset({"verbosity"})
    format: Format | None = None


class Reasoning(Fields):
    ignored = frozenset({"summary", "generate_summary"})
    effort: Effort | None = None


class ResponsesBody(Translated):
    ignored = HINTS | {"stream_options", "max_tool_calls", "client_metadata"}
    idle: ClassVar[dict[str, tuple[object, ...]]] = {
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: Listed[Item] | str
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Listed[Function] | None = None
    tool_choice: NamedFunction | Literal["auto", "none", "required"] | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None

    def translated(self, chat: Translation) -> ChatBody:
        chat.sources["messages"] = "input"
        if self.instructions:
            chat.add("instructions", "system", self.instructions)
        if isinstance(self.input, str):
            chat.add("input", "user", self.input)
        else:
            for at, item in enumerate(self.input):
                _add_item(chat, item, f"input[{at}]")
        for tool in self.tools or ():
            chat.add_tool(
                **tool.model_dump(include={"name", "description", "parameters", "strict"})
            )
        choice: object = self.tool_choice
        if isinstance(choice, NamedFunction):
            choice = {"type": "function", "function": {"name": choice.name}}
        chat.fields |= {"tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}
        chat.set("max_tokens", self.max_output_tokens, "max_output_tokens")
        chat.set("reasoning_effort", self.reasoning and self.reasoning.effort, "reasoning.effort")
        if self.text and (format := self.text.format):
            schema = None if format.schema_ is None else {"schema": format.schema_}
            chat.set("response_format", {"type": format.type, "json_schema": schema}, "text.format")
        return chat.body(self)


def _add_item(chat: Translation, item: Item, source: str) -> None:
    if item.type == "function_call":
        chat.add_call(source, item.call_id, item.name, item.arguments)
    elif item.type == "function_call_output":
        chat.add(source, "tool", _joined(item.output), tool_call_id=item.call_id)
    elif item.type == "reasoning":
        chat.add_to_answer(source, "reasoning", _joined(item.content or item.summary))
    elif item.role is None or item.content is None:
        raise invalid(source, "a message needs a role and content")
    elif item.role == "assistant":
        chat.add_to_answer(source, "content", _joined(item.content))
    else:
        chat.add(source, "user" if item.role == "user" else "system", _joined(item.content))


def _joined(content: list[Text] | str | None) -> str:
    return content if isinstance(content, str) else "\n".join(each.text for each in content or ())


_STREAMS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


class ResponsesReply(BlockReply):
    def __init__(self, body: ResponsesBody, job: Job, name: str) -> None:
        super().__init__()
        self._numbers, sampling = itertools.count(), job.requests[0].sampling
        given = body.model_dump(
            include={"instructions", "max_output_tokens", "tools", "tool_choice"}
        )
        self._head: Json = given | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": name,
            "tools": given["tools"] or [],
            "tool_choice": given["tool_choice"] or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "metadata": {},
            "store": False,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
        }

    def begin(self, usage: Usage) -> Iterator[Event]:
        yield self._event("created", response=self._head)
        yield self._event("in_progress", response=self._head)

    def open_block(self, first: Part) -> Iterator[Event]:
        item: Json = {"type": "message", "id": new_id("msg_"), "role": "assistant", "content": []}
        if first.kind == "reasoning":
            item = {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": []}
        elif first.kind == "call":
            item = {"type": "function_call", "id": new_id("fc_"), "call_id": new_id("call_")}
            item |= {"name": first.name, "arguments": ""}
        self.blocks.append(item | {"status": "in_progress"})
        yield self._item_event("added")
        if first.kind != "call":
            yield self._part_event("content_part.added", part=_content(Part(first.kind, "")))

    def extend_block(self, part: Part) -> Iterator[Event]:
        yield self._part_event(f"{_STREAMS[part.kind]}.delta", delta=part.text)

    def close_block(self, whole: Part) -> Iterator[Event]:
        done, filled = f"{_STREAMS[whole.kind]}.done", Json(arguments=whole.text)
        if whole.kind == "call":
            yield self._part_event(done, name=whole.name, **filled)
        else:
            filled = {"content": [_content(whole)]}
            yield self._part_event(done, text=whole.text)
            yield self._part_event("content_part.done", part=_content(whole))
        is_cut = whole.is_open if whole.kind == "call" else self.last.finish_reason == "length"
        self.blocks[-1] = self.blocks[-1] | filled | {"status": _status(is_cut)}
        yield self._item_event("done")

    def closing(self, usage: Usage) -> Iterator[Event]:
        result = self.result(usage)
        yield self._event(result["status"], response=result)

    def failure(self, error: ApiError) -> Iterator[Event]:
        problem = {"code": "server_error" if error.status >= 500 else "invalid_prompt"}
        failed = {"status": "failed", "error": problem | {"message": str(error)}}
        yield self._event("failed", response=self._head | failed)

    def result(self, usage: Usage) -> Json:
        is_cut = self.last.finish_reason == "length"
        return self._head | {
            "status": _status(is_cut),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self.blocks,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.answer,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.answer,
            },
        }

    def _item_event(self, what: str) -> Event:
        at = len(self.blocks) - 1
        return self._event(f"output_item.{what}", output_index=at, item=self.blocks[at])

    def _part_event(self, what: str, **fields: object) -> Event:
        place = {"item_id": self.blocks[-1]["id"], "output_index": len(self.blocks) - 1}
        if self.blocks[-1]["type"] != "function_call":
            place["content_index"] = 0
        if what.startswith("output_text"):
            place["logprobs"] = []
        return self._event(what, **place, **fields)

    def _event(self, what: str, **fields: object) -> Event:
        return {"type": f"response.{what}", "sequence_number": next(self._numbers), **fields}


def _content(part: Part) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if part.kind == "content" else {}
    return {"type": _STREAMS[part.kind], "text": part.text} | more


def _status(is_cut: bool) -> str:
    return "incomplete" if is_cut else "completed"
