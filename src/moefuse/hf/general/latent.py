"""Latent attention (MLA) on a cache that holds the latent, and not the heads that it expands to."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from moefuse.backends.attention import PAGE, AttentionKernels, Heads, PagedBatch, PagedLayer
from moefuse.spec import GQA


class Latent:
    """Makes a stock attention `module` pass on its latent and rotary key as its key and value.

    A single token's query is projected onto the latent, so that a step reads the cache once and
    expands nothing. That takes three times the arithmetic, so a prompt expands its context.
    """

    def __init__(self, module: Any, dtype: torch.dtype, device: torch.device) -> None:
        self._expand = copy.copy(module).expand_kv
        module.expand_kv = lambda latent, rotary_key: (latent, rotary_key)
        self._plain, width = module.qk_nope_head_dim, module.qk_nope_head_dim + module.v_head_dim
        projection = module.kv_b_proj
        if type(projection) is nn.Linear and projection.bias is None:
            matrix = projection.weight.detach()  # a copy would miss a write through `.data`
        else:
            identity = torch.eye(module.kv_lora_rank, dtype=dtype, device=device)
            matrix = projection(identity).T.contiguous()
        expansion = matrix.unflatten(0, (-1, width))
        self._to_latent = expansion[:, : self._plain]  # [heads, plain, rank]
        self._to_values = expansion[:, self._plain :].mT  # [heads, rank, value width]

    def attend(
        self, kernels: AttentionKernels, layer: PagedLayer, given: Heads, batch: PagedBatch
    ) -> Tensor:
        new, singles = Heads(given.queries, given.values, given.keys), batch.singles
        heads, rank, width = self._to_values.shape
        out = new.queries.new_empty(len(new.queries), heads, width)
        if singles:
            plain, rotary = new.queries[:singles].tensor_split([self._plain], 2)
            absorbed = (plain.transpose(0, 1) @ self._to_latent).transpose(0, 1)
            mixed = out.new_empty(singles, heads, rank)
            kernels.decode(
                layer, new._replace(queries=torch.cat([rotary, absorbed], 2)), batch, mixed
            )
            out[:singles] = (mixed.transpose(0, 1) @ self._to_values).transpose(0, 1)
        if singles < len(out):
            kernels.store(layer, new, batch)
        for run in batch.runs[singles:]:
            window = layer.kind.window
            expanded = self._expanded(layer, batch.pages[run.pages[window]])
            kernels.prefill(expanded, new.queries, batch.alone(run, window), out)
        return out

    def _expanded(self, layer: PagedLayer, pages: Tensor) -> PagedLayer:
        latent, rotary_key = (
            each.view(-1, PAGE, each.shape[2]).index_select(0, pages).view(1, 1, -1, each.shape[2])
            for each in (layer.values, layer.keys)
        )
        keys, values = (each[0].contiguous() for each in self._expand(latent, rotary_key))
        mla = layer.kind
        rule: Any = {"scale": mla.scale, "window": mla.window, "softcap": mla.softcap}
        kind = GQA(mla.heads, mla.heads, keys.shape[2], values.shape[2], **rule)
        return PagedLayer(kind, keys, values, layer.counters, layer.sinks)
