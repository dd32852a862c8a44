"""Answers and their streamed chunks, in OpenAI's two shapes."""

import abc
import time
import uuid
from collections import Counter
from collections.abc import Iterator

from moefuse.server.choices import Delta, ScoredToken, Usage
from moefuse.server.errors import ApiError
from moefuse.server.fields import Json
from moefuse.server.jobs import Job
from moefuse.server.schemas import ChatBody, StreamOptions
from moefuse.server.spelling import Spelling

Event = Json | str
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_DONE = "[DONE]"


class Reply(abc.ABC):
    """One answer in an API's shape: whole, or as a stream's events."""

    @abc.abstractmethod
    def whole(self, deltas: list[Delta], usage: Usage) -> Json: ...

    @abc.abstractmethod
    def events(self, delta: Delta, usage: Usage) -> Iterator[Event]: ...

    @abc.abstractmethod
    def closing(self, usage: Usage) -> Iterator[Event]: ...

    @abc.abstractmethod
    def failure(self, error: ApiError) -> Iterator[Event]: ...


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


class ChoicesReply(Reply):
    def __init__(self, job: Job, name: str, spelling: Spelling) -> None:
        self._is_chat, self._streams = isinstance(job.body, ChatBody), bool(job.body.stream)
        self._spelling, self._has_logprobs = spelling, job.requests[0].logprobs is not None
        self._options = job.body.stream_options or StreamOptions()
        self._calls: Counter[int] = Counter()  # of each choice so far
        kind = "chat.completion" + ".chunk" * self._streams if self._is_chat else "text_completion"
        self._head = {
            "id": new_id(f"{'chat' * self._is_chat}cmpl-"),
            "object": kind,
            "created": int(time.time()),
            "model": name,
        }

    def whole(self, deltas: list[Delta], usage: Usage | None) -> Json:
        reply: Json = self._head | {"choices": list(map(self._choice, deltas)), "usage": None}
        if usage is not None:
            reply["usage"] = {
                "prompt_tokens": usage.prompt,
                "prompt_tokens_details": {"cached_tokens": usage.cached},
                "completion_tokens": usage.answer,
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.answer,
            }
        return reply

    def events(self, delta: Delta, usage: Usage) -> Iterator[Event]:
        if delta.is_first or delta.parts or delta.scored or delta.finish_reason:
            yield self.whole([delta], usage if self._options.continuous_usage_stats else None)

    def closing(self, usage: Usage) -> Iterator[Event]:
        if self._options.include_usage:
            yield self.whole([], usage)
        yield _DONE

    def failure(self, error: ApiError) -> Iterator[Event]:
        yield from (error.body, _DONE)

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {
            "index": delta.index,
            "finish_reason": delta.finish_reason,
            "logprobs": None,
        }
        if self._has_logprobs:
            choice["logprobs"] = (self._rows if self._is_chat else self._columns)(delta.scored)
        if not self._is_chat:
            return choice | {"text": delta.text("content")}
        return choice | {"delta" if self._streams else "message": self._message(delta)}

    def _message(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "refusal": None} if delta.is_first else {}
        message["content"] = delta.text("content") or (None if delta.parts else "")
        if reasoning := delta.text("reasoning"):  # vLLM has had both names, and clients read either
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        for part in (each for each in delta.parts if each.kind == "call"):
            call: Json = {"function": {"arguments": part.text}}
            if part.name:
                self._calls[delta.index] += 1
                function = {"name": part.name, "arguments": part.text}
                call = {"id": new_id("call_"), "type": "function", "function": function}
            place = {"index": self._calls[delta.index] - 1} if self._streams else {}
            message.setdefault("tool_calls", []).append(place | call)
        return message

    def _rows(self, scored: list[ScoredToken]) -> Json:
        content = [
            self._row(each.id, each.score.logprob)
            | {"top_logprobs": [self._row(*other) for other in each.score.likeliest]}
            for each in scored
            if each.score is not None
        ]
        return {"content": content, "refusal": None}

    def _row(self, token: int, logprob: float) -> Json:
        label, data = self._spelling.label(token), self._spelling.bytes_of(token)
        return {"token": label, "logprob": _finite(logprob), "bytes": list(data)}

    def _columns(self, scored: list[ScoredToken]) -> Json:
        return {
            "tokens": [self._spelling.label(each.id) for each in scored],
            "token_logprobs": [each.score and _finite(each.score.logprob) for each in scored],
            "top_logprobs": list(map(self._likeliest, scored)),
            "text_offset": [each.offset for each in scored],
        }

    def _likeliest(self, token: ScoredToken) -> dict[str, float] | None:
        """The chosen token is always among them. Of two that are spelled alike, the likelier."""
        if token.score is None:
            return None
        listed: dict[str, float] = {}
        for other, logprob in *token.score.likeliest, (token.id, token.score.logprob):
            listed.setdefault(self._spelling.label(other), _finite(logprob))
        return listed


def _finite(logprob: float) -> float:
    return max(_LOWEST_LOGPROB, logprob)
