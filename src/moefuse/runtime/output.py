"""A launched step's tokens and log-probabilities, on their way to the host."""

import itertools
import math
from collections.abc import Iterator
from time import perf_counter

import torch
from torch import Tensor, distributed

from moefuse.runtime import sampler
from moefuse.runtime.requests import Failure, Score, Token, Update
from moefuse.runtime.sampler import send
from moefuse.runtime.sequence import Chunk, Sequence
from moefuse.spec import Shard

_SCORED_ROWS = 256  # at a time, since each takes two more copies of its logits
_NOT_FINITE = (
    "the model's logits are not finite: a weight or a setting in config.json is damaged, or "
    "float16 overflowed, which --dtype bfloat16 avoids"
)


class _Scores:
    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int) -> None:
        self._runs = []
        for rows, ids in zip(logits.split(_SCORED_ROWS), tokens.split(_SCORED_ROWS), strict=True):
            logprobs = rows.float().log_softmax(1)
            likeliest = logprobs.topk(min(alternatives, logits.shape[1]))
            parts = logprobs.gather(1, ids[:, None])[:, 0], likeliest.indices, likeliest.values
            self._runs.append(list(map(_fetch, parts)))

    def read(self) -> list[Score]:
        runs = (zip(*(part.tolist() for part in run), strict=True) for run in self._runs)
        rows = itertools.chain.from_iterable(runs)
        return [Score(own, list(zip(ids, values, strict=True))) for own, ids, values in rows]


class PendingOutput:
    """Making one launches the sampling. `sampled` stays on the device, for the next step."""

    def __init__(self, chunks: list[Chunk], logits: Tensor, shard: Shard) -> None:
        self.sampled: Tensor | None = None
        self._sampling = [chunk for chunk in chunks if chunk.samples]
        self._prompts: list[tuple[Chunk, _Scores]] = []
        self._scores: _Scores | None = None
        if any(chunk.is_scored for chunk in chunks):
            logits = self._score_prompts(chunks, logits)
        if self._sampling:
            self._sample(logits, shard)
        self._arrival = torch.cuda.current_stream().record_event() if logits.is_cuda else None

    def wait(self) -> float:
        """Until all has reached the host. Gives the seconds that this took, or 0 if it had."""
        if self._arrival is None or self._arrival.query():
            return 0.0
        start = perf_counter()
        self._arrival.synchronize()
        return perf_counter() - start

    def synchronize(self) -> Iterator[tuple[Sequence, Update]]:
        self.wait()
        for chunk, fetched in self._prompts:
            chunk.sequence.prompt_scores[chunk.start :] = fetched.read()
        if not self._sampling:
            return
        tokens, peaks = self._tokens.tolist(), self._peaks.tolist()
        scores = self._scores.read() if self._scores else []
        # First tokens go first: their readers have waited longest.
        for row, chunk in sorted(enumerate(self._sampling), key=lambda pair: pair[1].decodes):
            sequence, request = chunk.sequence, chunk.sequence.request
            if not math.isfinite(peaks[row]):
                yield sequence, Failure(request.id, _NOT_FINITE)
                continue
            score = None
            if request.logprobs is not None:
                score = Score(scores[row].logprob, scores[row].likeliest[: request.logprobs])
            prompt_scores = sequence.prompt_scores if chunk.is_scored else None
            yield sequence, Token(request.id, tokens[row], score, prompt_scores, sequence.cached)

    def _score_prompts(self, chunks: list[Chunk], logits: Tensor) -> Tensor:
        """Returns the rows that a token is sampled from."""
        rest = []
        for chunk, rows in zip(chunks, logits.split([each.kept for each in chunks]), strict=True):
            if chunk.is_scored:
                request = chunk.sequence.request
                following = request.prompt[chunk.start + 1 : chunk.end + 1]
                tokens = send(following, torch.int64, logits.device)
                scores = _Scores(rows[: len(following)], tokens, request.logprobs or 0)
                self._prompts.append((chunk, scores))
            rest.append(rows[len(rows) - chunk.samples :])
        return torch.cat(rest)

    def _sample(self, logits: Tensor, shard: Shard) -> None:
        sampled, peaks = sampler.sample(logits, self._sampling)
        if shard.ranks > 1:  # a GPU's running sums may round differently on each
            distributed.broadcast(sampled, 0)
        self.sampled, self._tokens, self._peaks = sampled, _fetch(sampled), _fetch(peaks)
        wanted = {chunk.sequence.request.logprobs for chunk in self._sampling} - {None}
        if wanted:
            self._scores = _Scores(logits, sampled, max(each or 0 for each in wanted))
        # Last, since a step that fails is tried again.
        sampler.count(sampled, self._sampling)
        for row, chunk in enumerate(self._sampling):
            chunk.sequence.row = row


def _fetch(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
