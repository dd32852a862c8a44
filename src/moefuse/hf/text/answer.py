"""From tokens to text that can be shown: whole characters, and nothing that may begin a stop."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_MOST_HELD_TOKENS = 64  # so long a run that never ends in a whole character is not text
_CONTEXT_TOKENS = 4


class AnswerText:
    """One answer's text, as its tokens arrive. Neither an end token nor a stop string shows."""

    def __init__(
        self,
        tokenizer: Any,
        ends: frozenset[int],
        stops: Sequence[str],
        hidden: Mapping[int, str],
        after: Sequence[int],
    ) -> None:
        self._ends, self._hidden = ends, hidden
        context = [token for token in after[-_CONTEXT_TOKENS:] if token not in hidden]
        self._detokenizer, self._filter = Detokenizer(tokenizer, context), StopFilter(stops)
        self.stopped = False  # by an end token or a stop string
        self.length = 0  # in characters, with those that are held back

    def add(self, token: int, is_last: bool = False) -> str:
        """The text that is now sure. The last token, or one that stops it, also gives the rest."""
        is_end, text = token in self._ends, ""
        if token in self._hidden:
            text = self._filter.add_hidden(self._hidden[token])
        elif not is_end:
            text = self._pass(self._detokenizer.add(token))
        if is_end or is_last or self._filter.stopped:
            text += self._pass(self._detokenizer.end()) + self._filter.end()
        self.stopped = is_end or self._filter.stopped
        return text

    def _pass(self, text: str) -> str:
        self.length += len(text)
        return self._filter.add(text)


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

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self.stopped = list(filter(None, stops)), False
        self._held = ""
        self._is_shown: list[bool] = []  # for each character that is held

    def add(self, new: str, is_shown: bool = True) -> str:
        if self.stopped:
            return ""
        text = self._held = self._held + new
        self._is_shown += [is_shown] * len(new)
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped = True
            return self._release(min(found)[1])
        unfinished = (_unfinished_from(text, stop) for stop in self._stops)
        return self._release(min(unfinished, default=len(text)))

    def add_hidden(self, spelling: str) -> str:
        """A special token, which counts only if a stop string spells it whole."""
        is_named = any(spelling in stop for stop in self._stops)
        return self.add(spelling, is_shown=False) if is_named else ""

    def end(self) -> str:
        return "" if self.stopped else self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(itertools.compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]
        return text


def _unfinished_from(text: str, stop: str) -> int:
    """Where the longest end of `text` starts that `stop` begins with."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
