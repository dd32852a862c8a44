"""What the engine is asked for, and what it answers. These cross threads and ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol


@dataclass(frozen=True)
class Sampling:
    """Applied in the order of the fields. A temperature of 0 is greedy."""

    logit_bias: Mapping[int, float] = field(default_factory=dict)  # -inf bans a token
    sequence_bias: Mapping[tuple[int, ...], float] = field(default_factory=dict)  # on its last
    no_repeat_ngram_size: int = 0  # no run of so many tokens may occur twice, the prompt's included
    begin_suppress_tokens: tuple[int, ...] = ()  # banned as the answer's first
    repetition_penalty: float = 1.0  # on tokens of the prompt and the answer
    frequency_penalty: float = 0.0  # this and the next: on the answer's alone
    presence_penalty: float = 0.0
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: str = ""


class Constraint(Protocol):
    """Which tokens one answer may go on with. Only rank 0 needs it, since its choice counts."""

    @property
    def is_met(self) -> bool:
        """Whether the answer was complete when `allowed` was last asked."""

    def allowed(self, tokens: list[int], start: int) -> bytearray:
        """A bit for each token that may follow the answer `tokens[start:]`, the lowest first."""


@dataclass(frozen=True)
class Request:
    """One sequence to continue."""

    id: int
    prompt: list[int]
    max_tokens: int
    ends: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    logprobs: int | None = None  # how many of the likeliest tokens to list beside each one
    scores_prompt: bool = False
    min_tokens: int = 0  # none of `ends` is chosen until the answer has so many tokens
    cache_salt: str = ""  # cached prefixes are shared only among requests with the same one
    constraint: Constraint | None = None


@dataclass(frozen=True)
class Score:
    """The model's own log-probabilities at one position, before any penalty or temperature."""

    logprob: float
    likeliest: list[tuple[int, float]]


@dataclass(frozen=True)
class Token:
    request: int
    id: int
    score: Score | None = None
    prompt_scores: list[Score] | None = None  # beside the first token; from the prompt's second on
    cached: int = 0  # tokens of the prompt that were found in the cache


@dataclass(frozen=True)
class Failure:
    request: int
    message: str


Update = Token | Failure


@dataclass(frozen=True)
class Limits:
    """None leaves a size to the device and the model."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9
