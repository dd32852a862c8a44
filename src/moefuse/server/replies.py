"""Answers and their streamed chunks, in OpenAI's two shapes."""

import time
import uuid
from typing import Any

from moefuse.server.choices import Delta, ScoredToken
from moefuse.server.jobs import Job
from moefuse.server.schemas import ChatBody
from moefuse.server.spelling import Spelling

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
Json = dict[str, Any]


class Reply:
    def __init__(self, job: Job, name: str, spelling: Spelling) -> None:
        self._is_chat, self._streams = isinstance(job.body, ChatBody), bool(job.body.stream)
        self._spelling, self._has_logprobs = spelling, job.requests[0].logprobs is not None
        self._prompt_tokens = sum(len(prompt.ids) for prompt in job.prompts)
        kind = "chat.completion" + ".chunk" * self._streams if self._is_chat else "text_completion"
        self._head = {
            "id": f"{'chat' * self._is_chat}cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": name,
        }

    def of(self, deltas: list[Delta], answered: int | None) -> Json:
        """With usage counts, if `answered` gives the tokens so far."""
        reply: Json = self._head | {"choices": list(map(self._choice, deltas)), "usage": None}
        if answered is not None:
            reply["usage"] = {
                "prompt_tokens": self._prompt_tokens,
                "completion_tokens": answered,
                "total_tokens": self._prompt_tokens + answered,
            }
        return reply

    def _choice(self, delta: Delta) -> Json:
        choice: Json = {
            "index": delta.index,
            "finish_reason": delta.finish_reason,
            "logprobs": None,
        }
        if self._has_logprobs:
            choice["logprobs"] = (self._rows if self._is_chat else self._columns)(delta.scored)
        if not self._is_chat:
            return choice | {"text": delta.text}
        message = ({"role": "assistant"} if delta.is_first else {}) | {"content": delta.text}
        return choice | {"delta" if self._streams else "message": message}

    def _rows(self, scored: list[ScoredToken]) -> Json:
        content = [
            self._row(each.id, each.score.logprob)
            | {"top_logprobs": [self._row(*other) for other in each.score.likeliest]}
            for each in scored
            if each.score is not None
        ]
        return {"content": content}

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
