"""From a request's text or messages to token ids."""

from dataclasses import dataclass
from typing import Any, cast

from pydantic_core import from_json

from moefuse.hf.text import Chat, TextError, encode
from moefuse.server.errors import ApiError
from moefuse.server.fields import Json, check_containers, invalid
from moefuse.server.schemas import ChatBody, CompletionBody, Message, ToolCall


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    echo: str | None = None  # what `echo` repeats, unless it is the text of the ids


def listed(body: CompletionBody) -> list[str | list[int]]:
    prompt = body.prompt
    is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    return cast(list[str | list[int]], [prompt] if is_single else prompt)


def of_completion(body: CompletionBody, tokenizer: Any, limit: int) -> list[Prompt]:
    special = body.add_special_tokens is not False
    try:
        return [
            Prompt(encode(tokenizer, each, special, limit), each)
            if isinstance(each, str)
            else Prompt(each)
            for each in listed(body)
        ]
    except TextError as error:
        raise ApiError(str(error), "prompt") from None


def of_chat(body: ChatBody, chat: Chat | None, limit: int) -> Prompt:
    if chat is None:
        raise ApiError("this model has no chat template; use /v1/completions", "messages")
    variables, messages, tools = _variables(body, chat), _messages(body), _tools(body)
    if tools or any("tool_calls" in each for each in messages):
        try:
            chat.syntax.check_tools()
        except TextError as error:
            raise ApiError(str(error), "tools" if tools else "messages") from None
    continues, opens = bool(body.continue_final_message), body.add_generation_prompt
    try:
        ids = chat.encode(
            messages,
            variables,
            tools=tools,
            opens_answer=not continues if opens is None else opens,
            continues=continues,
            framed=bool(body.add_special_tokens),
            limit=limit,
        )
    except TextError as error:
        raise ApiError(str(error), "messages") from None
    return Prompt(ids, messages[-1]["content"] if messages[-1]["role"] == "assistant" else "")


def _variables(body: ChatBody, chat: Chat) -> Json:
    given = body.chat_template_kwargs or {}
    if taken := chat.reserved & given.keys():
        raise ApiError(f"chat_template_kwargs cannot set {min(taken)}", "chat_template_kwargs")
    if (effort := body.reasoning_effort) is None:
        return given
    return reasoning_switch(effort != "none") | {"reasoning_effort": effort} | given


def reasoning_switch(is_on: bool) -> Json:
    """Templates know it by one name or the other."""
    return {"enable_thinking": is_on, "thinking": is_on}


def _tools(body: ChatBody) -> list[Json]:
    """Templates take all three fields for granted."""
    shown = (each.function for each in body.tools or () if body.tool_choice != "none")
    return [
        {
            "type": "function",
            "function": {
                "name": each.name,
                "description": each.description or "",
                "parameters": each.arguments,
            },
        }
        for each in shown
    ]


def _messages(body: ChatBody) -> list[Json]:
    calls = (call for message in body.messages for call in message.tool_calls or ())
    check_containers("".join(call.function.arguments for call in calls).encode())
    names: dict[str, str] = {}
    return [_plain(each, f"messages[{at}]", names) for at, each in enumerate(body.messages)]


def _plain(message: Message, path: str, names: dict[str, str]) -> Json:
    """`names` has the tool of each call so far, by its id."""
    role, content = message.role, message.content
    if content is None and role != "assistant":
        raise invalid(f"{path}.content", f"a {role} message needs it")
    if isinstance(content, list):
        content = "\n".join(part.text for part in content)
    plain: Json = {"role": role, "content": content or ""}
    if message.name is not None:
        plain["name"] = message.name
    if reasoning := message.reasoning or message.reasoning_content:
        plain["reasoning_content"] = reasoning
    if calls := message.tool_calls:
        if role != "assistant":
            raise invalid(f"{path}.tool_calls", "only the assistant calls tools")
        names |= {call.id: call.function.name for call in calls}
        plain["tool_calls"] = [
            _call(each, f"{path}.tool_calls[{at}]") for at, each in enumerate(calls)
        ]
    if role == "tool":
        if message.tool_call_id not in names:
            raise invalid(f"{path}.tool_call_id", "no earlier call has this id")
        plain |= {"tool_call_id": message.tool_call_id, "name": names[message.tool_call_id]}
    return plain


def _call(call: ToolCall, path: str) -> Json:
    try:
        arguments = from_json(call.function.arguments or "{}", allow_inf_nan=False)
    except ValueError as error:
        raise invalid(f"{path}.function.arguments", f"this is not JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise invalid(f"{path}.function.arguments", "this is not a JSON object")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
