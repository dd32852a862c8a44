"""Which of a tokenizer's added tokens give a conversation its structure."""

import re
from typing import Any

# As in <think>, [/THINK], <|START_THINKING|>, <|end_of_thought|>, <|inner_prefix|> and <channel|>.
_REASONING = re.compile(
    r"think|thought|reason|channel|inner_(pre|suf)fix|\W(start_|end_)?(response|answer)\W*$", re.I
)
# gpt-oss writes its reasoning and its answer as messages, each to a channel.
_CHANNEL = "<|channel|>"
_AROUND_CHANNELS = {"<|start|>", "<|constrain|>", "<|message|>", "<|end|>"}
_ANALYSIS, _FINAL = (f"{_CHANNEL}{name}<|message|>" for name in ("analysis", "final"))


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
    """The tokens that users must not be able to type, given a rendered `conversation`.

    DeepSeek's role markers are not flagged as special, so a tag between turns counts too. Words,
    spaces and the likes of <think>, which prompts do mention, stay what the tokenizer makes them.
    """

    def parts_turns(text: str) -> bool:
        is_tag = re.fullmatch(r"[^\w\s].*\w.*[^\w\s]", text)
        return bool(is_tag) and text in conversation and not _REASONING.search(text)

    return {
        token.content: id
        for id, token in tokenizer.added_tokens_decoder.items()
        if token.content.strip() and (token.special or parts_turns(token.content))
    }


def without_channels(answer: str) -> str:
    """An earlier answer as gpt-oss's template takes it, which refuses one with its channels."""
    if _FINAL in answer:
        return answer.rpartition(_FINAL)[2]
    return "" if answer.startswith(_ANALYSIS) else answer  # it ended while still reasoning
