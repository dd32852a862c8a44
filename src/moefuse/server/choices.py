"""One choice of an answer, as its tokens arrive."""

from dataclasses import dataclass, field

from moefuse.hf.text import Codec, Detokenizer, MalformedCall, Part, Reader
from moefuse.runtime.requests import Score, Token
from moefuse.server.errors import ApiError
from moefuse.server.jobs import Job
from moefuse.server.schemas import CompletionBody


@dataclass(frozen=True)
class ScoredToken:
    id: int
    score: Score | None  # a prompt's first token has none
    offset: int  # in the choice's text


@dataclass
class Usage:
    """In tokens."""

    prompt: int
    cached: int = 0  # of those
    answer: int = 0
    reasoning: int = 0  # of those


@dataclass
class Delta:
    """What one or more tokens add to a choice."""

    index: int
    is_first: bool = True
    parts: list[Part] = field(default_factory=list)
    scored: list[ScoredToken] = field(default_factory=list)
    finish_reason: str | None = None
    stop_string: str | None = None

    def text(self, kind: str) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def extend(self, later: "Delta") -> None:
        self.parts += later.parts
        self.scored += later.scored
        self.finish_reason, self.stop_string = later.finish_reason, later.stop_string


class Choice:
    def __init__(self, job: Job, index: int, codec: Codec, usage: Usage) -> None:
        self._job, self._index, self._tokenizer, self._usage = job, index, codec.tokenizer, usage
        self.request, self.tokens = job.requests[index], 0
        # A completion goes on from its prompt, perhaps with a space. A message starts afresh.
        goes_on = isinstance(job.body, CompletionBody) or getattr(
            job.body, "continue_final_message", False
        )
        self._text = codec.answer(
            job.stops,
            after=self.request.prompt if goes_on else (),
            skip_special=job.body.skip_special_tokens is not False,
            known=job.reading.markers,
        )
        self._reader, self._echoed = Reader(job.reading, bool(job.body.stream)), 0
        self._call: Part | None = None  # the latest piece of any

    def take(self, token: Token) -> Delta:
        delta = Delta(self._index, is_first=not self.tokens)
        if delta.is_first and self._index % (self._job.body.n or 1) == 0:
            self._usage.cached += token.cached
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
        try:
            delta.parts += self._reader.add(self._text.add(token.id, is_last))
            self._usage.answer += 1
            self._usage.reasoning += self._reader.is_reasoning
            if has_ended := is_last or self._text.stopped:
                delta.parts += self._reader.end(is_cut=token.id not in self._job.own_ends)
        except MalformedCall as error:
            message = f"the model's call of {error} is malformed; ask again, or make it strict"
            raise ApiError(message, status=500, code="malformed_call") from None
        self._call = next((each for each in delta.parts[::-1] if each.kind == "call"), self._call)
        if has_ended:
            delta.finish_reason, delta.stop_string = self._reason(token), self._text.stop_string
        return delta

    def _reason(self, last: Token) -> str:
        """An answer that falls short of its schema never passes for finished."""
        guide, is_whole = self.request.constraint, last.id in self._job.own_ends
        if is_whole and guide is not None and not guide.is_met:
            raise ApiError("the schema proved too complex to enforce, or nothing can satisfy it")
        if not self._text.stopped or (self._job.reading.expected.is_forced and not is_whole):
            return "length"
        if self._call is None:
            return "stop"
        return "length" if self._call.is_open else "tool_calls"

    def _echo(self, delta: Delta, scores: list[Score] | None) -> None:
        prompt = self._job.prompt_of(self._index)
        text = prompt.echo
        if text is None:
            text = self._tokenizer.decode(prompt.ids, clean_up_tokenization_spaces=False)
        delta.parts += [Part("content", text)] if text else []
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
