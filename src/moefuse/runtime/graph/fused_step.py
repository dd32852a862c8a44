"""A decode step of five launches a layer besides the experts, where stock layers take about 45."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moefuse import layers
from moefuse.hf import internals
from moefuse.models import invariance
from moefuse.models.families import FAMILIES
from moefuse.models.modules import MoEBlock
from moefuse.runtime.graph.cache import FixedCache
from moefuse.spec import Decoder

# The norm repeats itself for each router logit, so for more a product of their own is faster.
_MOST_FUSED_LOGITS = 1024


def can_fuse(model: Any) -> bool:
    family = FAMILIES.get(model.config.model_type)
    return family is not None and family.decoder is not None


@dataclass(frozen=True)
class _Layer:
    stock: Any
    project: Callable[[Tensor], Tensor]  # to queries, keys and values, side by side
    gains: tuple[Tensor, Tensor] | None
    window: int | None
    feed_forward: nn.Module
    router: Tensor | None  # which the norm may multiply by
    score: nn.Module | None  # or else the router, where its bits must not depend on the batch


class FusedLayers:
    """The model around an attention that keeps its own cache."""

    def __init__(self, model: Any) -> None:
        from moefuse.backends.gpu import decoder  # a CPU install has no Triton

        config = model.config
        family = FAMILIES[config.model_type]
        assert family.decoder is not None
        self._model, self.spec = model, invariance.decoder_for(model, family.decoder(config))
        self._layers = [
            _gather(layer, family.window(config, index) if family.window else None, self.spec)
            for index, layer in enumerate(model.base_model.layers)
        ]
        epsilon = self.spec.norm_epsilon
        self._normalize = functools.partial(decoder.add_and_normalize, epsilon=epsilon)

    def rotation(self, count: int) -> Tensor:
        """Cosines and sines, [count, 2, width]."""
        positions = torch.arange(count, device=self._model.device)[None]
        return torch.stack(self._model.base_model.rotary_emb(positions.float(), positions), 2)[0]

    def __call__(
        self, ids: Tensor, attend: Callable[..., Tensor], kept: Tensor | None = None
    ) -> Tensor:
        """The logits after each of `ids` [T], or after the `kept` ones."""
        model, spec = self._model, self.spec
        residual, update = None, model.get_input_embeddings()(ids)
        multiplier = spec.embedding_scale
        for index, layer in enumerate(self._layers):
            stock, block, router = layer.stock, layer.feed_forward, layer.router
            gain = stock.input_layernorm.weight
            residual, x, _ = self._normalize(residual, update, gain, multiplier=multiplier)
            multiplier = spec.residual_scale
            x = attend(index, layer.project(x), gains=layer.gains, window=layer.window)
            is_small = router is not None and len(ids) * len(router) <= _MOST_FUSED_LOGITS
            residual, x, logits = self._normalize(
                residual,
                stock.self_attn.o_proj(x),
                stock.post_attention_layernorm.weight,
                multiplier=multiplier,
                router=router if is_small else None,
            )
            if layer.score is not None:
                logits = layer.score(x)
            update = block(x) if logits is None else block(x, logits)
        if kept is not None and residual is not None:
            residual, update = residual.index_select(0, kept), update.index_select(0, kept)
        gain = model.base_model.norm.weight
        logits = model.lm_head(self._normalize(residual, update, gain, multiplier=multiplier)[1])
        return logits if spec.logit_divisor == 1 else logits / spec.logit_divisor


class FusedStep:
    description = "fused attention and norms"

    def __init__(self, model: Any, cache: FixedCache) -> None:
        from moefuse.backends.gpu import decoder

        self._layers, self._cache = FusedLayers(model), cache
        self._attention = decoder.Attention(
            self._layers.spec, self._layers.rotation(cache.capacity)
        )

    def __call__(self, token: Tensor) -> Tensor:
        """The logits [1, vocabulary] after `token` [1], which sits at the cache's position."""
        return self._layers(token, self._attend)

    def _attend(self, layer: int, projected: Tensor, **options: Any) -> Tensor:
        return self._attention(projected, self._cache.position, self._cache.pairs[layer], **options)


def _gather(layer: Any, window: int | None, spec: Decoder) -> _Layer:
    attention = layer.self_attn
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    project = layers.join_linears(parts) or (lambda x: torch.cat([part(x) for part in parts], 1))
    normed = hasattr(attention, "q_norm")
    gains = (attention.q_norm.weight, attention.k_norm.weight) if normed else None
    block, router, score = getattr(layer, internals.feed_forward_name(layer)), None, None
    if isinstance(block, MoEBlock) and spec.batch_invariant:
        score = invariance.packed_twin(block.router)
        if type(block.shared_gate) is nn.Linear:
            block.shared_gate = invariance.packed_twin(block.shared_gate)
    elif isinstance(block, MoEBlock):
        router = block.get_parameter("router.weight")
    return _Layer(layer, project, gains, window, block, router, score)
