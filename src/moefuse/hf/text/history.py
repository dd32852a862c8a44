"""Earlier turns and the tools, in the form that a checkpoint's chat template can write."""

import json
from collections.abc import Iterator

from moefuse.hf.text import markers
from moefuse.hf.text.calls import write_calls
from moefuse.hf.text.encoding import TextError
from moefuse.hf.text.formats import CallFormat
from moefuse.hf.text.reading import REASONING_FIELDS
from moefuse.hf.text.syntax import Syntax
from moefuse.hf.text.template import Message
from moefuse.hf.text.tools import Json

_TOOLS = """You can call these tools. Each is given with the JSON schema of its arguments.

{tools}

To call one, write exactly this, with the tool's name and its arguments:
{example}"""


def adapted(syntax: Syntax, messages: list[Message], tools: list[Json]) -> list[Message]:
    row = syntax.calls
    if row and row.ids:
        messages = list(_numbered(messages, row.ids))
    if row and row.between is None:
        messages = list(_one_call_at_a_time(messages))
    messages = [_answer(syntax, each) if each["role"] == "assistant" else each for each in messages]
    if row and tools and not syntax.shows_tools:
        return _with_tools(messages, tools, row)
    return messages


def _numbered(messages: list[Message], ids: str) -> Iterator[Message]:
    renamed: dict[str, str] = {}
    index = 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            renamed[call["id"]] = ids.format(name=call["function"]["name"], index=index)
            calls.append(call | {"id": renamed[call["id"]]})
            index += 1
        if "tool_call_id" in message:
            message = message | {"tool_call_id": renamed[message["tool_call_id"]]}
        yield message | {"tool_calls": calls} if calls else message


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    """Each call stands before its result, since the template would drop all but the first."""
    waiting: dict[str, Message] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            yield from waiting.values()
            waiting = {
                call["id"]: ({"role": "assistant", "content": ""} if at else message)
                | {"tool_calls": [call]}
                for at, call in enumerate(calls)
            }
            continue
        if message.get("tool_call_id") in waiting:
            yield waiting.pop(message["tool_call_id"])
        elif message["role"] != "tool":
            yield from waiting.values()
            waiting = {}
        yield message
    yield from waiting.values()


def _answer(syntax: Syntax, message: Message) -> Message:
    message, row, calls = dict(message), syntax.calls, message.get("tool_calls")
    if reasoning := message.get("reasoning_content"):
        if calls and syntax.reasoning and syntax.reasoning.next_message:  # it takes one of the two
            reasoning, message["content"] = f"{reasoning}\n{message['content']}".strip(), ""
        message |= dict.fromkeys(REASONING_FIELDS, reasoning)
    if not calls:
        return message
    written = [(each["function"]["name"], each["function"]["arguments"]) for each in calls]
    if row and row.pairs:
        _check_values(syntax.markers, row.pairs.text, written)
    if row and not syntax.shows_calls:
        message["content"] += write_calls(row, written)
        del message["tool_calls"]
    elif syntax.quotes_arguments:
        message["tool_calls"] = [
            call | {"function": {"name": name, "arguments": json.dumps(each, ensure_ascii=False)}}
            for call, (name, each) in zip(calls, written, strict=True)
        ]
    return message


def _check_values(known: markers.Markers, pair: str, calls: list[tuple[str, Json]]) -> None:
    """Where ordinary text ends a value, a value that holds it could add arguments of its own."""
    closes = pair.partition("$value")[2].strip()
    if known.mark(closes) == closes:
        for name, arguments in calls:
            if closes in json.dumps(arguments):
                raise TextError(f"a call of {name} holds {closes}, which this model cannot quote")


def _with_tools(messages: list[Message], tools: list[Json], row: CallFormat) -> list[Message]:
    """DeepSeek-V3's templates leave it to the system message to list them."""
    listed = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools)
    text = _TOOLS.format(tools=listed, example=write_calls(row, [("NAME", {"KEY": "VALUE"})]))
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]
