"""The one reading of generation_config.json. Lengths are the caller's to set, and are not read."""

import math
import secrets
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from moefuse.checkpoints import Checkpoint, CheckpointError
from moefuse.hf import configs
from moefuse.hf.respelling import respelled_generation
from moefuse.runtime.requests import Sampling

_FILE = "generation_config.json"
# Each with its value if unset, and its range.
_NUMBERS = {
    "temperature": (1.0, 0, 100),
    "top_k": (0, -1, math.inf),
    "top_p": (1.0, 0, 1),
    "min_p": (0.0, 0, 1),
    "repetition_penalty": (1.0, 0.01, 100),
    "frequency_penalty": (0.0, -2, 2),
    "presence_penalty": (0.0, -2, 2),
    "no_repeat_ngram_size": (0, -math.inf, math.inf),
    "min_new_tokens": (0, -math.inf, math.inf),
    "min_length": (0, -math.inf, math.inf),
}
# Settings that are not applied, each with a value that asks for nothing, as do null, 0 and [].
# These are rules about what an answer may hold, so one that breaks them would be wrong.
_REFUSED = {
    "encoder_no_repeat_ngram_size": None,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "watermarking_config": None,
}
# These choose among ways to search or to sample, or matter only at an answer's limits.
_PASSED_OVER = {
    "dola_layers": None,
    "epsilon_cutoff": None,
    "eta_cutoff": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "num_beams": 1,
    "penalty_alpha": None,
    "token_healing": None,
    "top_h": None,
    "typical_p": 1,
}


@dataclass(frozen=True)
class Defaults:
    """How the checkpoint wants its answers chosen and ended."""

    ends: frozenset[int]
    stops: tuple[str, ...]
    sampling: Sampling
    min_new_tokens: int
    min_length: int  # with the prompt

    @property
    def greedy(self) -> Sampling:
        return replace(self.sampling, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0)

    def chosen(
        self, temperature: float | None, top_p: float | None, top_k: int | None, seed: int | None
    ) -> Sampling:
        """With what a command's flags give. Any of them asks for sampling."""
        saved = self.sampling
        if temperature is None:
            temperature = saved.temperature or float((top_p, top_k, seed) != (None, None, None))
        return replace(
            saved,
            temperature=temperature,
            top_p=saved.top_p if top_p is None else top_p,
            top_k=saved.top_k if top_k is None else top_k,
            seed=f"{secrets.randbits(64) if seed is None else seed}/0",  # as the server does
        )

    def min_tokens(self, prompt_tokens: int) -> int:
        return max(0, self.min_new_tokens or self.min_length - prompt_tokens)


def read_defaults(checkpoint: Checkpoint, tokenizer: Any) -> Defaults:
    configs.generation_config(checkpoint)  # which checks the end tokens, as every load does
    fields = respelled_generation(checkpoint.generation_config() or {})
    config = configs.model_config(checkpoint)
    _check_unapplied(fields)
    saved = (
        fields.get("eos_token_id"),
        respelled_generation(checkpoint.config).get("eos_token_id"),
        getattr(config, "eos_token_id", None),
    )
    listed = next((_as_list(each) for each in saved if each not in (None, [])), [])
    known = range(config.get_text_config().vocab_size)
    ends = frozenset(each for each in (*listed, tokenizer.eos_token_id) if _is_id(each))
    stops = _read(fields, "stop_strings", "strings", lambda each: isinstance(each, str))
    numbers = {name: _number(fields, name, *limits) for name, limits in _NUMBERS.items()}
    lengths = numbers.pop("min_new_tokens"), numbers.pop("min_length")
    if (samples := fields.get("do_sample")) not in (None, True, False):
        raise _invalid("do_sample", "true or false", samples)
    if samples is not None and not samples:
        numbers["temperature"] = 0.0
    numbers["top_k"] = max(0, numbers["top_k"])
    runs = {run: each for run, each in _biases(fields, ends).items() if run and run[-1] in known}
    first = _read(fields, "begin_suppress_tokens", "token ids", _is_id)
    sampling = Sampling(
        logit_bias={run[0]: each for run, each in runs.items() if len(run) == 1},
        sequence_bias={run: each for run, each in runs.items() if len(run) > 1},
        begin_suppress_tokens=tuple(token for token in first if token in known),
        **numbers,
    )
    ends = frozenset(token for token in ends if token in known)
    return Defaults(ends, tuple(stops), sampling, *lengths)


def _check_unapplied(fields: dict[str, Any]) -> None:
    def among(table: dict[str, Any]) -> list[str]:
        return [name for name, idle in table.items() if fields.get(name) and fields[name] != idle]

    if refused := among(_REFUSED):
        raise CheckpointError(
            f"{_FILE} sets {refused[0]}, which would change answers and is not supported here; "
            "remove it from the file, or use moefuse.load and the model's own generate"
        )
    if passed_over := among(_PASSED_OVER):
        warnings.warn(f"{_FILE} sets {', '.join(passed_over)}: not applied", stacklevel=2)


def _number(fields: dict[str, Any], name: str, unset: float, least: float, most: float) -> Any:
    if (value := fields.get(name)) is None:
        return unset
    kind = type(unset)
    if not _is_number(value) or not least <= value <= most or (kind is int and value % 1):
        span = f" from {least} to {most}" * math.isfinite(most)
        raise _invalid(name, f"a {'whole ' * (kind is int)}number{span}", value)
    return kind(value)


def _biases(fields: dict[str, Any], ends: frozenset[int]) -> dict[tuple[int, ...], float]:
    """For the last token of each run."""

    def is_ids(value: object) -> bool:
        return isinstance(value, list) and all(map(_is_id, value))

    def is_pair(value: Any) -> bool:
        is_two = isinstance(value, list) and len(value) == 2
        return is_two and is_ids(value[0]) and _is_number(value[1]) and value[1] < math.inf

    pairs = _read(fields, "sequence_bias", "pairs of token ids and a number", is_pair)
    words = _read(fields, "bad_words_ids", "lists of token ids", is_ids)
    banned = [tuple(ids) for ids in words if len(ids) > 1 or ends.isdisjoint(ids)]  # never an end
    banned += [(token,) for token in _read(fields, "suppress_tokens", "token ids", _is_id)]
    biased = {tuple(ids): float(amount) for ids, amount in pairs}
    return biased | dict.fromkeys(banned, -math.inf)


def _read(
    fields: dict[str, Any], name: str, meaning: str, is_valid: Callable[[Any], bool]
) -> list[Any]:
    values = _as_list(fields.get(name))
    if not all(map(is_valid, values)):
        raise _invalid(name, meaning, fields[name])
    return values


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_id(value: object) -> bool:
    return type(value) is int


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _invalid(name: str, meaning: str, value: object) -> CheckpointError:
    return CheckpointError(f"{_FILE}'s {name} must be {meaning}, not {value!r:.80}")
