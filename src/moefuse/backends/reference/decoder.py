"""What a `ModelSpec` means, in plain PyTorch: one whole sequence, without a cache."""

import torch
from torch import Tensor

from moefuse.backends.attention import Heads
from moefuse.backends.decoder import LayerWeights, Weights
from moefuse.backends.reference import activate
from moefuse.backends.reference.attention import attention
from moefuse.spec import LayerSpec, ModelSpec


def decode(spec: ModelSpec, weights: Weights, ids: Tensor) -> Tensor:
    """The logits [T, vocabulary] after each of `ids` [T]. The model must be in float32."""
    positions = torch.arange(len(ids), device=ids.device)
    angles = positions[:, None, None] * weights.frequencies.float()
    turns = torch.polar(torch.full_like(angles, weights.rotary_scale), angles)
    residual = weights.embed(ids) * spec.embedding_scale
    for layer, own in zip(spec.layers, weights.layers, strict=True):
        x = _normalize(spec, residual, own.attention_norm)
        residual = residual + spec.residual_scale * _attention(spec, layer, own, x, turns)
        x = _normalize(spec, residual, own.feed_forward_norm)
        residual = residual + spec.residual_scale * _feed_forward(layer, own, x)
    return weights.head(_normalize(spec, residual, weights.final_norm)) / spec.logit_divisor


def _normalize(spec: ModelSpec, x: Tensor, gain: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + spec.norm_epsilon).rsqrt() * gain


def _rotate(heads: Tensor, turns: Tensor) -> Tensor:
    turned = torch.complex(*heads.chunk(2, -1)) * turns
    return torch.cat([turned.real, turned.imag], -1)


def _attention(
    spec: ModelSpec, layer: LayerSpec, own: LayerWeights, x: Tensor, turns: Tensor
) -> Tensor:
    *inputs, output = own.projections
    queries, keys, values = (
        each(x).unflatten(1, (-1, layer.attention.head_dim)) for each in inputs
    )
    if own.qk_norm is not None:
        queries, keys = map(_normalize, (spec, spec), (queries, keys), own.qk_norm)
    keys, values = _rotate(keys, turns).transpose(0, 1), values.transpose(0, 1)
    return output(
        attention(layer.attention, Heads(_rotate(queries, turns), keys, values)).flatten(1)
    )


def _feed_forward(layer: LayerSpec, own: LayerWeights, x: Tensor) -> Tensor:
    total = torch.zeros_like(x)
    if own.sparse is not None:
        total += own.sparse.experts(x, x @ own.sparse.router.T)
    if (dense := own.dense) is not None and layer.dense is not None:
        y = dense.down(activate(layer.dense, dense.gate(x), dense.up(x)))
        total += y if dense.output_gate is None else y * (x @ dense.output_gate.T).sigmoid()
    return total
