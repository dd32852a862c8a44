"""The one path from messages to ids."""

import contextlib
import inspect
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from moefuse.hf.text import history, markers
from moefuse.hf.text.encoding import ControlTokens, TextError
from moefuse.hf.text.syntax import Syntax
from moefuse.hf.text.template import Message, Template
from moefuse.hf.text.tools import Json


class Chat:
    """Only the template and the content of the assistant's messages can write a turn."""

    def __init__(self, template: Template) -> None:
        self._template, tokenizer = template, template.tokenizer
        syntax = self.syntax = Syntax(template)
        turns = ""
        for roles in ["user"], ["system", "user"], ["user", "assistant", "user"]:
            with contextlib.suppress(Exception):  # not every template takes each of them
                turns += template.render_probe(*roles)
        own = syntax.markers.ids | syntax.own_markers.ids
        ids = markers.control_tokens(tokenizer, template.source + syntax.sample + turns) | own
        self._controls = ControlTokens(tokenizer, ids)
        parts = {text for text, id in syntax.markers.ids.items() if id not in syntax.ends}
        self._mentioned = markers.within_answers(tokenizer, ids, parts, turns)
        # As variables these would be taken for arguments, and `chat_template` would be run.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters.keys()
        self.reserved = {"self", "messages", "conversations", "return_assistant_tokens_mask"}
        self.reserved |= arguments - {"documents"}
        tags = set(re.findall(r"""[<\[][^\s<>\[\]'"]+[>\]]""", template.source))
        self._tags = re.compile(f"({'|'.join(map(re.escape, tags)) or '(?!)'})")

    def encode(
        self,
        messages: list[Message],
        variables: dict[str, Any] | None = None,
        *,
        tools: list[Json] | None = None,
        opens_answer: bool = True,
        continues: bool = False,
        framed: bool = False,
        limit: int | None = None,
    ) -> list[int]:
        """`continues` leaves the last message open. `framed` and `limit` are as for `encode`."""
        controls, closed = self._controls, len(messages) - continues
        messages = [*map(self._as_template_takes, messages[:closed]), *messages[closed:]]

        def render(mask: Callable[[str], str]) -> str:
            given = [self._masked_message(each, mask) for each in messages]
            shown = _masked(tools, mask)
            given = history.adapted(self.syntax, given, shown)
            options = {"add_generation_prompt": opens_answer, "continue_final_message": continues}
            options |= {"tools": shown} if shown else {}
            try:
                return self._template.render(given, **options, **_masked(variables or {}, mask))
            except Exception as error:  # a template is a program, and may raise anything
                problem = controls.unmask(str(error))
                raise TextError(f"the chat template refused the messages: {problem}") from None

        text = render(controls.mask_tokens)
        ids = controls.encode(text, framed, limit)
        if limit is not None and len(ids) > limit:
            return ids
        # A template may also join pieces into a token. Masking more prevents that. The tags that it
        # names are spared, since it may look for them in a message.
        with contextlib.suppress(TextError):
            safer = render(lambda each: controls.mask_beginnings(each, self._tags))
            if Counter(controls.find(text)) - Counter(controls.find(safer)):
                return controls.encode(safer, framed, limit)
        return ids

    def _as_template_takes(self, message: Message) -> Message:
        if message["role"] == "developer" and "developer" not in self._template.source:
            return message | {"role": "system"}
        if message["role"] == "assistant":
            return message | {"content": markers.without_channels(message["content"])}
        return message

    def _masked_message(self, message: Message, mask: Callable[[str], str]) -> Message:
        masked = _masked(message, mask)
        if message["role"] == "assistant":
            masked["content"] = message["content"]
        elif message["role"] != "tool":
            for tag in self._mentioned:
                masked["content"] = masked["content"].replace(mask(tag), tag)
        return masked


def _masked(value: Any, mask: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_masked(name, mask): _masked(each, mask) for name, each in value.items()}
    if isinstance(value, list):
        return [_masked(each, mask) for each in value]
    return mask(value) if isinstance(value, str) else value
