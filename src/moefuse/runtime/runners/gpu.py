"""A `ModelSpec` on a GPU: five launches a layer besides the experts, where stock layers take 45."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moefuse import layers
from moefuse.backends.attention import Heads, Rotary, attend
from moefuse.backends.decoder import LayerWeights, Product, Weights
from moefuse.backends.gpu import attention, norm
from moefuse.models import invariance
from moefuse.models.parity import Trace
from moefuse.runtime.cache import CacheSizes
from moefuse.runtime.runners.inputs import Inputs
from moefuse.runtime.runners.paged import PagedRunner
from moefuse.spec import ModelSpec

# The norm repeats itself for each router logit, so for more a product of their own is faster.
_MOST_FUSED_LOGITS = 1024


@dataclass(frozen=True)
class _Layer:
    weights: LayerWeights
    project: Product  # to queries, keys and values, side by side
    router: Tensor | None  # which the norm may multiply by
    score: Product | None  # or else the router, where its bits must not depend on the batch


class GpuRunner(PagedRunner):
    description = "fused attention and norms"

    def __init__(self, spec: ModelSpec, weights: Weights, uses_graphs: bool) -> None:
        super().__init__([each.attention for each in spec.layers], weights.final_norm, uses_graphs)
        self._spec, self._weights, self.is_batch_invariant = spec, weights, spec.batch_invariant
        self.vocabulary = spec.vocabulary
        self._prepared = [_prepare(each, spec.batch_invariant) for each in weights.layers]
        self._normalize = functools.partial(norm.add_and_normalize, epsilon=spec.norm_epsilon)

    def allocate(self, sizes: CacheSizes) -> None:
        super().allocate(sizes)
        weights, positions = self._weights, torch.arange(sizes.max_model_len, device=self.device)
        angles = positions.float()[:, None] * weights.frequencies.float().repeat(2)
        table = torch.stack([angles.cos(), angles.sin()], 1) * weights.rotary_scale
        for layer, own in zip(self.layers, weights.layers, strict=True):
            layer.rotary = Rotary(table, own.qk_norm, self._spec.norm_epsilon)

    def _forward(self, inputs: Inputs, trace: Trace | None = None) -> Tensor:
        spec, weights = self._spec, self._weights
        residual, update, multiplier = None, weights.embed(inputs.ids()), spec.embedding_scale
        for index, (layer, cache) in enumerate(zip(self._prepared, self.layers, strict=True)):
            own, router, (kv_heads, width, _) = layer.weights, layer.router, cache.kind.cache
            residual, x, _ = self._normalize(
                residual, update, own.attention_norm, multiplier=multiplier
            )
            multiplier = spec.residual_scale
            heads = layer.project(x).view(len(x), -1, width)
            new = Heads(*heads.split([cache.kind.heads, kv_heads, kv_heads], 1))
            is_small = router is not None and len(x) * len(router) <= _MOST_FUSED_LOGITS
            residual, x, logits = self._normalize(
                residual,
                own.projections[3](attend(attention, cache, new, inputs.batch).flatten(1)),
                own.feed_forward_norm,
                multiplier=multiplier,
                router=router if is_small else None,
            )
            if layer.score is not None:
                logits = layer.score(x)
            update = own.feed_forward(x) if logits is None else own.feed_forward(x, logits)
            if trace is not None:
                residual = trace.exchange(index, residual + multiplier * update)
                update = torch.zeros_like(update)
        if (kept := inputs.kept) is not None and residual is not None:
            residual, update = residual.index_select(0, kept), update.index_select(0, kept)
        _, x, _ = self._normalize(residual, update, weights.final_norm, multiplier=multiplier)
        logits = weights.head(x)
        return logits if spec.logit_divisor == 1 else logits / spec.logit_divisor


def _prepare(own: LayerWeights, batch_invariant: bool) -> _Layer:
    parts: Any = own.projections[:3]
    project = layers.join_linears(parts) or (lambda x: torch.cat([part(x) for part in parts], 1))
    if own.sparse is None or not batch_invariant:
        return _Layer(own, project, own.sparse.router if own.sparse else None, None)
    block: Any = own.feed_forward
    if type(block.shared_gate) is nn.Linear:
        block.shared_gate = invariance.packed_twin(block.shared_gate)
    return _Layer(own, project, None, invariance.packed_twin(block.router))
