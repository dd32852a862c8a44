"""The decode loop behind `moefuse generate` and `moefuse bench latency`."""

import itertools
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList
from transformers.generation.streamers import BaseStreamer

from moefuse.distributed import lockstep
from moefuse.hf import context, native
from moefuse.models import invariance
from moefuse.runtime import graph
from moefuse.runtime.graph.choice import check_peak

Take = Callable[[int], None]


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    seconds: list[float]  # from the start until each token reached the host

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.seconds)]

    @property
    def tokens_per_second(self) -> float | None:
        return len(self.gaps) / sum(self.gaps) if self.gaps else None


class Completer:
    """Continues prompts greedily.

    Knowing the most `tokens` in a prompt and its answer lets a GPU decode through a CUDA graph.
    """

    def __init__(self, model: Any, tokens: int | None) -> None:
        self._model = model
        on_gpu = model.device.type == "cuda"
        self._loop = _graph_loop(model, tokens) if on_gpu and tokens else _StockLoop(model)
        self.description = self._loop.description
        if not native.is_attached(model):
            invariance.warn_of_stock_layers(model)

    def complete(
        self, prompt_ids: list[int], count: int, *, take: Take | None = None, to_limit: bool = False
    ) -> Completion:
        """`take` gets each token as it comes. With `to_limit`, an end token ends nothing."""
        vocabulary = self._model.get_input_embeddings().num_embeddings
        if max(prompt_ids) >= vocabulary:
            raise ValueError(
                f"the prompt holds the id {max(prompt_ids)}, but the model has {vocabulary} tokens"
            )
        # An answer may end at any token, so only the prompt is sure to need room.
        tokens = len(prompt_ids) + count * to_limit
        if isinstance(self._loop, _StockLoop) and (short := context.shortage(self._model, tokens)):
            raise context.refusal(short, tokens, "free some memory, or take fewer tokens")
        ends = None if to_limit else self._model.generation_config.eos_token_id
        completion, start = Completion([], []), time.perf_counter()

        def note(token: int) -> None:
            completion.seconds.append(time.perf_counter() - start)
            completion.ids.append(token)
            if take is not None:
                take(token)

        self._loop.run(prompt_ids, count, [ends] if isinstance(ends, int) else ends or [], note)
        return completion


def _graph_loop(model: Any, tokens: int) -> "graph.GraphLoop | _StockLoop":
    reason = graph.obstacle(model, tokens)
    if not lockstep.allows_capture(model):
        reason = "the ranks do not communicate through NCCL"
    if reason is None and (short := context.shortage(model, tokens, drops_old=False)):
        reason = short.describe(f"its cache of {tokens} tokens")
    if reason is None:
        try:
            return graph.GraphLoop(model, tokens)
        except graph.StepMismatch as mismatch:
            reason = str(mismatch)
    warnings.warn(f"decoding without a CUDA graph, which is slower: {reason}", stacklevel=3)
    return _StockLoop(model)


class _StockLoop:
    description = "transformers' generate"

    def __init__(self, model: Any) -> None:
        self._model = model

    @torch.inference_mode()
    def run(self, prompt_ids: list[int], count: int, ends: list[int], take: Take) -> None:
        ids = torch.tensor([prompt_ids], device=self._model.device)
        self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            streamer=_NewTokens(take),
            logits_processor=LogitsProcessorList([_checked]),
            max_new_tokens=count,
            eos_token_id=ends or None,
            pad_token_id=0,  # one sequence is never padded, but transformers warns without it
            prefill_chunk_size=context.piece_length(self._model, len(prompt_ids)),
            # Whatever the checkpoint was saved with: quantizers often leave the cache switched off.
            max_length=None,
            do_sample=False,
            num_beams=1,
            use_cache=True,
        )


def _checked(ids: Tensor, scores: Tensor) -> Tensor:
    check_peak(float(scores.max()))
    return scores


class _NewTokens(BaseStreamer):
    def __init__(self, take: Take) -> None:
        self._take = take

    def put(self, value: Tensor) -> None:
        if value.ndim == 1:  # the prompt comes as a matrix
            self._take(int(value))

    def end(self) -> None:
        pass
