"""A vLLM layer's activation and routing, as our values."""

from typing import Any

import torch
from torch import Tensor

from moefuse import backends, ops
from moefuse.spec import Activation, Routing
from moefuse.vllm_plugin.support import unsupported

_PLAIN_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")
# Subclasses and other routers may depend on more than the logits, which no trial would show.
PLAIN_ROUTERS = ("CPURouter", "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
_TRIAL_TOKENS = 16


class OtherRule(Exception):
    """Its message says why vLLM has to route."""


def activation_of(layer: Any) -> Activation:
    name, limit = layer.activation.value, layer.swiglu_limit
    alpha, beta = layer.swiglu_alpha, layer.swiglu_beta
    kind = name.removesuffix("_no_mul")
    if name == "swigluoai" and limit in (None, 7) and alpha in (None, 1.702) and beta in (None, 1):
        return Activation("gpt_oss", 7.0, 1.702)
    if name == "swigluoai_uninterleave" and limit is not None and beta in (None, 0, 1):
        return Activation("gpt_oss" if beta else "silu", limit, 1.0 if alpha is None else alpha)
    is_plain = alpha in (None, 1) and not beta and (limit is None or name == "silu")
    if kind in _PLAIN_ACTIVATIONS and is_plain:
        return Activation(kind, limit)
    raise unsupported(f"the experts' activation {name} (limit {limit}, alpha {alpha}, beta {beta})")


def routing_of(layer: Any, router: Any, device: torch.device) -> Routing:
    """The rule that the layer's settings describe, once its router is seen to follow it."""
    if type(router).__name__ not in PLAIN_ROUTERS or layer.custom_routing_function is not None:
        raise OtherRule("the model has a rule of its own")
    if layer.moe_config.has_hash_routing or router.bias_vl is not None:
        raise OtherRule("the choice depends on the tokens' ids")
    bias, grouped = layer.e_score_correction_bias, layer.use_grouped_topk
    try:
        routing = Routing(
            layer.top_k,
            scoring=layer.scoring_func,
            renormalize=bool(layer.renormalize),
            groups=layer.num_expert_group if grouped else 1,
            top_groups=layer.topk_group if grouped else None,
            group_score="max" if bias is None else "top2_sum",
            routed_scale=layer.routed_scaling_factor,
        )
        ops.check_routing(routing, layer.global_num_experts)
    except (TypeError, ValueError) as error:
        raise OtherRule(str(error)) from error
    if not _follows(router, routing, layer, device):
        raise OtherRule(f"its router does not compute {routing}")
    return routing


def _follows(router: Any, routing: Routing, layer: Any, device: torch.device) -> bool:
    shape, generator = (_TRIAL_TOKENS, layer.global_num_experts), torch.Generator().manual_seed(0)
    logits = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)
    x = logits.new_zeros(_TRIAL_TOKENS, layer.hidden_size, dtype=layer.params_dtype)
    bias = layer.e_score_correction_bias

    def by_expert(weights: Tensor, ids: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_(1, ids.long(), weights.float())

    ours = backends.named("reference").route(
        logits, routing, bias if bias is None else bias.float()
    )
    try:
        theirs = router.select_experts(x, logits)
    except Exception as error:  # it may need what only a forward pass provides
        raise OtherRule(f"its router could not be tried ({error!r})") from error
    return torch.allclose(by_expert(*ours), by_expert(*theirs), rtol=1e-3, atol=1e-6)
