"""The MoE model families, one row each."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from moefuse.checkpoints import CheckpointError
from moefuse.checkpoints.errors import one_line
from moefuse.hf import ignored_settings, internals
from moefuse.spec import Routing


@dataclass(frozen=True)
class Family:
    """How to read a family's config, and what its MoE block calls its children."""

    routing: Callable[[Any], Routing | None]  # None: the stock block runs around our experts
    router: str = "gate"
    float32_logits: bool = False
    selection_bias: str | None = None  # its path from the block
    returns_pair: bool = False  # the layer takes two values from the block, and drops the second
    shared_experts: str | None = None
    shared_gate: str | None = None
    # Keys of the original configs that transformers does not read, with the values it assumes.
    assumes: Mapping[str, tuple[object, ...]] = field(default_factory=dict)


def _softmax(config: Any) -> Routing:
    return Routing(config.num_experts_per_tok)


def _qwen(config: Any) -> Routing:
    return Routing(config.num_experts_per_tok, renormalize=bool(config.norm_topk_prob))


def _deepseek_v2(config: Any) -> Routing:
    grouped = config.topk_method == "group_limited_greedy"
    return Routing(
        config.num_experts_per_tok,
        renormalize=False,
        groups=config.n_group if grouped else 1,
        top_groups=config.topk_group if grouped else None,
        group_score="max",
        routed_scale=config.routed_scaling_factor,
    )


def _grouped(config: Any, scoring: str = "sigmoid") -> Routing:
    return Routing(
        config.num_experts_per_tok,
        scoring=scoring,
        renormalize=bool(config.norm_topk_prob),
        groups=config.n_group,
        top_groups=config.topk_group,
        group_score="top2_sum",
        routed_scale=config.routed_scaling_factor,
    )


def _mistral4(config: Any) -> Routing:
    return _grouped(config, "softmax")


def _nemotron(config: Any) -> Routing | None:
    # Latent experts sit between two projections that only the stock block applies.
    return _grouped(config) if config.moe_latent_size is None else None


def _minimax_m2(config: Any) -> Routing:
    return Routing(config.num_experts_per_tok, scoring="sigmoid")


def _lfm2(config: Any) -> Routing:
    scale = config.routed_scaling_factor
    return replace(_qwen(config), scoring="sigmoid", routed_scale=scale, epsilon=1e-6)


def _stock(config: Any) -> None:
    """For a rule that `Routing` cannot express."""


_GATED_SHARED = Family(_qwen, shared_experts="shared_expert", shared_gate="shared_expert_gate")
_DEEPSEEK_V3 = Family(
    _grouped,
    float32_logits=True,
    selection_bias="gate.e_score_correction_bias",
    shared_experts="shared_experts",
    assumes={"topk_method": ("noaux_tc",), "moe_layer_freq": (1,)},
)


def _sparse_attention(indexer_interleaves: bool) -> Family:
    rotation = {"rope_interleave": (True,), "indexer_rope_interleave": (indexer_interleaves,)}
    return replace(_DEEPSEEK_V3, assumes={**_DEEPSEEK_V3.assumes, **rotation})


FAMILIES = {
    "mixtral": Family(_softmax),
    "minimax": Family(_softmax),
    "granitemoe": Family(_softmax, router="router"),
    "gpt_oss": Family(_softmax, router="router", returns_pair=True),
    "olmoe": Family(_qwen),
    "flex_olmo": Family(_qwen),
    "qwen2_moe": _GATED_SHARED,
    "qwen3_moe": Family(_qwen),
    "qwen3_next": _GATED_SHARED,
    "qwen3_5_moe_text": replace(_GATED_SHARED, routing=_softmax),
    "qwen4_moe_text": _GATED_SHARED,
    "qwen4_exp_text": _GATED_SHARED,
    "deepseek_v2": Family(
        _deepseek_v2,
        float32_logits=True,
        shared_experts="shared_experts",
        assumes={"topk_method": ("greedy", "group_limited_greedy"), "moe_layer_freq": (1,)},
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _sparse_attention(indexer_interleaves=False),
    "deepseek_v4": Family(_stock, assumes={"norm_topk_prob": (True,)}),
    "glm4_moe": _DEEPSEEK_V3,
    "glm4_moe_lite": _DEEPSEEK_V3,
    "glm_moe_dsa": _sparse_attention(indexer_interleaves=True),
    "dots1": _DEEPSEEK_V3,
    "nemotron_h": replace(_DEEPSEEK_V3, routing=_nemotron),
    "mistral4": Family(_mistral4, shared_experts="shared_experts"),
    "minimax_m2": Family(
        _minimax_m2,
        selection_bias="e_score_correction_bias",
        assumes={"use_routing_bias": (True,), "sliding_window": (None,)},
    ),
    "lfm2_moe": Family(_lfm2, selection_bias="expert_bias"),
}
UNLISTED = Family(_stock)
# Known to read a linear layer's `weight`. Any other such family is found out while it loads.
_READ_WEIGHTS = ("mamba", "mamba2", "falcon_mamba", "recurrent_gemma", "rwkv", "hy_v4")
_NOT_PACKABLE = "the family {!r} is not supported: its layers do not run on packed weights"


def find_family(model: Any) -> Family | None:
    """None for a dense model."""
    config = model.config
    if config.model_type in _READ_WEIGHTS:
        raise CheckpointError(_NOT_PACKABLE.format(config.model_type))
    if not any(map(internals.is_experts, model.modules())):
        if (sparse := next(filter(_is_sparse, model.modules()), None)) is not None:
            raise CheckpointError(
                f"the MoE family {config.model_type!r} is not supported: its "
                f"{type(sparse).__name__} does not use transformers' experts interface"
            )
        return FAMILIES.get(config.model_type)
    family = FAMILIES.get(config.model_type, UNLISTED)
    for key, known in family.assumes.items():
        if getattr(config, key, known[0]) not in known:
            ignored_settings.refuse(config, key, known)
    return family


@contextlib.contextmanager
def refusing_packed_weights(config: Any) -> Iterator[None]:
    """Around stock code that may reach for a weight that is packed, or not there yet."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        refusal = _NOT_PACKABLE.format(config.model_type)
        raise CheckpointError(f"{refusal} ({one_line(error)})") from error


def _is_sparse(module: nn.Module) -> bool:
    """By its name, or by holding experts: a family's name is in all its classes' names."""
    ending = re.search("(Experts?|Router|Mo[eE](Block)?)$", type(module).__name__)
    return ending is not None or hasattr(module, "experts")
