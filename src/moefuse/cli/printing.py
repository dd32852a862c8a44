"""What the commands say besides their results."""

import os
import re
import sys
from typing import TextIO

from moefuse.terminal import printable


def report(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


class AnswerPrinter:
    """Writes a model's text, by default to stdout, escaping whatever could drive a terminal.

    Also into a pipe, which often ends at a terminal.
    """

    _CONTROLS = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]")

    def __init__(self, stream: TextIO | None = None, is_dim: bool = False) -> None:
        self._stream = stream or sys.stdout
        self._is_dim = is_dim and self._stream.isatty() and not os.environ.get("NO_COLOR")
        self._held = ""  # a carriage return, which is harmless if a line feed follows

    def write(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if text.endswith("\r"):
            text, self._held = text[:-1], "\r"
        text = self._CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
        encoding = self._stream.encoding or "utf-8"  # a legacy terminal must not end the answer
        text = text.encode(encoding, "replace").decode(encoding)
        print(
            f"\x1b[2m{text}\x1b[0m" if self._is_dim else text, end="", file=self._stream, flush=True
        )
