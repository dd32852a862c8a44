"""How log-probabilities name their tokens."""

import functools
import re
from typing import Any

from moefuse.hf.text import Detokenizer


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
        detokenizer = Detokenizer(self._tokenizer, self._context)
        text = detokenizer.add(token) + detokenizer.end()
        if "\N{REPLACEMENT CHARACTER}" in text:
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
