"""Cheaper twins of transformers' two minimum-length rules.

At every step each of those searches the whole vocabulary for the end tokens, which adds 7% to a
native step.
"""

import math
from typing import Any

from torch import Tensor
from transformers import MinLengthLogitsProcessor, MinNewTokensLengthLogitsProcessor


def _without(end_tokens: Tensor, scores: Tensor) -> Tensor:
    scores = scores.clone()
    for token in end_tokens.flatten().tolist():
        if 0 <= token < scores.shape[-1]:
            scores[..., token] = -math.inf
    return scores


class _MinLength(MinLengthLogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        is_short = input_ids.shape[-1] < self.min_length
        return _without(self.eos_token_id, scores) if is_short else scores


class _MinNewTokens(MinNewTokensLengthLogitsProcessor):
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        is_short = input_ids.shape[-1] - self.prompt_length_to_skip < self.min_new_tokens
        return _without(self.eos_token_id, scores) if is_short else scores


_TWINS = {MinLengthLogitsProcessor: _MinLength, MinNewTokensLengthLogitsProcessor: _MinNewTokens}


def cheaper(processor: Any) -> Any:
    if type(processor) not in _TWINS:
        return processor
    twin: Any = object.__new__(_TWINS[type(processor)])
    vars(twin).update(vars(processor))
    return twin
