"""A launched step's tokens and log-probabilities, on their way to the host."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from moefuse.runtime.batching import sampling
from moefuse.runtime.batching.requests import Failure, Score, Token, Update
from moefuse.runtime.batching.sequences import Piece, Sequence, send

_SCORED_ROWS = 256  # at a time, since each takes two more copies of its logits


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


class Flight:
    """`agree` makes a tensor the same on every rank."""

    def __init__(
        self, pieces: list[Piece], logits: Tensor, agree: Callable[[Tensor], None]
    ) -> None:
        self.chosen: Tensor | None = None
        self._choosers = [piece for piece in pieces if piece.chooses]
        self._prompts: list[tuple[Piece, _Scores]] = []
        self._scores: _Scores | None = None
        if any(piece.is_scored for piece in pieces):
            logits = self._score_prompts(pieces, logits)
        if self._choosers:
            self._choose(logits, agree)
        self._arrival = torch.cuda.current_stream().record_event() if logits.is_cuda else None

    def land(self) -> Iterator[tuple[Sequence, Update]]:
        if self._arrival is not None:
            self._arrival.synchronize()
        for piece, fetched in self._prompts:
            piece.sequence.prompt_scores[piece.start :] = fetched.read()
        if not self._choosers:
            return
        tokens, peaks = self._tokens.tolist(), self._peaks.tolist()
        scores = self._scores.read() if self._scores else []
        for row, piece in enumerate(self._choosers):
            sequence, request = piece.sequence, piece.sequence.request
            if not math.isfinite(peaks[row]):
                yield sequence, Failure(request.id, "the model's logits are not finite")
                continue
            score = None
            if request.logprobs is not None:
                score = Score(scores[row].logprob, scores[row].likeliest[: request.logprobs])
            prompt_scores = sequence.prompt_scores if piece.is_scored else None
            yield sequence, Token(request.id, tokens[row], score, prompt_scores)

    def _score_prompts(self, pieces: list[Piece], logits: Tensor) -> Tensor:
        """Returns the rows that choose a token."""
        rest = []
        for piece, rows in zip(pieces, logits.split([each.kept for each in pieces]), strict=True):
            if piece.is_scored:
                request = piece.sequence.request
                following = request.prompt[piece.start + 1 : piece.end + 1]
                tokens = send(following, torch.int64, logits.device)
                scores = _Scores(rows[: len(following)], tokens, request.logprobs or 0)
                self._prompts.append((piece, scores))
            rest.append(rows[len(rows) - piece.chooses :])
        return torch.cat(rest)

    def _choose(self, logits: Tensor, agree: Callable[[Tensor], None]) -> None:
        chosen = self.chosen = sampling.choose(logits, self._choosers)
        agree(chosen)
        self._tokens, self._peaks = _fetch(chosen), _fetch(logits.amax(1))
        wanted = {piece.sequence.request.logprobs for piece in self._choosers} - {None}
        if wanted:
            self._scores = _Scores(logits, chosen, max(each or 0 for each in wanted))
        # Last, since a step that fails is tried again.
        sampling.count(chosen, self._choosers)
        for row, piece in enumerate(self._choosers):
            piece.sequence.row = row


def _fetch(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
