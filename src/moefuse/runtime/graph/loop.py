"""Captures a decode step, and replays it while earlier tokens travel to the host."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moefuse.hf import internals
from moefuse.models.families import FAMILIES
from moefuse.models.modules import RoutedExperts
from moefuse.runtime.graph.cache import FixedCache, read_prompt
from moefuse.runtime.graph.capture import capture, running_on
from moefuse.runtime.graph.check import (
    LARGEST_DISTANCE,
    PROBE_TOKENS,
    distance_from_stock,
    probe_ids,
)
from moefuse.runtime.graph.choice import Greedy, check_peak
from moefuse.runtime.graph.fused_step import FusedStep, can_fuse
from moefuse.runtime.graph.stock_step import StockStep, layer_windows

# Steps that wait on the GPU while the host handles a token; an answer's end wastes as many.
_STEPS_AHEAD = 3
_MASK_ALIGNMENT = 16  # PyTorch's fused attention copies a mask of any other length


def obstacle(model: Any, tokens: int) -> str | None:
    """Why a graph cannot decode a sequence of so many tokens with this model, if it cannot."""
    config = model.config
    rope_type = getattr(getattr(model.base_model, "rotary_emb", None), "rope_type", None)
    if not isinstance(rope_type, str) or not internals.has_fixed_rotation(model):
        return "the model has no fixed rotary embedding"
    if can_fuse(model):
        return None
    # The comparison before capture is too short to vouch for layers that nobody has read.
    has_experts = any(isinstance(module, RoutedExperts) for module in model.modules())
    if has_experts and config.model_type not in FAMILIES:
        return f"the family {config.model_type!r} has no row in moefuse's table"
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds - {"full_attention", "sliding_attention"} or not internals.can_be_captured(model):
        return "the model's layers decide things on the host"
    if (getattr(config, "sliding_window", None) or tokens) < tokens and not layer_windows(config):
        return "the sequence outgrows the model's sliding window"
    return None


class GraphLoop:
    """Decodes one sequence of up to `tokens` tokens at a time. On a CPU it runs uncaptured."""

    # Tensors made in inference mode could not enter a later call outside it.
    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, model: Any, tokens: int) -> None:
        self._model, self._device = model, model.device
        capacity = -(-max(tokens, 2 * PROBE_TOKENS) // _MASK_ALIGNMENT) * _MASK_ALIGNMENT
        with running_on(self._device):
            probe = torch.zeros(1, PROBE_TOKENS, dtype=torch.int64, device=self._device)
            logits, example = read_prompt(model, probe)
            self._cache = FixedCache(example, capacity)
            self._greedy = Greedy(model.generation_config, logits)
            self._step = self._checked_step()
            self._advance = capture(self._take_step) if logits.is_cuda else self._take_step
        self._landed, self._peaks = (
            torch.zeros(capacity, dtype=each.dtype, pin_memory=logits.is_cuda)
            for each in (self._greedy.token, self._greedy.peak)
        )
        self.description = f"one CUDA graph for each token, {self._step.description}"

    @torch.inference_mode()
    def run(
        self, prompt_ids: list[int], count: int, ends: list[int], take: Callable[[int], None]
    ) -> None:
        """Give `take` up to `count` new tokens, the last of them possibly one of `ends`."""
        if len(prompt_ids) + count > self._cache.capacity:
            raise ValueError(
                f"{len(prompt_ids)} + {count} tokens do not fit a cache of {self._cache.capacity}"
            )
        with running_on(self._device):
            self._start(torch.tensor([prompt_ids], device=self._device))
            travelling = deque([self._send(0)])
            for index in range(count):
                while len(travelling) <= _STEPS_AHEAD and index + len(travelling) < count:
                    self._advance()
                    travelling.append(self._send(index + len(travelling)))
                if (arrival := travelling.popleft()) is not None:
                    arrival.synchronize()
                check_peak(float(self._peaks[index]))
                token = int(self._landed[index])
                take(token)
                if token in ends:
                    break

    def _checked_step(self) -> FusedStep | StockStep:
        model, cache = self._model, self._cache
        step = (FusedStep if can_fuse(model) else StockStep)(model, cache)
        ids = probe_ids(model)
        cache.start_from(read_prompt(model, ids[:, :-1])[1])
        last = ids[0, -1:].clone()
        distance = distance_from_stock(model, ids, lambda: step(last), PROBE_TOKENS - 1)
        if not distance < LARGEST_DISTANCE:
            raise StepMismatch(f"its step differs from the model's own by {distance:.2g}")
        return step

    def _start(self, prompt: Tensor) -> None:
        logits, filled = read_prompt(self._model, prompt)
        self._cache.start_from(filled)
        self._greedy.start_from(prompt)
        self._greedy.choose(logits)

    def _take_step(self) -> None:
        self._greedy.choose(self._step(self._greedy.token))
        self._cache.position.add_(1)

    def _send(self, index: int) -> torch.cuda.Event | None:
        """Start copying the newest token to the host."""
        token = self._greedy.token
        self._landed[index : index + 1].copy_(token, non_blocking=True)
        self._peaks[index : index + 1].copy_(self._greedy.peak, non_blocking=True)
        return torch.cuda.current_stream().record_event() if token.is_cuda else None


class StepMismatch(Exception):
    """The step that would be captured does not compute what the model does."""
