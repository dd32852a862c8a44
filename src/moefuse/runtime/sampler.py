"""Chooses a token for each row of logits, by its own settings, without waiting for the device."""

import math
import random
from collections.abc import Mapping

import numpy
import torch
from torch import Tensor

from moefuse.runtime.biases import next_bias
from moefuse.runtime.requests import Sampling
from moefuse.runtime.sequence import Chunk, Sequence

_COLDEST = 1e-5  # a lower temperature is greedy
_RUN = 256  # a run of so many ids is drawn first, since a running sum over all would be slow
_IN_PROMPT = 0.5  # a count that marks a token as seen, and rounds down to none


def sample(logits: Tensor, chunks: list[Chunk]) -> tuple[Tensor, Tensor]:
    """The token [N] that follows each chunk, and its row's largest logit, which shows any NaN.

    `logits` [N, vocabulary] is left as it is.
    """
    settings = [chunk.sequence.request.sampling for chunk in chunks]
    biases = list(map(next_bias, chunks))
    if any(biases) or any(map(_is_penalized, settings)):
        sequences = [each.sequence for each in chunks]
        logits = _adjusted(logits.to(torch.float32, copy=True), sequences, biases)
    peaks, tokens = _largest(logits)
    if masks := _masks(chunks):  # after the peaks, which must be the same on every rank
        logits = _masked(logits, masks)
        _, tokens = _largest(logits)
    rows = [row for row, each in enumerate(settings) if _is_random(each)]
    if len(rows) == len(chunks):
        return _draw(logits, chunks), peaks
    if rows:
        index = send(rows, torch.int64, logits.device)
        tokens[index] = _draw(logits[index], [chunks[row] for row in rows])
    return tokens, peaks


def send(values: object, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy on the device, made without waiting for what runs there."""
    tensor = torch.tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def count(tokens: Tensor, chunks: list[Chunk]) -> None:
    """Let the penalties know the tokens that were chosen."""
    for row, chunk in enumerate(chunks):
        if chunk.sequence.counts is not None:
            chunk.sequence.counts.scatter_(0, tokens[row : row + 1], 1, reduce="add")


def _masks(chunks: list[Chunk]) -> dict[int, bytearray]:
    """By row. A GPU runs the step meanwhile."""
    return {
        row: constraint.allowed(sequence.tokens, len(sequence.request.prompt))
        for row, sequence in enumerate(chunk.sequence for chunk in chunks)
        if (constraint := sequence.request.constraint) is not None and not sequence.ended
    }


def _masked(logits: Tensor, masks: dict[int, bytearray]) -> Tensor:
    (count, vocabulary), device = logits.shape, logits.device
    packed = numpy.full((count, -(-vocabulary // 8)), 0xFF, numpy.uint8)
    for row, mask in masks.items():
        packed[row] = numpy.frombuffer(mask, numpy.uint8, packed.shape[1])
    places = torch.arange(8, dtype=torch.uint8, device=device)
    bits = (send(packed, torch.uint8, device)[..., None] >> places & 1).flatten(1)
    # A banned token is still chosen if the constraint allows no other.
    return logits.clamp(min=torch.finfo(logits.dtype).min).where(
        bits[:, :vocabulary].view(torch.bool), -math.inf
    )


def _is_penalized(sampling: Sampling) -> bool:
    return _penalties(sampling) != (1, 0, 0)


def _penalties(sampling: Sampling) -> tuple[float, float, float]:
    return sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty


def _is_random(sampling: Sampling) -> bool:
    return sampling.temperature >= _COLDEST and sampling.top_k != 1


def _largest(logits: Tensor) -> tuple[Tensor, Tensor]:
    if logits.is_cpu and logits.dtype == torch.float32:  # NumPy's is vectorized
        tokens = torch.from_numpy(logits.numpy().argmax(1))
        return logits.gather(1, tokens[:, None])[:, 0], tokens
    return logits.max(1)


def _falling(weights: Tensor) -> Tensor:
    if weights.is_cpu:  # likewise
        return torch.from_numpy(numpy.sort(weights.numpy())).flip(1)
    return weights.sort(descending=True).values


def _adjusted(
    logits: Tensor, sequences: list[Sequence], biases: list[Mapping[int, float]]
) -> Tensor:
    device, rows = logits.device, []
    for row, sequence in enumerate(sequences):
        sampling = sequence.request.sampling
        if bias := biases[row]:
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


def _draw(logits: Tensor, chunks: list[Chunk]) -> Tensor:
    (count, vocabulary), settings = logits.shape, []
    for chunk in chunks:
        each = chunk.sequence.request.sampling
        # Fixed by the seed and the position, whatever else is in the batch.
        uniform = random.Random(f"{each.seed}/{chunk.end}").random
        top_k, top_p = min(each.top_k or vocabulary, vocabulary), each.top_p
        cuts = top_k, top_p if top_p < 1 else 2, each.min_p  # no rounded sum reaches 2
        settings.append((*cuts, each.temperature, uniform(), uniform()))
    columns = send(settings, torch.float64, logits.device).split(1, 1)
    most, share, least, temperature, *points = columns

    weights = logits.new_full(
        (count, vocabulary + -vocabulary % _RUN), -math.inf, dtype=torch.float32
    )
    weights[:, :vocabulary] = logits
    weights.sub_(weights.amax(1, keepdim=True)).div_(temperature.float())  # the largest becomes 1
    weights.exp_()
    is_ranked = any(top_k < vocabulary or top_p < 1 for top_k, top_p, *_ in settings)
    if is_ranked:
        least = least.maximum(_last_kept(weights, most.long(), share))
    if is_ranked or any(min_p for _, _, min_p, *_ in settings):
        weights.masked_fill_(weights < least.float(), 0)
    runs = weights.view(count, -1, _RUN)
    run = _pick(runs.sum(2), points[0])
    within = _pick(runs.gather(1, run[..., None].expand(-1, 1, _RUN))[:, 0], points[1])
    return (run * _RUN + within)[:, 0].clamp(max=vocabulary - 1)  # even NaN must give a valid id


def _last_kept(weights: Tensor, most: Tensor, share: Tensor) -> Tensor:
    """The least weight [N, 1] among the `most` largest that is needed for `share` of their sum."""
    ordered = _falling(weights)
    ordered.masked_fill_(torch.arange(weights.shape[1], device=weights.device) >= most, 0)
    mass = ordered.cumsum(1)
    last = torch.searchsorted(mass, (share * mass[:, -1:]).float())
    return ordered.gather(1, last.minimum(most - 1))


def _pick(weights: Tensor, point: Tensor) -> Tensor:
    """The column [N, 1] at which each row's running sum passes the share `point` of its whole."""
    bounds = weights.cumsum(1, dtype=torch.float64)
    column = torch.searchsorted(bounds, point * bounds[:, -1:], right=True)
    return column.clamp(max=weights.shape[1] - 1)
