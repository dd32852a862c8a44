"""Several linear layers that take the same input, run as one product on one copy of the weights."""

import copy
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moefuse import backends
from moefuse.layers import packing
from moefuse.layers.linear import Linear


def join_linears(parts: Sequence[Any]) -> nn.Linear | None:
    """A layer that gives the parts' outputs side by side, or None if they are stored unalike.

    The parts go on working, as views of its weight.
    """
    has_gaps = any(_pitch(part) != part.out_features for part in parts[:-1])
    joined = None if has_gaps else join_with_gaps(parts)
    return joined and joined[0]


def join_with_gaps(parts: Sequence[Any]) -> tuple[nn.Linear, list[slice]] | None:
    """The same, but a part's padding may lie between them. Also gives each one's columns."""
    if not all(isinstance(part, nn.Linear) for part in parts):  # one with a LoRA, say
        return None
    packed = [part for part in parts if isinstance(part, Linear)]
    if len(packed) not in (0, len(parts)) or len({part.bias is None for part in parts}) > 1:
        return None
    pitches: list[Any] = [*map(_pitch, parts[:-1]), parts[-1].out_features]
    if None in pitches:
        return None
    joined = _join_packed(packed, sum(pitches)) if packed else _join_plain(parts)
    if joined is None:
        return None
    joined.out_features, starts = sum(pitches), itertools.accumulate(pitches, initial=0)
    spans = [slice(at, at + part.out_features) for part, at in zip(parts, starts, strict=False)]
    if parts[0].bias is not None:
        joined.bias = nn.Parameter(parts[0].bias.new_zeros(joined.out_features), False)
        for part, span in zip(parts, spans, strict=True):
            joined.bias.data[span] = part.bias.detach()
    return joined, spans


def _pitch(part: Any) -> int | None:
    if not isinstance(part, Linear):
        return part.out_features
    return backends.named(part._weight.layout.backend).joined_rows(part._weight.layout)


def join_rows(weights: Sequence[Tensor], multiple: int = 1) -> Tensor:
    """One matrix of these parameters, which become views of it. Any rows that pad it are junk."""
    heights, width = [len(each) for each in weights], weights[0].shape[1]
    spare = -sum(heights) % multiple
    whole = _end_to_end([each.data for each in weights], spare * width).view(-1, width)
    for weight, view in zip(weights, whole.split([*heights, spare]), strict=False):
        weight.data = view
    return whole


def _end_to_end(tensors: Sequence[Tensor], spare: int = 0) -> Tensor:
    """Flat, and no copy if an earlier join has left them so."""
    first = tensors[0]
    ends = itertools.accumulate((each.nbytes for each in tensors), initial=first.data_ptr())
    storages = {each.untyped_storage().data_ptr() for each in tensors}
    size = sum(each.numel() for each in tensors) + spare
    if (
        len(storages) == 1
        and all(a.data_ptr() == b for a, b in zip(tensors, ends, strict=False))
        and (first.storage_offset() + size) * first.itemsize <= first.untyped_storage().nbytes()
    ):
        return first.as_strided([size], [1])
    return torch.cat([*(each.flatten() for each in tensors), first.new_zeros(spare)])


def _join_plain(parts: Sequence[nn.Linear]) -> nn.Linear:
    joined = nn.Linear(parts[0].in_features, 1, bias=False, device="meta")
    joined.weight = nn.Parameter(join_rows([part.weight for part in parts]), False)
    return joined


def _join_packed(parts: Sequence[Linear], rows: int) -> Linear | None:
    weights = [part._weight for part in parts]
    layout, *others = {dataclasses.replace(weight.layout, rows=rows) for weight in weights}
    if others:
        return None
    orders = [weight.order for weight in weights]
    if not all(packing.same_order(order, orders[0]) for order in orders):
        return None
    data = _end_to_end([weight.data for weight in weights])[None]
    views = data[0].split([weight.data.shape[1] for weight in weights])
    for part, view in zip(parts, views, strict=True):
        if part._data.data_ptr() != view.data_ptr():
            part._hold(dataclasses.replace(part._weight, data=view[None]))
    shared: dict[int, Any] = {id(parts[0]._data): parts[0]._data}
    joined = copy.deepcopy(parts[0], shared)
    joined._hold(dataclasses.replace(weights[0], layout=layout, data=data))
    return joined
