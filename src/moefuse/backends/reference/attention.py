"""Paged attention in plain PyTorch, one sequence at a time. A CPU's general path uses it too."""

import torch
from torch import Tensor

from moefuse.backends.attention import PAGE, Heads, PagedBatch, PagedLayer, Run
from moefuse.spec import GQA, MLA

_MOST_SCORES = 1 << 22  # at a time, so that a prompt's memory is not its square
_FEWEST_ROWS, _MOST_ROWS = 16, 128


def attention(kind: GQA | MLA, heads: Heads, sinks: Tensor | None = None) -> Tensor:
    """Here keys and values are [kv_heads, L, width], and the T queries belong to their last."""
    queries, keys, values = (each.float() for each in heads)
    count, (kv_heads, length, width) = len(queries), keys.shape
    grouped = (queries * kind.scale).transpose(0, 1).reshape(kv_heads, -1, queries.shape[2])
    scores = grouped[..., :width] @ keys.mT
    if isinstance(kind, MLA):
        scores += grouped[..., width:] @ values.mT
    if kind.softcap:
        scores = (scores / kind.softcap).tanh() * kind.softcap
    scores = scores.view(kind.heads, count, length)
    if count > 1 or length > (kind.window or length):
        positions = torch.arange(length, device=keys.device)
        distance = positions[-count:, None] - positions
        scores.masked_fill_((distance < 0) | (distance >= (kind.window or length)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand(-1, count, 1)], 2)
    weights = scores.softmax(2)[..., :length].reshape(kv_heads, -1, length)
    return (weights @ values).view(kind.heads, count, -1).transpose(0, 1)


def decode(layer: PagedLayer, new: Heads, batch: PagedBatch, out: Tensor) -> None:
    for run in batch.runs[: batch.singles]:
        _store(layer, new, batch, run)
        _attend(layer, new.queries, batch, run, out)


def store(layer: PagedLayer, new: Heads, batch: PagedBatch) -> None:
    for run in batch.runs[batch.singles :]:
        _store(layer, new, batch, run)


def prefill(layer: PagedLayer, queries: Tensor, batch: PagedBatch, out: Tensor) -> None:
    for run in batch.runs[batch.singles :]:
        _attend(layer, queries, batch, run, out)


def expand(layer: PagedLayer, pages: Tensor, matrices: Tensor, out: PagedLayer) -> None:
    rotary, latents = (
        each.view(-1, PAGE, each.shape[2]).index_select(0, pages).flatten(0, 1)
        for each in (layer.keys, layer.values)
    )
    heads = (latents @ matrices.flatten(0, 1).T).unflatten(1, (len(matrices), -1)).transpose(0, 1)
    plain, values = heads.tensor_split([-out.values.shape[2]], 2)
    torch.cat([plain, rotary.expand(len(heads), -1, -1)], 2, out=out.keys)
    out.values.copy_(values)


def by_head(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    own, rest = x.tensor_split([matrices.shape[1]], 2)
    torch.cat([rest, (own.transpose(0, 1) @ matrices).transpose(0, 1)], 2, out=out)


def _slots(batch: PagedBatch, run: Run, window: int | None) -> Tensor:
    """Of every token that the run sees."""
    key = "slots", run.rows.start, window
    if key not in batch.known:
        end = run.start + run.rows.stop - run.rows.start
        seen = torch.arange(max(0, run.start + 1 - (window or end)), end, device=batch.pages.device)
        pages = batch.pages[batch.firsts[window][run.rows.start] + seen // PAGE]
        batch.known[key] = pages.long() * PAGE + seen % PAGE
    return batch.known[key]


def _store(layer: PagedLayer, new: Heads, batch: PagedBatch, run: Run) -> None:
    slots = _slots(batch, run, layer.kind.window)[run.rows.start - run.rows.stop :]
    layer.keys.index_copy_(1, slots, new.keys[run.rows].transpose(0, 1))
    layer.values.index_copy_(1, slots, new.values[run.rows].transpose(0, 1))


def _attend(layer: PagedLayer, queries: Tensor, batch: PagedBatch, run: Run, out: Tensor) -> None:
    kind, slots = layer.kind, _slots(batch, run, layer.kind.window)
    keys, values = (each.index_select(1, slots).float() for each in (layer.keys, layer.values))
    step = min(_MOST_ROWS, max(_FEWEST_ROWS, _MOST_SCORES // (kind.heads * len(slots))))
    for first in range(run.rows.start, run.rows.stop, step):
        rows = slice(first, min(first + step, run.rows.stop))
        end = len(slots) - (run.rows.stop - rows.stop)
        seen = slice(max(0, end - (rows.stop - first) + 1 - (kind.window or end)), end)
        heads = Heads(queries[rows], keys[:, seen], values[:, seen])
        out[rows] = attention(kind, heads, layer.sinks)
