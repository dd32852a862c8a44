"""Chooses a token for each row of logits, each by its own settings, without waiting for the device.

Continuous batching's own sampler has no seeds, penalties or `min_p` for single requests.
"""

import random

import numpy
import torch
from torch import Tensor

from moefuse.engines.batching.requests import Sampling
from moefuse.engines.batching.sequences import Piece, Sequence, send

_COLDEST = 1e-5  # a lower temperature is greedy
_IN_PROMPT = 0.5  # a count that marks a token as seen, and rounds down to none


def choose(logits: Tensor, pieces: list[Piece]) -> Tensor:
    """The token [N] that follows each piece. `logits` [N, vocabulary] is left as it is."""
    settings = [piece.sequence.request.sampling for piece in pieces]
    if any(each.logit_bias or _is_penalized(each) for each in settings):
        logits = _adjusted(logits.to(torch.float32, copy=True), [each.sequence for each in pieces])
    rows = [row for row, each in enumerate(settings) if _is_random(each)]
    if len(rows) == len(pieces):
        return _draw(logits, pieces)
    tokens = _largest(logits)
    if rows:
        index = send(rows, torch.int64, logits.device)
        tokens[index] = _draw(logits[index], [pieces[row] for row in rows])
    return tokens


def count(tokens: Tensor, pieces: list[Piece]) -> None:
    """Let the penalties know the tokens that were chosen."""
    for row, piece in enumerate(pieces):
        if piece.sequence.counts is not None:
            piece.sequence.counts.scatter_(0, tokens[row : row + 1], 1, reduce="add")


def _is_penalized(sampling: Sampling) -> bool:
    return _penalties(sampling) != (1, 0, 0)


def _penalties(sampling: Sampling) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty


def _is_random(sampling: Sampling) -> bool:
    return sampling.temperature >= _COLDEST and sampling.top_k != 1


def _largest(logits: Tensor) -> Tensor:
    if logits.is_cpu and logits.dtype == torch.float32:  # NumPy's is vectorized
        return torch.from_numpy(logits.numpy().argmax(1))
    return logits.argmax(1)


def _falling(weights: Tensor) -> Tensor:
    if weights.is_cpu:  # likewise
        return torch.from_numpy(numpy.sort(weights.numpy())).flip(1)
    return weights.sort(descending=True).values


def _adjusted(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    device, rows = logits.device, []
    for row, sequence in enumerate(sequences):
        sampling = sequence.request.sampling
        if bias := sampling.logit_bias:
            ids, amounts = list(bias), list(bias.values())
            logits[row, send(ids, torch.int64, device)] += send(amounts, torch.float32, device)
        if _is_penalized(sampling):
            rows.append(row)
    if rows:
        index = send(rows, torch.int64, device)
        logits[index] = _penalized(logits[index], [sequences[row] for row in rows])
    return logits


def _penalized(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    counts = torch.stack([_counts(sequence, logits[0]) for sequence in sequences])
    settings = [_penalties(sequence.request.sampling) for sequence in sequences]
    repetition, frequency, presence = send(settings, torch.float32, logits.device).split(1, 1)
    lowered = torch.where(logits < 0, logits * repetition, logits / repetition)
    answered = counts.floor()
    return (
        torch.where(counts > 0, lowered, logits) - frequency * answered - presence * answered.sign()
    )


def _counts(sequence: Sequence, like: Tensor) -> Tensor:
    if sequence.counts is None:
        prompt = send(sequence.request.prompt, torch.int64, like.device)
        sequence.counts = torch.zeros_like(like).index_fill_(0, prompt, _IN_PROMPT)
    return sequence.counts


def _draw(logits: Tensor, pieces: list[Piece]) -> Tensor:
    vocabulary, settings = logits.shape[1], []
    for piece in pieces:
        each = piece.sequence.request.sampling
        # Fixed by the seed and the position, whatever else is in the batch.
        uniform = random.Random(f"{each.seed}/{piece.end}").random()
        top_k, top_p = min(each.top_k or vocabulary, vocabulary), each.top_p
        settings.append((each.temperature, top_k, top_p if top_p < 1 else 2, each.min_p, uniform))
    columns = send(settings, torch.float64, logits.device).split(1, 1)
    temperature, most, share, least, point = columns

    logits = logits.float()
    weights = ((logits - logits.amax(1, keepdim=True)) / temperature.float()).exp()  # up to 1
    if any(top_k < vocabulary or top_p < 1 for _, top_k, top_p, *_ in settings):
        ordered = _falling(weights)
        ordered *= torch.arange(vocabulary, device=logits.device) < most
        mass = ordered.cumsum(1)
        last = torch.searchsorted(mass, (share * mass[:, -1:]).float())
        least = least.maximum(ordered.gather(1, last.minimum(most.long() - 1)))
    bounds = (weights * (weights >= least.float())).cumsum(1, dtype=torch.float64)
    drawn = torch.searchsorted(bounds, point * bounds[:, -1:], right=True)
    return drawn[:, 0].clamp(max=vocabulary - 1)  # a row of NaN must still give a valid id
