"""Finds a decoder's weights among a model's modules, and refuses any module it does not know."""

from typing import Any

from torch import Tensor, nn

from moefuse import layers
from moefuse.backends import Packed
from moefuse.backends.cpu.decoder import Dense, Layer, Sparse, Weights
from moefuse.hf import internals
from moefuse.hf.native.obstacle import Obstacle
from moefuse.layers.packing import from_bits
from moefuse.models.modules import MoEBlock

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_HEAD_NORMS = ("q_norm", "k_norm")
_LAYER_NORMS = ("input_layernorm", "post_attention_layernorm")


def gather(model: Any) -> Weights:
    body, rotary = model.base_model, model.base_model.rotary_emb
    _check_children(body, "embed_tokens", "layers", "norm", "rotary_emb")
    if not internals.has_fixed_rotation(model):
        raise Obstacle(f"the {rotary.rope_type!r} rotary embedding changes with the length")
    return Weights(
        [_layer(layer) for layer in body.layers[: model.config.num_hidden_layers]],
        rotary.inv_freq,
        rotary.attention_scaling,
        body.norm.weight,
        _packed(model.lm_head),
    )


def _layer(layer: Any) -> Layer:
    name = internals.feed_forward_name(layer)
    attention, block = layer.self_attn, getattr(layer, name)
    _check_children(layer, "self_attn", name, *_LAYER_NORMS)
    _check_children(attention, *_PROJECTIONS, *_HEAD_NORMS)
    query_norm, key_norm = (_weight(getattr(attention, norm, None)) for norm in _HEAD_NORMS)
    if isinstance(block, MoEBlock):
        sparse, shared = _sparse(block), block.shared_experts
        dense = None if shared is None else _dense(shared, block.shared_gate)
    else:
        sparse, dense = None, _dense(block, None)
    return Layer(
        layer.input_layernorm.weight,
        [_packed(getattr(attention, projection)) for projection in _PROJECTIONS],
        (query_norm, key_norm),
        layer.post_attention_layernorm.weight,
        sparse,
        dense,
    )


def _sparse(block: Any) -> Sparse:
    fused = block.experts
    (bank, *others), bias = fused.experts._packed(), from_bits(fused._bias)
    if others or bank.up is not None:
        raise Obstacle("its experts mix formats, or gate and up differ in column order")
    return Sparse(block.router.weight, fused.routing, bias, bank, fused._expert_map)


def _dense(block: Any, output_gate: nn.Module | None) -> Dense:
    _check_children(block, "gate_proj", "up_proj", "down_proj", "act_fn")
    gate, up, down = map(_packed, (block.gate_proj, block.up_proj, block.down_proj))
    return Dense(gate, up, down, _weight(output_gate))


def _weight(module: Any) -> Tensor | None:
    return None if module is None else module.weight


def _packed(module: nn.Module) -> Packed:
    if not isinstance(module, layers.Linear):
        raise Obstacle(f"a {type(module).__name__} stands where a packed Linear should")
    return module._packed()


def _check_children(module: nn.Module, *known: str) -> None:
    if unknown := [name for name, _ in module.named_children() if name not in known]:
        raise Obstacle(f"{type(module).__name__} has a part that the step lacks: {unknown[0]}")
