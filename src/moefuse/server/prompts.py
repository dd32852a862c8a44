"""From a request's text or messages to token ids."""

import inspect
from dataclasses import dataclass
from typing import Any, cast

from moefuse.server.errors import ApiError
from moefuse.server.schemas import ChatBody, CompletionBody, Message

_CHARACTERS_IN_A_TOKEN = 5  # a first guess
_TOKENS_AT_A_CUT = 64  # a word that is cut short may take more tokens than it does whole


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
    return [
        Prompt(_encode(tokenizer, each, special, limit), each)
        if isinstance(each, str)
        else Prompt(each)
        for each in listed(body)
    ]


def of_chat(body: ChatBody, tokenizer: Any, limit: int) -> Prompt:
    if not tokenizer.chat_template:
        raise ApiError("this model has no chat template; use /v1/completions", "messages")
    variables = body.chat_template_kwargs or {}
    # These would be taken as arguments, and `chat_template` would run the client's own code.
    reserved = {"self", "messages", "conversations", "return_assistant_tokens_mask"}
    reserved |= inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents"}
    if taken := reserved & variables.keys():
        raise ApiError(f"chat_template_kwargs cannot set {min(taken)}", "chat_template_kwargs")
    knows_developer = "developer" in str(tokenizer.chat_template)
    messages = [_plain(message, knows_developer) for message in body.messages]
    continues, opens = bool(body.continue_final_message), body.add_generation_prompt
    try:
        text = tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=not continues if opens is None else opens,
            continue_final_message=continues,
            **variables,
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise ApiError(f"the chat template refused the messages: {error}", "messages") from None
    echo = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
    return Prompt(_encode(tokenizer, text, bool(body.add_special_tokens), limit), echo)


def _encode(tokenizer: Any, text: str, special: bool, limit: int) -> list[int]:
    """Stops early at a start of the text that is already beyond `limit` tokens."""
    size = _CHARACTERS_IN_A_TOKEN * limit
    while True:
        ids = tokenizer(text[:size], add_special_tokens=special, verbose=False).input_ids
        if size >= len(text) or len(ids) > limit + _TOKENS_AT_A_CUT:
            return ids
        size *= 2


def _plain(message: Message, knows_developer: bool) -> dict[str, Any]:
    message.refuse_unsupported("messages.")
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(f"a {message.role} message needs content", "messages")
    if isinstance(content, list):
        if any(part.type != "text" or part.text is None for part in content):
            raise ApiError(
                'every part of a message must be {"type": "text", "text": ...}', "messages"
            )
        content = "\n".join(part.text or "" for part in content)
    role = "system" if message.role == "developer" and not knows_developer else message.role
    others = message.model_dump(include={"name", "reasoning_content"}, exclude_none=True)
    return {"role": role, "content": content or "", **others}
