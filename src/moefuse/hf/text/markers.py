"""Which of a tokenizer's added tokens give a conversation its structure."""

import re
from collections.abc import Mapping
from typing import Any

MARK = "\ud800"  # which no decoded text holds

# As in <think>, [/THINK], <|START_THINKING|>, <|end_of_thought|>, <|inner_prefix|> and <channel|>.
_REASONING = re.compile(
    r"think|thought|reason|channel|inner_(pre|suf)fix|\W(start_|end_)?(response|answer)\W*$", re.I
)
# gpt-oss writes its reasoning and its answer as messages, each to a channel.
_CHANNEL = "<|channel|>"
_AROUND_CHANNELS = {"<|start|>", "<|constrain|>", "<|message|>", "<|end|>"}
_ANALYSIS, _FINAL = (f"{_CHANNEL}{name}<|message|>" for name in ("analysis", "final"))
_TAG = re.compile(r"[<\[\N{FULLWIDTH VERTICAL LINE}\N{WHITE LEFT-POINTING TRIANGLE}].+[^\w\s]")


class Markers:
    """The added tokens that a format's `texts` hold.

    In an answer each is marked, so that the same characters in ordinary tokens stay text.
    """

    def __init__(self, added: Mapping[str, int], texts: str, are_marked: bool = True) -> None:
        self.ids = {
            text: id for text, id in added.items() if text in texts and _TAG.fullmatch(text)
        }
        self.are_marked = are_marked
        longest_first = sorted(self.ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> list[str]:
        """Ordinary text and markers, in turn."""
        return self._pattern.split(text)

    def mark(self, text: str) -> str:
        return self._pattern.sub(MARK + r"\1", text)

    def in_pattern(self, pattern: str) -> str:
        for text in self.ids:
            pattern = pattern.replace(re.escape(text), MARK + re.escape(text))
        return pattern


NO_MARKERS = Markers({}, "")


def unmarked(text: str) -> str:
    return text.replace(MARK, "")


def hidden_tokens(tokenizer: Any) -> dict[int, str]:
    """The special tokens that an answer's text leaves out: all but those around reasoning."""
    added = tokenizer.added_tokens_decoder
    spelled = {token.content for token in added.values()}
    kept = _AROUND_CHANNELS if _CHANNEL in spelled else set()
    # Solar's reasoning has no closing tag: it is a message, and the answer is the next one.
    if (solar := {"<|begin|>", "<|think|>", "<|content|>", "<|end|>"}) <= spelled:
        kept = solar
    return {
        id: token.content
        for id, token in added.items()
        if token.special and not _REASONING.search(token.content) and token.content not in kept
    }


def control_tokens(tokenizer: Any, conversation: str) -> dict[str, int]:
    """The tokens that users must not be able to type, given a template and its `conversation`s.

    DeepSeek's role markers and Qwen's <tool_response> are not flagged as special, so any tag that
    the template writes counts too. Words and spaces stay what the tokenizer makes them.
    """

    def parts_turns(text: str) -> bool:
        is_tag = re.fullmatch(r"[^\w\s].*\w.*[^\w\s]", text)
        return bool(is_tag) and text in conversation

    return {
        token.content: id
        for id, token in tokenizer.added_tokens_decoder.items()
        if token.content.strip() and (token.special or parts_turns(token.content))
    }


def within_answers(
    tokenizer: Any, controls: Mapping[str, int], known: set[str], turns: str
) -> list[str]:
    """The unflagged `controls` that only give an answer its parts, as <think> and <tool_call> do.

    Ordinary prompts mention them, and they begin no turn. `turns` are plain conversations.
    """
    added = tokenizer.added_tokens_decoder
    return [
        text
        for text, id in controls.items()
        if not added[id].special
        and (_REASONING.search(text) or (text in known and text not in turns))
        and sum(text in other for other in controls) == 1
    ]


def without_channels(answer: str) -> str:
    """An earlier answer as gpt-oss's template takes it, which refuses one with its channels."""
    if _FINAL in answer:
        return answer.rpartition(_FINAL)[2]
    return "" if answer.startswith(_ANALYSIS) else answer  # it ended while still reasoning
