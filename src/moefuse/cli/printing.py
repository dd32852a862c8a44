"""What the commands say besides their results."""

import re
import sys

from moefuse.terminal import printable


def report(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


class AnswerPrinter:
    """Writes a model's text to stdout, with escapes for whatever could drive a terminal.

    Also into a pipe, which often ends at a terminal.
    """

    _CONTROLS = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]")

    def __init__(self) -> None:
        self._held = ""  # a carriage return, which is harmless if a line feed follows

    def write(self, text: str) -> None:
        text, self._held = self._held + text, ""
        if text.endswith("\r"):
            text, self._held = text[:-1], "\r"
        text = self._CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
        encoding = sys.stdout.encoding or "utf-8"  # a legacy terminal must not end the answer
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
