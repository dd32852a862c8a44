"""From a transformers model to its `ModelSpec` and weights. Any unknown part is refused."""

from itertools import chain
from typing import Any

from torch import nn

from moefuse.backends.decoder import Dense, LayerWeights, Sparse, Weights
from moefuse.hf import internals
from moefuse.models import families, invariance
from moefuse.models.modules import MoEBlock
from moefuse.spec import GQA, LayerSpec, ModelSpec, Unsupported

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_QK_NORMS = ("q_norm", "k_norm")
_LAYER_NORMS = ("input_layernorm", "post_attention_layernorm")


def can_fuse(config: Any) -> bool:
    """Whether the family's row says that a `ModelSpec` describes it."""
    family = families.FAMILIES.get(config.model_type)
    return family is not None and family.multipliers is not None


def walk(model: Any) -> tuple[ModelSpec, Weights]:
    config, body = model.config, model.base_model
    family = families.FAMILIES[config.model_type]
    assert family.multipliers is not None
    multipliers, rotary = family.multipliers(config), body.rotary_emb
    _check_parts(model, model.base_model_prefix, "lm_head")
    _check_parts(body, "embed_tokens", "layers", "norm", "rotary_emb")
    if not internals.has_fixed_rotation(model):
        raise Unsupported(f"the {rotary.rope_type!r} rotary embedding changes with the length")
    if getattr(config, "is_causal", None) is False:
        raise Unsupported("the config turns causal attention off")
    specs, weights = [], []
    for index, layer in enumerate(body.layers[: config.num_hidden_layers]):
        own, width = _layer_weights(layer), layer.self_attn.head_dim
        if 2 * len(rotary.inv_freq) != width:
            raise Unsupported("the rotary embedding covers only a part of each head")
        attention = GQA(
            *(config.num_attention_heads, config.num_key_value_heads, width, width),
            scale=width**-0.5 if multipliers.attention is None else multipliers.attention,
            window=(family.window and family.window(config, index)) or None,
        )
        weights.append(own)
        specs.append(
            LayerSpec(
                attention,
                has_qk_norm=own.qk_norm is not None,
                routing=getattr(own.sparse and own.sparse.experts, "routing", None),
                dense=families.named_activation(config) if own.dense else None,
            )
        )
    spec = ModelSpec(
        body.embed_tokens.num_embeddings,
        config.hidden_size,
        tuple(specs),
        norm_epsilon=config.rms_norm_eps,
        embedding_scale=multipliers.embedding,
        residual_scale=multipliers.residual,
        logit_divisor=multipliers.logit_divisor,
        batch_invariant=invariance.is_wanted(model),
    )
    turning = rotary.inv_freq, rotary.attention_scaling
    return spec, Weights(body.embed_tokens, weights, *turning, _gain(body.norm), model.lm_head)


def _layer_weights(layer: Any) -> LayerWeights:
    name = internals.feed_forward_name(layer)
    attention, block = layer.self_attn, getattr(layer, name)
    _check_parts(layer, "self_attn", name, *_LAYER_NORMS)
    _check_parts(attention, *_PROJECTIONS, *_QK_NORMS)
    qk_norm = None
    if any(hasattr(attention, norm) for norm in _QK_NORMS):
        qk_norm = _gain(attention.q_norm), _gain(attention.k_norm)
        if any(len(gain) != attention.head_dim for gain in qk_norm):
            raise Unsupported("the query and key norms span several heads")
    if isinstance(block, MoEBlock):
        router: Any = block.router
        _check_parts(router, "weight")
        sparse, shared = Sparse(router.weight, block.experts), block.shared_experts
        dense = None if shared is None else _dense(shared, block.shared_gate)
    else:
        sparse, dense = None, _dense(block, None)
    return LayerWeights(
        _gain(layer.input_layernorm),
        [getattr(attention, projection) for projection in _PROJECTIONS],
        qk_norm,
        _gain(layer.post_attention_layernorm),
        *(sparse, dense, block),
    )


def _dense(block: Any, output_gate: Any) -> Dense:
    _check_parts(block, "gate_proj", "up_proj", "down_proj", "act_fn")
    gate = None if output_gate is None else _gain(output_gate)
    return Dense(block.gate_proj, block.up_proj, block.down_proj, gate)


def _gain(module: Any) -> Any:
    _check_parts(module, "weight")
    return module.weight


def _check_parts(module: nn.Module, *known: str) -> None:
    tensors = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    if unknown := [
        name for name, _ in chain(module.named_children(), tensors) if name not in known
    ]:
        raise Unsupported(f"{type(module).__name__} has a part that the step lacks: {unknown[0]}")
