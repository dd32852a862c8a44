"""The parts of an answer, and how tool calls become parts while they are still being written."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from moefuse.hf.text.calls import CallReader, as_call, as_json
from moefuse.hf.text.tools import Tool

_GROWTH = 64  # a text is read again once it has grown by a 64th, so the time stays linear


@dataclass(frozen=True)
class Part:
    kind: Literal["reasoning", "content", "call"]
    text: str  # a call's: its arguments in JSON, or a piece of them
    name: str = ""  # in a call's first piece
    is_open: bool = False  # whether more of the call has to follow


class CallStream:
    """The calls after one opening. The last one's JSON stays open until all is known to be good."""

    def __init__(self, reader: CallReader, tools: Mapping[str, Tool]) -> None:
        self._reader, self._tools = reader, tools
        self._sent: list[tuple[str, str]] = []
        self._read = 0

    @property
    def open_call(self) -> str | None:
        return self._sent[-1][0] if self._sent else None

    def add(self, text: str) -> Iterator[Part]:
        """`text` is all that has come since the opening."""
        if len(text) < self._read + self._read // _GROWTH:
            return
        self._read, begun = len(text), list(self._reader.begun(text, self._tools))
        if begun and len(begun[-1][1]) <= len("{}"):  # so far, even its name may grow
            begun.pop()
        for at in range(max(0, len(self._sent) - 1), len(begun)):
            (name, arguments), is_open = begun[at], at == len(begun) - 1
            sure = arguments[:-1] if is_open else arguments
            if at == len(self._sent):
                self._sent.append((name, ""))
            sent = self._sent[at][1]
            if sure != sent and sure.startswith(sent):
                self._sent[at] = name, sure
                yield Part("call", sure[len(sent) :], name * (not sent), is_open)

    def rest(self, text: str, calls: list[Part]) -> list[Part]:
        """Of the `calls` in the finished text. ValueError if they are not what has been sent."""
        if not (count := len(self._sent)):
            return calls
        begun = list(self._reader.begun(text, self._tools))[:count]
        if len(begun) < count or len(calls) < count:
            raise ValueError("a call has gone")
        for (name, written), (_, sent), call in zip(begun, self._sent, calls, strict=False):
            _, arguments = as_call({"name": name, "arguments": written})
            if not written.startswith(sent) or Part("call", as_json(arguments), name) != call:
                raise ValueError("a call has changed")
        last = begun[-1][1].removeprefix(self._sent[-1][1])
        return [Part("call", last), *calls[count:]]
