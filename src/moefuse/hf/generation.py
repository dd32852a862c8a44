"""The decode loop behind `moefuse generate` and `moefuse bench latency`."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList
from transformers.generation.streamers import BaseStreamer

from moefuse.distributed import lockstep
from moefuse.hf import context, native
from moefuse.models import invariance
from moefuse.runtime import graph
from moefuse.runtime.batching import Request, Sampling
from moefuse.runtime.batching import sampling as sampler
from moefuse.runtime.batching.sequences import Piece, Sequence
from moefuse.runtime.graph.choice import check_peak

Take = Callable[[int], bool | None]  # True ends the answer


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
    """Continues one prompt at a time.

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
        self,
        prompt_ids: list[int],
        count: int,
        *,
        ends: Collection[int] = (),
        sampling: Sampling | None = None,
        min_tokens: int = 0,
        take: Take | None = None,
        to_limit: bool = False,
    ) -> Completion:
        """`take` gets each token as it comes. `to_limit` says that all `count` are sure to come.

        Without `sampling` it is greedy, with the model's repetition penalty.
        """
        usual = Sampling(repetition_penalty=self._model.generation_config.repetition_penalty or 1)
        sampling, loop = sampling or usual, self._loop
        if (sampling != usual or min_tokens) and not isinstance(loop, _StockLoop):
            reason = "the choice of tokens needs more than a repetition penalty"
            warnings.warn(f"decoding without a CUDA graph, which is slower: {reason}", stacklevel=2)
            loop = _StockLoop(self._model)
        vocabulary = self._model.get_input_embeddings().num_embeddings
        if max(prompt_ids) >= vocabulary:
            raise ValueError(
                f"the prompt holds the id {max(prompt_ids)}, but the model has {vocabulary} tokens"
            )
        # An answer may end at any token, so only the prompt is sure to need room.
        tokens = len(prompt_ids) + count * to_limit
        if isinstance(loop, _StockLoop) and (short := context.shortage(self._model, tokens)):
            raise context.refusal(short, tokens, "free some memory, or take fewer tokens")
        completion, start = Completion([], []), time.perf_counter()

        def note(token: int) -> None:
            completion.seconds.append(time.perf_counter() - start)
            completion.ids.append(token)
            if (take is not None and take(token)) or token in ends:
                raise _Ended

        with contextlib.suppress(_Ended):
            if isinstance(loop, _StockLoop):
                request = Request(
                    0, prompt_ids, count, frozenset(ends), sampling, min_tokens=min_tokens
                )
                loop.run(request, note)
            else:
                loop.run(prompt_ids, count, list(ends), note)
        return completion


class _Ended(Exception):
    pass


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
    def run(self, request: Request, take: Take) -> None:
        model, sequence = self._model, Sequence(request, request.prompt)
        ids = torch.tensor([request.prompt], device=model.device)

        def choose(ids: Tensor, scores: Tensor) -> Tensor:
            check_peak(float(scores.max()))
            if request.sampling == Sampling() and not request.min_tokens:
                return scores
            pieces = [Piece(sequence, 0, ids.shape[1], [])]
            chosen = sampler.choose(scores, pieces)
            sampler.count(chosen, pieces)
            return torch.zeros_like(scores).scatter_(1, chosen[None], 1)

        # `generate` would fill in whatever the checkpoint was saved with.
        saved, model.generation_config = model.generation_config, GenerationConfig()
        try:
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                streamer=_NewTokens(take),
                logits_processor=LogitsProcessorList([choose]),
                max_new_tokens=request.max_tokens,
                pad_token_id=0,  # one sequence is never padded, but transformers warns without it
                prefill_chunk_size=context.piece_length(model, len(request.prompt)),
                use_cache=True,
            )
        finally:
            model.generation_config = saved


class _NewTokens(BaseStreamer):
    def __init__(self, take: Take) -> None:
        self._take = take

    def put(self, value: Tensor) -> None:
        if value.ndim == 1:  # the prompt comes as a matrix
            self._take(int(value))

    def end(self) -> None:
        pass
