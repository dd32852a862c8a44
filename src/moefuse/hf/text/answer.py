"""From tokens to text that can be shown: whole characters, and nothing that may begin a stop."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from moefuse.hf.text.markers import MARK

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_MOST_HELD_TOKENS = 64  # so long a run that never ends in a whole character is not text
_CONTEXT_TOKENS = 4


@dataclass(frozen=True)
class Stops:
    """What ends an answer."""

    tokens: frozenset[int]
    strings: Sequence[str] = ()
    are_shown: bool = False
    min_tokens: int = 0  # before which no string does


class AnswerText:
    """One answer's text, as its tokens arrive. The `marked` ones are preceded by MARK."""

    def __init__(
        self,
        tokenizer: Any,
        stops: Stops,
        hidden: Mapping[int, str],
        marked: Mapping[int, str],
        after: Sequence[int],
    ) -> None:
        self._stops, self._hidden, self._marked = stops, hidden, marked
        context = [token for token in after[-_CONTEXT_TOKENS:] if token not in hidden]
        self._detokenizer = Detokenizer(tokenizer, context)
        self._filter, self._count = StopFilter(stops.strings, stops.are_shown), 0
        self.stopped = False  # by an end token or a stop string
        self.length = 0  # in characters, with those that are held back

    @property
    def stop_string(self) -> str | None:
        return self._filter.found

    def add(self, token: int, is_last: bool = False) -> str:
        """The text that is now sure. The last token, or one that stops it, also gives the rest."""
        is_end, text = token in self._stops.tokens, ""
        self._count += 1
        self._filter.is_armed = self._count > self._stops.min_tokens
        if token in self._hidden:
            text = self._filter.add_hidden(self._hidden[token])
        elif not is_end or (self._stops.are_shown and token not in self._marked):
            text = self._pass(self._detokenizer.add(token), self._marked.get(token))
        if is_end or is_last or self._filter.stopped:
            text += self._pass(self._detokenizer.end()) + self._filter.end()
        self.stopped = is_end or self._filter.stopped
        return text

    def _pass(self, text: str, marker: str | None = None) -> str:
        self.length += len(text)
        shown = list(text)
        if marker and (at := text.rfind(marker)) >= 0:
            shown[at] = MARK + shown[at]
        return self._filter.add(text, shown)


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded after those before it.

    `tokenizers`' DecodeStream does the same, but cannot give what it holds when an answer ends,
    and raises when a stray byte spoils the bytes before it.
    """

    def __init__(self, tokenizer: Any, context: Sequence[int] = ()) -> None:
        self._decode = functools.partial(
            tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False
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

    def __init__(self, stops: Sequence[str], are_shown: bool = False) -> None:
        self._stops, self._are_shown = list(filter(None, stops)), are_shown
        self._held = ""
        self._shown: list[str] = []  # what is passed on for each character that is held
        self.is_armed = True
        self.found: str | None = None

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def add(self, new: str, shown: Sequence[str] | None = None) -> str:
        if self.stopped:
            return ""
        old, text = len(self._held), self._held + new
        self._held = text
        self._shown += new if shown is None else shown
        found = [
            (at + len(stop), at)
            for stop in self._stops
            if self.is_armed and (at := text.find(stop, max(0, old + 1 - len(stop)))) >= 0
        ]
        if found:
            end, start = min(found)
            self.found = text[start:end]
            return self._release(end if self._are_shown else start)
        unfinished = (_unfinished_from(text, stop) for stop in self._stops)
        return self._release(min(unfinished, default=len(text)))

    def add_hidden(self, spelling: str) -> str:
        """A special token, which counts only if a stop string spells it whole."""
        is_named = any(spelling in stop for stop in self._stops)
        return self.add(spelling, [""] * len(spelling)) if is_named else ""

    def end(self) -> str:
        return "" if self.stopped else self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(self._shown[:count])
        self._held, self._shown = self._held[count:], self._shown[count:]
        return text


def _unfinished_from(text: str, stop: str) -> int:
    """Where the longest end of `text` starts that `stop` begins with."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
