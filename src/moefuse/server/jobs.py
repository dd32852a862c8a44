"""From a request's body to the sequences that the engine must continue."""

import hashlib
import itertools
import secrets
from dataclasses import dataclass, replace

from moefuse.hf.text import Codec, Expected, Reading, Stops
from moefuse.hf.text.constraint import Compiler, Guide
from moefuse.hf.text.grammar import Grammar, GrammarError
from moefuse.runtime.engine import Engine
from moefuse.runtime.requests import Request, Sampling
from moefuse.server import prompts, settings
from moefuse.server.errors import ApiError
from moefuse.server.expectations import at_fault, expected_of, fitted
from moefuse.server.fields import invalid
from moefuse.server.prompts import Prompt
from moefuse.server.schemas import Body, ChatBody, CompletionBody

_MOST_LOGITS = 1 << 30  # of a prompt that is scored in one pass
_COMPLETION_TOKENS = 16  # OpenAI's default
_SAMPLING = {"temperature", "top_k", "top_p", "min_p"}
_SAMPLING |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}


@dataclass(frozen=True)
class Job:
    """Choice i answers the prompt i // n."""

    body: Body
    prompts: list[Prompt]
    requests: list[Request]
    stops: Stops
    own_ends: frozenset[int]  # with which the model finishes, and is not cut short
    reading: Reading
    only_echoes: bool  # no token was asked for, so the one that the engine gives is dropped

    def prompt_of(self, index: int) -> Prompt:
        return self.prompts[index // (self.body.n or 1)]


def count_choices(body: Body) -> int:
    count = (len(prompts.listed(body)) if isinstance(body, CompletionBody) else 1) * (body.n or 1)
    if count > settings.MOST_CHOICES:
        raise ApiError(
            f"the prompts times n make {count} choices, and the limit is {settings.MOST_CHOICES}",
            "n" if (body.n or 1) > 1 else "prompt",
        )
    return count


class JobMaker:
    def __init__(self, codec: Codec, engine: Engine) -> None:
        self._codec, self._max_model_len = codec, engine.sizes.max_model_len
        self._vocabulary, layout = engine.runner.vocabulary, engine.runner.layout
        self._longest_scored = (
            self._max_model_len if layout.resumes else _MOST_LOGITS // self._vocabulary
        )
        self._ids = itertools.count()
        markers = codec.chat.syntax.markers.ids.values() if codec.chat else ()
        self._compiler = Compiler(codec.tokenizer, self._vocabulary, codec.chat_ends, markers)

    def make(self, body: Body) -> Job:
        """Slow for a long text or a large schema, and safe to call from several threads."""
        codec, context = self._codec, self._max_model_len
        expected = fitted(body, expected_of(body), codec.chat.syntax.calls if codec.chat else None)
        if isinstance(body, CompletionBody):
            param, given = "prompt", prompts.of_completion(body, codec.tokenizer, context)
            listed, scores = body.logprobs, bool(body.echo) and body.logprobs is not None
        else:
            assert isinstance(body, ChatBody)
            param, given = "messages", [prompts.of_chat(body, codec.chat, context)]
            listed, scores = _alternatives(body), False
        wanted = _wanted_tokens(body)
        limits = [self._answer_limit(prompt.ids, wanted, param) for prompt in given]
        if (body.min_tokens or 0) > min(limits):
            raise invalid("min_tokens", f"the answer is limited to {min(limits)} tokens")
        reading, guide = self._shape(body, given[0], expected)
        own_ends = codec.chat_ends if guide or isinstance(body, ChatBody) else codec.defaults.ends
        stops, sampling = self._stops(body, own_ends, expected), self._sampling(body)
        salt, requests = _cache_salt(body), []
        for prompt, limit in zip(given, limits, strict=True):
            if scores and len(prompt.ids) > self._longest_scored:
                message = f"this model can score prompts of at most {self._longest_scored} tokens"
                raise ApiError(message, param)
            if wanted is None and listed is not None:
                limit = min(limit, settings.MOST_LOGPROBS // (listed + 1) // count_choices(body))
            seed = secrets.randbits(64) if body.seed is None else body.seed
            least = 0 if guide else body.min_tokens or codec.defaults.min_tokens(len(prompt.ids))
            alike = Request(
                0, prompt.ids, limit, stops.tokens, sampling, listed, scores, least, salt
            )
            for choice in range(body.n or 1):
                seeded = replace(sampling, seed=f"{seed}/{choice}")
                own = guide and guide.copy()
                requests.append(replace(alike, id=next(self._ids), sampling=seeded, constraint=own))
        _check_logprobs(requests)
        return Job(body, given, requests, stops, own_ends, reading, wanted == 0)

    def _shape(
        self, body: Body, prompt: Prompt, expected: Expected
    ) -> tuple[Reading, Guide | None]:
        """How the answer is read, and what holds it to its schema."""
        chat = self._codec.chat if isinstance(body, ChatBody) else None
        reading = Reading(expected)
        if chat is not None:
            begun = prompt.echo if getattr(body, "continue_final_message", False) else None
            reading = chat.syntax.reading(prompt.ids, expected, begun or "")
        if not expected.is_constrained:
            return reading, None

        def compiled(part: Expected) -> Guide:
            text = chat.syntax.grammar(prompt.ids, part) if chat else Grammar().text(part)
            return self._compiler.compile(text)

        try:
            return reading, compiled(expected)
        except GrammarError as error:
            raise at_fault(body, expected, compiled, error) from None

    def _stops(self, body: Body, own_ends: frozenset[int], expected: Expected) -> Stops:
        ends = frozenset(each for each in body.stop_token_ids or () if each < self._vocabulary)
        strings = [body.stop] if isinstance(body.stop, str) else body.stop or []
        if not body.ignore_eos:
            ends |= own_ends
            strings = [*strings, *(() if expected.is_forced else self._codec.defaults.stops)]
        return Stops(ends, strings, bool(body.include_stop_str_in_output), body.min_tokens or 0)

    def _sampling(self, body: Body) -> Sampling:
        """The request's settings over the checkpoint's, whose banned tokens stay banned."""
        saved = self._codec.defaults.sampling
        bias = dict(saved.logit_bias)
        for key, amount in (body.logit_bias or {}).items():
            token = self._token_named(key)
            bias[token] = bias.get(token, 0) + amount
        given = replace(saved, **body.model_dump(include=_SAMPLING, exclude_none=True))
        return replace(given, top_k=max(0, given.top_k), logit_bias=bias)

    def _token_named(self, key: str) -> int:
        if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < self._vocabulary):
            raise ApiError(f"logit_bias needs token ids below {self._vocabulary}", "logit_bias")
        return int(key)

    def _answer_limit(self, ids: list[int], wanted: int | None, param: str) -> int:
        if not ids:
            raise ApiError("a prompt is empty", param)
        if max(ids) >= self._vocabulary:
            raise ApiError(f"a prompt holds an id that is not below {self._vocabulary}", param)
        room = self._max_model_len - len(ids)
        if room < (1 if wanted is None else wanted):
            asked = f"{len(ids)} and {wanted or 1} more are asked for"
            raise ApiError(
                f"This model's maximum context length is {self._max_model_len} tokens, but the "
                f"prompt has {'more' if room < 0 else asked}",
                param,
                code="context_length_exceeded",
            )
        return room if wanted is None else max(1, wanted)


def _cache_salt(body: Body) -> str:
    """A user's name is often known, so it never opens the pool of a salt that is spelled alike."""
    if not body.cache_salt and body.user in (None, ""):
        return ""
    pool = f"salt {body.cache_salt}" if body.cache_salt else f"user {body.user}"
    return hashlib.sha256(pool.encode()).hexdigest()


def _wanted_tokens(body: Body) -> int | None:
    wanted = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    if wanted == 0 and not body.echo:
        raise ApiError("max_tokens must be at least 1, unless echo is set", "max_tokens")
    is_unstated = body.model_fields_set.isdisjoint({"max_tokens", "max_completion_tokens"})
    return _COMPLETION_TOKENS if is_unstated and isinstance(body, CompletionBody) else wanted


def _alternatives(body: ChatBody) -> int | None:
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    return (body.top_logprobs or 0) if body.logprobs else None


def _check_logprobs(requests: list[Request]) -> None:
    count = sum(
        (each.max_tokens + len(each.prompt) * each.scores_prompt) * (each.logprobs + 1)
        for each in requests
        if each.logprobs is not None
    )
    if count > settings.MOST_LOGPROBS:
        raise ApiError(
            f"the answer could hold {count} log-probabilities, and the limit is "
            f"{settings.MOST_LOGPROBS}; ask for fewer tokens or alternatives",
            "logprobs",
        )
