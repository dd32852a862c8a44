"""A decode step of five launches a layer besides the experts, where stock layers take about 45."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moefuse import layers
from moefuse.engines.families import FAMILIES
from moefuse.engines.graph.cache import FixedCache
from moefuse.engines.modules import MoEBlock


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
    router: Tensor | None


class FusedStep:
    description = "fused attention and norms"

    def __init__(self, model: Any, cache: FixedCache) -> None:
        from moefuse.backends.gpu import decoder  # a CPU install has no Triton

        config, body = model.config, model.base_model
        family = FAMILIES[config.model_type]
        assert family.decoder is not None
        spec = self._spec = family.decoder(config)
        self._model, self._cache = model, cache
        self._layers = [
            _gather(layer, family.window(config, index) if family.window else None)
            for index, layer in enumerate(body.layers)
        ]
        positions = torch.arange(cache.capacity, device=model.device)[None]
        rotation = torch.stack(body.rotary_emb(positions.float(), positions), 2)[0]
        self._attend = decoder.Attention(spec, rotation)
        self._normalize = functools.partial(decoder.add_and_normalize, epsilon=spec.norm_epsilon)

    def __call__(self, token: Tensor) -> Tensor:
        """The logits [1, vocabulary] after `token` [1], which sits at the cache's position."""
        model, spec, position = self._model, self._spec, self._cache.position
        residual, update = None, model.get_input_embeddings()(token)
        multiplier = spec.embedding_scale
        for layer, pair in zip(self._layers, self._cache.pairs, strict=True):
            stock, block = layer.stock, layer.feed_forward
            gain = stock.input_layernorm.weight
            residual, x, _ = self._normalize(residual, update, gain, multiplier=multiplier)
            multiplier = spec.residual_scale
            x = self._attend(
                layer.project(x), position, pair, gains=layer.gains, window=layer.window
            )
            residual, x, logits = self._normalize(
                residual,
                stock.self_attn.o_proj(x),
                stock.post_attention_layernorm.weight,
                multiplier=multiplier,
                router=layer.router,
            )
            update = block(x) if logits is None else block(x, logits)
        gain = model.base_model.norm.weight
        logits = model.lm_head(self._normalize(residual, update, gain, multiplier=multiplier)[1])
        return logits if spec.logit_divisor == 1 else logits / spec.logit_divisor


def _gather(layer: Any, window: int | None) -> _Layer:
    attention = layer.self_attn
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    project = layers.join_linears(parts) or (lambda x: torch.cat([part(x) for part in parts], 1))
    normed = hasattr(attention, "q_norm")
    gains = (attention.q_norm.weight, attention.k_norm.weight) if normed else None
    block = layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
    router = block.get_parameter("router.weight") if isinstance(block, MoEBlock) else None
    return _Layer(layer, project, gains, window, block, router)
