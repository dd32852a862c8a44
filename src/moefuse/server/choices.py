"""One choice of an answer, as its tokens arrive."""

from dataclasses import dataclass, field

from moefuse.hf.text import Codec, Detokenizer
from moefuse.runtime.requests import Score, Token
from moefuse.server.jobs import Job
from moefuse.server.schemas import CompletionBody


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
    def __init__(self, job: Job, index: int, codec: Codec) -> None:
        self._job, self._index, self._tokenizer = job, index, codec.tokenizer
        self.request, self.tokens = job.requests[index], 0
        # A completion goes on from its prompt, perhaps with a space. A message starts afresh.
        goes_on = isinstance(job.body, CompletionBody) or getattr(
            job.body, "continue_final_message", False
        )
        self._text = codec.answer(
            self.request.ends,
            job.stops,
            after=self.request.prompt if goes_on else (),
            skip_special=job.body.skip_special_tokens is not False,
        )
        self._echoed = 0

    def take(self, token: Token) -> Delta:
        delta = Delta(self._index, is_first=not self.tokens)
        if delta.is_first and self._job.body.echo:
            self._echo(delta, token.prompt_scores)
        if self._job.only_echoes:
            delta.finish_reason = "length"
            return delta
        self.tokens += 1
        if token.score is not None:
            offset = self._echoed + self._text.length
            delta.scored.append(ScoredToken(token.id, token.score, offset))
        is_last = self.tokens == self.request.max_tokens
        delta.texts.append(self._text.add(token.id, is_last))
        if is_last or self._text.stopped:
            delta.finish_reason = "stop" if self._text.stopped else "length"
        return delta

    def _echo(self, delta: Delta, scores: list[Score] | None) -> None:
        prompt = self._job.prompt_of(self._index)
        text = prompt.echo
        if text is None:
            text = self._tokenizer.decode(prompt.ids, clean_up_tokenization_spaces=False)
        delta.texts.append(text)
        self._echoed = len(text)
        if scores is not None:
            spelled, offset = Detokenizer(self._tokenizer), 0
            for token, score in zip(prompt.ids, [None, *scores], strict=True):
                delta.scored.append(ScoredToken(token, score, offset))
                # The tokenizer may have added a token, or a space, that the text does not hold.
                piece = spelled.add(token)
                if not text.startswith(piece, offset):
                    piece = piece.removeprefix(" ")
                offset += len(piece) if text.startswith(piece, offset) else 0
