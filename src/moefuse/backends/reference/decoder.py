"""What a `ModelSpec` means, in plain PyTorch: one whole sequence, without a cache."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from moefuse.backends.attention import Heads
from moefuse.backends.decoder import (
    DeltaNetWeights,
    GQAWeights,
    LayerWeights,
    MLAWeights,
    Norm,
    Rotation,
    Sparse,
    Weights,
)
from moefuse.backends.reference import activate
from moefuse.backends.reference.attention import attention
from moefuse.spec import GQA, MLA, GatedDeltaNet, LayerSpec, ModelSpec


def decode(spec: ModelSpec, weights: Weights, ids: Tensor) -> Tensor:
    """The logits [T, vocabulary] after each of `ids` [T]. The model must be in float32."""
    residual = weights.embed(ids) * spec.embedding_scale
    for layer, own in zip(spec.layers, weights.layers, strict=True):
        attend = _ATTENTION[type(layer.attention)]
        update = attend(layer.attention, own.attention, normalize(residual, own.attention_norm))
        residual = residual + spec.residual_scale * normalize(update, own.attention_output_norm)
        update = normalize(_feed_forward(layer, own, residual), own.feed_forward_output_norm)
        residual = residual + spec.residual_scale * update
        if own.output_scale is not None:
            residual = residual * own.output_scale
    return spec.capped(weights.head(normalize(residual, weights.final_norm)) / spec.logit_divisor)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    rows = x.reshape(-1, x.shape[-1] if norm.gain is None else len(norm.gain))
    rows = rows * (rows.square().mean(1, keepdim=True) + norm.epsilon).rsqrt()
    return (rows if norm.gain is None else rows * (norm.gain + norm.offset)).view(x.shape)


def _rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    """Of [T, heads, width]. Queries and keys come out in one order, which is all that matters."""
    positions = torch.arange(len(heads), device=heads.device)
    angles = positions[:, None, None] * rotation.frequencies.float()
    own, rest = heads.tensor_split([2 * angles.shape[2]], 2)
    pairs = (own[..., ::2], own[..., 1::2]) if rotation.is_interleaved else own.chunk(2, 2)
    turned = torch.complex(*pairs) * torch.polar(torch.full_like(angles, rotation.scale), angles)
    return torch.cat([turned.real, turned.imag, rest], 2)


def _gqa(kind: GQA, own: GQAWeights, x: Tensor) -> Tensor:
    queries, gates = own.query(x).unflatten(1, (kind.heads, -1)).tensor_split([kind.head_dim], 2)
    keys, values = (
        product(x).unflatten(1, (kind.kv_heads, -1)) for product in (own.key, own.value or own.key)
    )
    heads = Heads(
        _rotate(normalize(queries, own.query_norm), own.rotation),
        _rotate(normalize(keys, own.key_norm), own.rotation).transpose(0, 1),
        normalize(values, own.value_norm).transpose(0, 1),
    )
    mixed = attention(kind, heads, own.sinks)
    return own.output((mixed * gates.sigmoid() if own.is_gated else mixed).flatten(1))


def _mla(kind: MLA, own: MLAWeights, x: Tensor) -> Tensor:
    """With every head's keys and values written out."""
    narrow = x if own.query_down is None else normalize(own.query_down(x), own.query_norm)
    queries = own.query(narrow).unflatten(1, (kind.heads, -1)).roll(kind.rope_dim, 2)
    latent, shared = own.latent(x).tensor_split([kind.rank], 1)
    expanded = own.expansion(normalize(latent, own.latent_norm)).unflatten(1, (kind.heads, -1))
    plain, values = expanded.tensor_split([own.plain_dim], 2)
    keys = torch.cat([shared[:, None].expand(-1, kind.heads, -1), plain], 2)
    queries, keys = (_rotate(each, own.rotation) for each in (queries, keys))
    heads = Heads(queries, keys.transpose(0, 1), values.transpose(0, 1))
    return own.output(attention(kind.expanded(own.plain_dim, own.value_dim), heads).flatten(1))


def _delta_net(kind: GatedDeltaNet, own: DeltaNetWeights, x: Tensor) -> Tensor:
    given = own.split(kind, [product(x) for product in own.inputs])
    channels = functional.pad(
        torch.cat([each.flatten(1) for each in given[:3]], 1).T, (kind.taps - 1, 0)
    )
    mixed = functional.silu(functional.conv1d(channels, own.convolution, groups=len(channels))).T
    queries, keys, values = mixed.split([each[0].numel() for each in given[:3]], 1)

    def unit(heads: Tensor) -> Tensor:
        heads = heads.unflatten(1, (kind.key_heads, -1)).repeat_interleave(kind.group, 1)
        return heads * (heads.square().sum(2, keepdim=True) + kind.EPSILON).rsqrt()

    steps = functional.softplus(given.steps.flatten(1) + own.step_bias)
    decays, strengths = (-own.log_rates.exp() * steps).exp(), given.strengths.flatten(1).sigmoid()
    state, outputs = x.new_zeros(kind.value_heads, kind.key_dim, kind.value_dim), []
    values = values.unflatten(1, (kind.value_heads, 1, -1))
    for query, key, value, decay, strength in zip(
        unit(queries), unit(keys), values, decays, strengths, strict=True
    ):
        state = state * decay[:, None, None]
        state = state + key[..., None] * (strength[:, None, None] * (value - key[:, None] @ state))
        outputs.append((query[:, None] @ state)[:, 0] * kind.key_dim**-0.5)
    normal = normalize(torch.stack(outputs), own.norm).flatten(1)
    return own.output(normal * functional.silu(given.gates.flatten(1)))


_ATTENTION: dict[type, Any] = {GQA: _gqa, MLA: _mla, GatedDeltaNet: _delta_net}


def _feed_forward(layer: LayerSpec, own: LayerWeights, residual: Tensor) -> Tensor:
    x, total = normalize(residual, own.feed_forward_norm), torch.zeros_like(residual)
    if own.sparse is not None:
        total += _routed(own.sparse, x, residual)
    if (dense := own.dense) is not None and layer.dense is not None:
        y = dense.down(activate(layer.dense, dense.gate(x), dense.up(x)))
        y = normalize(y, dense.output_norm)
        total += y if dense.output_gate is None else y * (x @ dense.output_gate.T).sigmoid()
    return total


def _routed(sparse: Sparse, x: Tensor, residual: Tensor) -> Tensor:
    if (branch := sparse.branch) is None:
        return sparse.experts(x, functional.linear(x, sparse.router, sparse.router_bias))
    logits = normalize(residual, branch.router_norm) @ sparse.router.T * branch.logit_scale
    y = sparse.experts(normalize(residual, branch.input_norm), logits)
    return normalize(y, branch.output_norm)
