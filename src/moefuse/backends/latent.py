"""Latent attention (MLA) on a cache that holds the latent, and not the heads that it expands to."""

from typing import Any

import torch
from torch import Tensor, nn

from moefuse.backends.attention import AttentionKernels, Heads, PagedBatch, PagedLayer
from moefuse.spec import MLA


class Latent:
    """`expansion` is the linear layer from the latent to each head's plain key and then its value.

    A single token's query is projected onto the latent, so that a step reads the cache once and
    expands nothing. That takes three times the arithmetic, so a prompt expands its context.
    """

    def __init__(self, expansion: Any, plain_dim: int, value_dim: int, like: Tensor) -> None:
        self._plain, self.value_dim = plain_dim, value_dim
        if type(expansion) is nn.Linear and expansion.bias is None:
            matrix = expansion.weight.detach()  # a copy would miss a write through `.data`
        else:
            identity = torch.eye(expansion.in_features, dtype=like.dtype, device=like.device)
            matrix = expansion(identity).T
        by_head = self._matrices = matrix.contiguous().unflatten(0, (-1, plain_dim + value_dim))
        self._to_latent = by_head[:, :plain_dim]  # [heads, plain, rank]
        self._to_values = by_head[:, plain_dim:].mT  # [heads, rank, value width]

    def attend(
        self, kernels: AttentionKernels, layer: PagedLayer, new: Heads, batch: PagedBatch
    ) -> Tensor:
        """A query is a plain part and then a rotary one. Keys are rotary, and values latent."""
        kind, singles = layer.kind, batch.singles
        assert isinstance(kind, MLA)
        out = new.queries.new_empty(len(new.queries), kind.heads, self.value_dim)
        if singles:
            absorbed = out.new_empty(singles, kind.heads, kind.rope_dim + kind.rank)
            mixed = out.new_empty(singles, kind.heads, kind.rank)
            kernels.by_head(new.queries[:singles], self._to_latent, absorbed)
            kernels.decode(layer, new._replace(queries=absorbed), batch, mixed)
            kernels.by_head(mixed, self._to_values, out[:singles])
        if singles < len(out):
            kernels.store(layer, new._replace(queries=new.queries[..., self._plain :]), batch)
        for run in batch.runs[singles:]:
            pages = batch.pages[run.pages[kind.window]]
            expanded = PagedLayer.allocate(
                kind.expanded(self._plain, self.value_dim), len(pages), out
            )
            expanded.sinks = layer.sinks
            kernels.expand(layer, pages, self._matrices, expanded)
            kernels.prefill(expanded, new.queries, batch.alone(run, kind.window), out)
        return out
