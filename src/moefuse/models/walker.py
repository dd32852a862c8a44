"""From a transformers model to its `ModelSpec` and weights. Any unknown part is refused."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from moefuse.backends.decoder import (
    Branch,
    DeltaNetWeights,
    Dense,
    GQAWeights,
    LayerWeights,
    MLAWeights,
    Norm,
    Rotation,
    Sparse,
    Weights,
)
from moefuse.hf import internals
from moefuse.models import invariance
from moefuse.models.decoders import DECODERS
from moefuse.models.modules import MoEBlock, ScaledExperts
from moefuse.spec import (
    GQA,
    MLA,
    Activation,
    GatedDeltaNet,
    LayerSpec,
    ModelSpec,
    Unsupported,
)

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
}
_DELTA_INPUTS = "qkvz", "ba", "qkv", "z", "b", "a"


def can_fuse(config: Any) -> bool:
    return config.model_type in DECODERS


def walk(model: Any) -> tuple[ModelSpec, Weights]:
    config, body, walker = model.config, model.base_model, _Walker(model)
    multipliers = DECODERS[config.model_type].multipliers(config)
    _check_parts(model, model.base_model_prefix, "lm_head")
    _check_parts(body, "embed_tokens", "layers", "norm", "rotary_emb")
    if not internals.has_fixed_rotation(model):
        raise Unsupported("the rotary embedding changes with the length")
    layers = enumerate(body.layers[: config.num_hidden_layers])
    specs, weights = zip(*(walker.layer(*each) for each in layers), strict=True)
    spec = ModelSpec(
        body.embed_tokens.num_embeddings,
        config.hidden_size,
        specs,
        **multipliers._asdict(),
        batch_invariant=invariance.is_wanted(model),
    )
    return spec, Weights(body.embed_tokens, weights, walker.norm(body.norm), model.lm_head)


def delta_net_of(module: Any) -> GatedDeltaNet:
    sizes = module.num_k_heads, module.num_v_heads, module.head_k_dim, module.head_v_dim
    return GatedDeltaNet(*sizes, taps=module.conv_kernel_size)


class _Parts:
    """A module's children and tensors, each of which must be taken before the end."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self._taken = module, list[str]()

    def __call__(self, name: str) -> Any:
        """None if the module lacks it."""
        self._taken.append(name)
        return getattr(self._module, name, None)

    def __enter__(self) -> "_Parts":
        return self

    def __exit__(self, error: object, *others: object) -> None:
        if error is None:
            _check_parts(self._module, *self._taken)


class _Walker:
    def __init__(self, model: Any) -> None:
        self._model, self._config = model, model.config
        self._row = DECODERS[model.config.model_type]

    def layer(self, index: int, layer: Any) -> tuple[LayerSpec, LayerWeights]:
        with _Parts(layer) as take:
            kind, attention = self._attention(index, take)
            block = take(internals.feed_forward_name(layer))
            sparse, dense = _block(block) if isinstance(block, MoEBlock) else (None, _dense(block))
            own = LayerWeights(
                self.norm(take("input_layernorm")),
                attention,
                self.norm(take("post_attention_layernorm")),
                *(sparse, dense),
            )
            if hasattr(layer, "pre_feedforward_layernorm"):
                own = self._sandwiched(own, take)
        routing = getattr(own.sparse and own.sparse.experts, "routing", None)
        activation = None if own.dense is None else self._activation()
        return LayerSpec(kind, routing=routing, dense=activation), own

    def norm(self, module: Any) -> Norm:
        _check_parts(module, "weight")
        gain, epsilon = getattr(module, "weight", None), internals.epsilon_of(module)
        return Norm(gain, epsilon, self._row.gain_offset)

    def _optional_norm(self, module: Any) -> Norm | None:
        return None if module is None else self.norm(module)

    def _activation(self) -> Activation:
        if (name := getattr(self._config, self._row.activation_key)) not in _ACTIVATIONS:
            raise Unsupported(f"the step lacks the activation {name!r}")
        return Activation(_ACTIVATIONS[name])

    def _attention(self, index: int, take: _Parts) -> tuple[Any, Any]:
        if (module := take("linear_attn")) is not None:
            return self._delta_net(module)
        module = take("self_attn")
        if not module.is_causal or getattr(self._config, "is_causal", None) is False:
            raise Unsupported("the config turns causal attention off")
        rule = {"scale": module.scaling, "window": self._row.window(self._config, index) or None}
        frequencies, scale = internals.rotary_embedding(self._model, index)
        rotation = Rotation(frequencies, scale, self._row.interleaves(self._config))
        return (self._mla if hasattr(module, "kv_b_proj") else self._gqa)(module, rotation, rule)

    def _gqa(self, module: Any, rotation: Rotation, rule: Any) -> tuple[GQA, GQAWeights]:
        if not hasattr(module, "k_proj"):
            raise Unsupported("a layer takes its keys and values from another")
        width = module.head_dim
        kv_heads = module.k_proj.out_features // width
        heads = kv_heads * module.num_key_value_groups
        with _Parts(module) as take:
            own = GQAWeights(
                *(take("q_proj"), take("k_proj"), take("v_proj"), take("o_proj"), rotation),
                query_norm=self._optional_norm(take("q_norm")),
                key_norm=self._optional_norm(take("k_norm")),
                value_norm=self._optional_norm(take("v_norm")),
                sinks=take("sinks"),
                is_gated=module.q_proj.out_features == 2 * heads * width,
            )
        return GQA(heads, kv_heads, width, width, **rule), own

    def _mla(self, module: Any, rotation: Rotation, rule: Any) -> tuple[MLA, MLAWeights]:
        with _Parts(module) as take:
            own = MLAWeights(
                query_down=take("q_a_proj"),
                query_norm=self._optional_norm(take("q_a_layernorm")),
                query=take("q_b_proj") or take("q_proj"),
                latent=take("kv_a_proj_with_mqa"),
                latent_norm=self.norm(take("kv_a_layernorm")),
                expansion=take("kv_b_proj"),
                output=take("o_proj"),
                rotation=rotation,
                plain_dim=module.qk_nope_head_dim,
                value_dim=module.v_head_dim,
            )
        return MLA(module.num_heads, module.qk_rope_head_dim, module.kv_lora_rank, **rule), own

    def _delta_net(self, module: Any) -> tuple[GatedDeltaNet, DeltaNetWeights]:
        if self._activation() != Activation("silu"):
            raise Unsupported("the delta net's activation is not SiLU")
        with _Parts(module) as take:
            take("act")
            own = DeltaNetWeights(
                [each for name in _DELTA_INPUTS if (each := take(f"in_proj_{name}")) is not None],
                *(_weight(take("conv1d")), take("A_log"), take("dt_bias")),
                self.norm(take("norm"))._replace(offset=0.0),
                take("out_proj"),
            )
        return delta_net_of(module), own

    def _sandwiched(self, own: LayerWeights, take: _Parts) -> LayerWeights:
        """Gemma's layer has a norm on each side of each part, and its experts beside its MLP."""
        own = replace(
            own,
            attention_output_norm=own.feed_forward_norm,
            feed_forward_norm=self.norm(take("pre_feedforward_layernorm")),
            feed_forward_output_norm=self.norm(take("post_feedforward_layernorm")),
            output_scale=take("layer_scalar"),
        )
        if (router := take("router")) is None or own.dense is None:
            return own
        _check_parts(router, "norm", "scale", "proj", "per_expert_scale")
        branch = Branch(
            self.norm(router.norm)._replace(gain=router.scale),
            router.scalar_root_size,
            router.per_expert_scale,
            self.norm(take("pre_feedforward_layernorm_2")),
            self.norm(take("post_feedforward_layernorm_2")),
        )
        experts = ScaledExperts(
            self._config.top_k_experts, take("experts"), router.per_expert_scale
        )
        dense = replace(own.dense, output_norm=self.norm(take("post_feedforward_layernorm_1")))
        return replace(own, sparse=Sparse(_weight(router.proj), None, experts, branch), dense=dense)


def _block(block: Any) -> tuple[Sparse, Dense | None]:
    _check_parts(block.router, "weight", "bias")
    whole = partial(MoEBlock.forward, block) if block.is_part else None  # which never gives a pair
    sparse = Sparse(block.router.weight, block.router.bias, block.experts, whole=whole)
    shared = None
    if block.shared_experts is not None:
        gate = None if block.shared_gate is None else _weight(block.shared_gate)
        shared = replace(_dense(block.shared_experts), output_gate=gate)
    return sparse, shared


def _dense(block: Any) -> Dense:
    _check_parts(block, "gate_proj", "up_proj", "down_proj", "act_fn")
    return Dense(block.gate_proj, block.up_proj, block.down_proj)


def _weight(module: Any) -> Tensor:
    _check_parts(module, "weight")
    return module.weight


def _check_parts(module: nn.Module, *known: str) -> None:
    tensors = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    if unknown := [
        name for name, _ in chain(module.named_children(), tensors) if name not in known
    ]:
        raise Unsupported(f"{type(module).__name__} has a part that the step lacks: {unknown[0]}")
