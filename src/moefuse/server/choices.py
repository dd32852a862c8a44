"""One choice of an answer, as its tokens arrive."""

from dataclasses import dataclass, field
from typing import Any

from moefuse.runtime.batching import Score, Token
from moefuse.server.jobs import Job
from moefuse.server.schemas import CompletionBody
from moefuse.server.text import CONTEXT_TOKENS, Detokenizer, StopFilter


@dataclass(frozen=True)
class ScoredToken:
    id: int
    score: Score | None  # a prompt's first token has none
    offset: int  # in the choice's text


@dataclass
class Delta:
    """What one or more tokens add to a choice."""

    index: int
    is_first: bool = True
    texts: list[str] = field(default_factory=list)
    scored: list[ScoredToken] = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def extend(self, later: "Delta") -> None:
        self.texts += later.texts
        self.scored += later.scored
        self.finish_reason = later.finish_reason


class Choice:
    def __init__(self, job: Job, index: int, tokenizer: Any) -> None:
        self._job, self._index, self._tokenizer = job, index, tokenizer
        self.request, self.tokens = job.requests[index], 0
        # A completion goes on from its prompt, perhaps with a space. A message starts afresh.
        goes_on = isinstance(job.body, CompletionBody) or getattr(
            job.body, "continue_final_message", False
        )
        context = self.request.prompt[-CONTEXT_TOKENS:] if goes_on else []
        self._text = Detokenizer(tokenizer, context, job.body.skip_special_tokens is not False)
        self._stops, self._offset = StopFilter(job.stops), 0

    def take(self, token: Token) -> Delta:
        delta = Delta(self._index, is_first=not self.tokens)
        if delta.is_first and self._job.body.echo:
            self._echo(delta, token.prompt_scores)
        if self._job.only_echoes:
            delta.finish_reason = "length"
            return delta
        self.tokens += 1
        if token.score is not None:
            delta.scored.append(ScoredToken(token.id, token.score, self._offset))
        is_end = token.id in self.request.ends
        is_last = is_end or self.tokens == self.request.max_tokens
        text = ("" if is_end else self._text.add(token.id)) + (self._text.end() if is_last else "")
        self._offset += len(text)
        delta.texts.append(self._stops.add(text))
        if is_last or self._stops.stopped:
            delta.texts.append(self._stops.end())
            delta.finish_reason = "stop" if is_end or self._stops.stopped else "length"
        return delta

    def _echo(self, delta: Delta, scores: list[Score] | None) -> None:
        prompt = self._job.prompt_of(self._index)
        text = prompt.echo
        if text is None:
            text = self._tokenizer.decode(prompt.ids, clean_up_tokenization_spaces=False)
        delta.texts.append(text)
        self._offset = len(text)
        if scores is not None:
            spelled, offset = Detokenizer(self._tokenizer, skip_special=False), 0
            for token, score in zip(prompt.ids, [None, *scores], strict=True):
                delta.scored.append(ScoredToken(token, score, offset))
                # The tokenizer may have added a token, or a space, that the text does not hold.
                piece = spelled.add(token)
                if not text.startswith(piece, offset):
                    piece = piece.removeprefix(" ")
                offset += len(piece) if text.startswith(piece, offset) else 0
