"""What the other APIs share: each becomes a chat, and is answered in blocks."""

import abc
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pydantic_core import to_json

from moefuse.hf.text import Part
from moefuse.server.choices import Delta, Usage
from moefuse.server.errors import ApiError
from moefuse.server.fields import Json
from moefuse.server.replies import Event, Reply
from moefuse.server.schemas import Body, ChatBody, Common


@dataclass
class Translation:
    """A chat's fields, and where each stood in the request, so that an error can name that."""

    fields: Json = field(default_factory=dict)
    messages: list[Json] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)

    def set(self, name: str, value: object, source: str) -> None:
        self.fields[name], self.sources[name] = value, source

    def add(self, source: str, role: str, content: str, **more: object) -> None:
        if role == "system" and [each["role"] for each in self.messages[:2]] == ["system"]:
            self.messages[0]["content"] += f"\n\n{content}"  # many templates take only one
        else:
            self.sources[f"messages[{len(self.messages)}]"] = source
            self.messages.append({"role": role, "content": content, **more})

    def add_to_answer(self, source: str, name: str, text: str) -> None:
        answer = self._answer(source)
        answer[name] = "\n".join(filter(None, (answer.get(name), text)))

    def add_call(
        self, source: str, id: str | None, name: str | None, arguments: str | None
    ) -> None:
        calls = self._answer(source).setdefault("tool_calls", [])
        self.sources[f"messages[{len(self.messages) - 1}].tool_calls[{len(calls)}]"] = source
        calls.append({"id": id, "function": {"name": name, "arguments": arguments}})

    def add_tool(self, **function: object) -> None:
        tools = self.fields.setdefault("tools", [])
        self.sources[f"tools[{len(tools)}]"] = f"tools[{len(tools)}]"
        tools.append({"type": "function", "function": function})

    def body(self, given: "Translated") -> ChatBody:
        common = given.model_dump(include=set(Translated.model_fields), exclude_none=True)
        return ChatBody.parse(to_json(common | self.fields | {"messages": self.messages}))

    def traced(self, error: ApiError) -> ApiError:
        steps = itertools.accumulate(re.split(r"(?=[.\[])", error.param or ""))
        if not (known := [each for each in steps if each in self.sources]):
            return error
        source = self.sources[known[-1]]
        message = re.sub(rf"^{re.escape(error.param or '')}(?=:)", source, str(error))
        return ApiError(message, source, status=error.status, code=error.code)

    def _answer(self, source: str) -> Json:
        """Its reasoning, its text and its calls come one by one, and make one message."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.add(source, "assistant", "")
        return self.messages[-1]


class Translated(Common, abc.ABC):
    chat_template_kwargs: Json | None = None

    @abc.abstractmethod
    def translated(self, chat: Translation) -> Body: ...


class BlockReply(Reply):
    """A run of reasoning or of content is one block, and so is each call."""

    def __init__(self) -> None:
        self._parts: list[Part] = []  # of the open block
        self.blocks: list[Json] = []
        self.last = Delta(0)

    @abc.abstractmethod
    def begin(self, usage: Usage) -> Iterator[Event]: ...

    @abc.abstractmethod
    def open_block(self, first: Part) -> Iterator[Event]: ...

    @abc.abstractmethod
    def extend_block(self, part: Part) -> Iterator[Event]: ...

    @abc.abstractmethod
    def close_block(self, whole: Part) -> Iterator[Event]: ...

    @abc.abstractmethod
    def result(self, usage: Usage) -> Json: ...

    def events(self, delta: Delta, usage: Usage) -> Iterator[Event]:
        self.last = delta
        if delta.is_first:
            yield from self.begin(usage)
        for part in delta.parts:
            if not self._parts or part.name or part.kind != self._parts[0].kind:
                yield from self._close()
                yield from self.open_block(part)
            self._parts.append(part)
            yield from self.extend_block(part)
        if delta.finish_reason:
            yield from self._close()

    def whole(self, deltas: list[Delta], usage: Usage) -> Json:
        for _ in self.events(deltas[0], usage):
            pass
        return self.result(usage)

    def _close(self) -> Iterator[Event]:
        parts, self._parts = self._parts, []
        if parts:
            text = "".join(each.text for each in parts)
            yield from self.close_block(replace(parts[-1], text=text, name=parts[0].name))
