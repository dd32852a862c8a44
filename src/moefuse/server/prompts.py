"""From a request's text or messages to token ids."""

from dataclasses import dataclass
from typing import Any, cast

from moefuse.hf.text import Chat, TextError, encode
from moefuse.server.errors import ApiError
from moefuse.server.schemas import ChatBody, CompletionBody, Message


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
    variables = body.chat_template_kwargs or {}
    if taken := chat.reserved & variables.keys():
        raise ApiError(f"chat_template_kwargs cannot set {min(taken)}", "chat_template_kwargs")
    messages = list(map(_plain, body.messages))
    continues, opens = bool(body.continue_final_message), body.add_generation_prompt
    try:
        ids = chat.encode(
            messages,
            variables,
            opens_answer=not continues if opens is None else opens,
            continues=continues,
            framed=bool(body.add_special_tokens),
            limit=limit,
        )
    except TextError as error:
        raise ApiError(str(error), "messages") from None
    return Prompt(ids, messages[-1]["content"] if messages[-1]["role"] == "assistant" else "")


def _plain(message: Message) -> dict[str, Any]:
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
    others = message.model_dump(include={"name", "reasoning_content"}, exclude_none=True)
    return {"role": message.role, "content": content or "", **others}
