"""Learns what a model's own weight loader does, by running it on a matrix of indices."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def rows_taken(loader: Callable[..., Any], shape: tuple[int, int], own: int) -> list[slice] | None:
    """The runs of a stored matrix that make up `own` rows. None if it does more than take rows."""

    def loaded(indices: Tensor) -> Tensor:
        result = torch.full((own, shape[1]), -1.0, dtype=torch.float32, device="cpu")
        loader(result, indices.expand(shape))
        return result

    # From 1, so that a loader which scales its values, or leaves zeros, does not pass.
    rows, columns = (torch.arange(1, n + 1, dtype=torch.float32, device="cpu") for n in shape)
    try:
        keeps_columns = bool((loaded(columns) == columns).all())
        taken = loaded(rows[:, None])
    except Exception:  # it may want a parameter of vLLM's, or other arguments
        return None
    if not (
        keeps_columns and (taken == taken[:, :1]).all() and torch.isin(taken[:, 0], rows).all()
    ):
        return None
    places = enumerate(int(row) - 1 for row in taken[:, 0].tolist())
    runs = [list(run) for _, run in itertools.groupby(places, lambda pair: pair[1] - pair[0])]
    return [slice(run[0][1], run[-1][1] + 1) for run in runs]
