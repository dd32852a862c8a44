"""From tokens to text that can be sent: whole characters, and nothing that may begin a stop."""

import functools
import re
from collections.abc import Sequence
from typing import Any

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_MOST_HELD_TOKENS = 64  # so long a run that never ends in a whole character is not text
CONTEXT_TOKENS = 4


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after those before it."""

    def __init__(
        self, tokenizer: Any, context: Sequence[int] = (), skip_special: bool = True
    ) -> None:
        self._decode = functools.partial(
            tokenizer.decode, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False
        )
        self._held: list[int] = []
        self._follow(list(context))
        # With byte fallback, the end of a cut character would spoil every byte that follows it.
        while self._context_text.startswith(_BROKEN):
            self._follow(self._context[1:])

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._held_text()
        if text.endswith(_BROKEN) and len(self._held) < _MOST_HELD_TOKENS:
            return ""
        # Tokens without text are no context: a word after them would lose its space.
        if text:
            self._follow(self._held)
        self._held = []
        return text

    def end(self) -> str:
        return self._held_text() if self._held else ""

    def _follow(self, context: list[int]) -> None:
        self._context, self._context_text = context, self._decode(context)

    def _held_text(self) -> str:
        text = self._decode(self._context + self._held)
        if text.startswith(self._context_text):
            return text[len(self._context_text) :]
        return self._decode(self._held)  # one of the two holds a part of a character


class StopFilter:
    """Passes text on until one of the stop strings is complete."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._held, self.stopped = stops, "", False

    def add(self, new: str) -> str:
        text, self._held = self._held + new, ""
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return text[: min(found)[1]]
        safe = min((_unfinished_from(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def end(self) -> str:
        return self._held


def _unfinished_from(text: str, stop: str) -> int:
    """Where the longest end of `text` starts that `stop` begins with."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at


class Spelling:
    """Each token's own bytes, which need not be whole characters."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._context = tokenizer("a", add_special_tokens=False).input_ids
        self.bytes_of = functools.cache(self._find_bytes)

    def label(self, token: int) -> str:
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # as OpenAI writes it
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _find_bytes(self, token: int) -> bytes:
        detokenizer = Detokenizer(self._tokenizer, self._context, skip_special=False)
        text = detokenizer.add(token) + detokenizer.end()
        if _BROKEN in text:
            piece = self._tokenizer.convert_ids_to_tokens(token)
            if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
                return bytes.fromhex(match[1])
            if all(character in _byte_alphabet() for character in piece):
                return bytes(_byte_alphabet()[character] for character in piece)
        return text.encode()


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell visible bytes as Latin-1, and the others from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {
        chr(256 + at): byte for at, byte in enumerate(others)
    }
