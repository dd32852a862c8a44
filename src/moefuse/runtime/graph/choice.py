"""The greedy choice of the next token, made on the device."""

import math
from typing import Any

import torch
from torch import Tensor


def check_peak(peak: float) -> None:
    """Of a token's logits. Any NaN among them makes their largest one NaN."""
    if not math.isfinite(peak):
        raise ValueError(
            "the model's logits are not finite: a weight or a setting in config.json is damaged, "
            "or float16 overflowed, which --dtype bfloat16 avoids"
        )


class Greedy:
    """Keeps its last choice in `token` [1], and its logit, after any penalty, in `peak`."""

    def __init__(self, generation_config: Any, logits: Tensor) -> None:
        self.token = logits.new_zeros(1, dtype=torch.int64)
        self._penalty = generation_config.repetition_penalty or 1
        self.peak = logits.new_zeros(1, dtype=logits.dtype if self._penalty == 1 else torch.float32)
        self._seen = torch.zeros_like(logits, dtype=torch.bool)

    def start_from(self, prompt: Tensor) -> None:
        self._seen.zero_().scatter_(1, prompt, True)

    def choose(self, logits: Tensor) -> None:
        if self._penalty != 1:
            logits = logits.float()
            lowered = torch.where(logits < 0, logits * self._penalty, logits / self._penalty)
            logits = torch.where(self._seen, lowered, logits)
        torch.max(logits.to(self.peak.dtype), 1, out=(self.peak, self.token))
        if self._penalty != 1:
            self._seen.scatter_(1, self.token[None], True)
