"""From router logits to each token's experts and weights."""

from typing import Any

import torch
from torch import Tensor

from moefuse import backends
from moefuse.ops import gradients
from moefuse.ops.checks import FLOATS, check_tensor, needs_dispatcher
from moefuse.spec import MAX_EXPERTS, MAX_TOKENS, Routing, check_size, drops_groups

# A registered operation takes no dataclass, so a Routing crosses as its fields.
ROUTING_SCHEMA = (
    "int top_k, str scoring, bool renormalize, int groups, int? top_groups, str? group_score, "
    "float routed_scale, float epsilon"
)


def routing_fields(routing: Routing) -> tuple[Any, ...]:
    return (
        routing.top_k,
        routing.scoring,
        routing.renormalize,
        routing.groups,
        routing.top_groups,
        routing.group_score,
        routing.routed_scale,
        routing.epsilon,
    )


def routing_from(fields: tuple[Any, ...]) -> Routing:
    return Routing(**dict(zip(Routing.__dataclass_fields__, fields, strict=True)))


def fused_topk(logits: Tensor, top_k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """Softmax routing of logits [T, E]: weights (float32) and ids (int32), [T, K], best first.

    On equal scores the lower id wins.
    """
    return route(logits, Routing(top_k, renormalize=renormalize), None)


def grouped_topk(
    logits: Tensor,
    top_k: int,
    *,
    groups: int,
    top_groups: int,
    scoring: str,
    group_score: str,
    renormalize: bool,
    bias: Tensor | None = None,
    routed_scale: float = 1.0,
    epsilon: float = Routing.epsilon,
) -> tuple[Tensor, Tensor]:
    """Like `fused_topk`, with every option of `Routing`. `bias` [E] affects only the choice.

    The rule has no defaults, because a guessed one would misroute silently.
    """
    routing = Routing(
        top_k,
        scoring=scoring,
        renormalize=renormalize,
        groups=groups,
        top_groups=top_groups,
        group_score=group_score,
        routed_scale=routed_scale,
        epsilon=epsilon,
    )
    return route(logits, routing, bias)


def check_routing(routing: Routing, experts: int) -> None:
    """Whether the rule can choose among this many experts."""
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"routing takes 1 to {MAX_EXPERTS} experts, not {experts}")
    if experts % routing.groups:
        raise ValueError(f"groups={routing.groups} must divide the {experts} experts evenly")
    group_size = experts // routing.groups
    candidates = group_size * (routing.top_groups or 1)
    if routing.top_k > candidates:
        raise ValueError(f"top_k={routing.top_k} is more than the {candidates} experts on offer")
    if drops_groups(routing) and routing.group_score == "top2_sum" and group_size < 2:
        raise ValueError("group_score='top2_sum' needs two experts in each group; use 'max'")


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    check_tensor("logits", logits, ("T", "E"), FLOATS)
    check_routing(routing, logits.shape[1])
    check_size("logits", logits.shape[0], MAX_TOKENS, "tokens", "split the batch")
    if bias is not None:
        check_tensor("bias", bias, (logits.shape[1],), FLOATS, logits.device)
        bias = bias.float()
    if needs_dispatcher(logits, bias):
        return torch.ops.moefuse.route(logits, bias, *routing_fields(routing))
    return _call_backend(logits, routing, bias)


def _call_backend(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    backend = backends.select(logits.device)
    if len(logits) == 0:
        return _empty_choices(logits, None, routing.top_k)
    return backend.route(logits.contiguous(), routing, None if bias is None else bias.contiguous())


@torch.library.custom_op(
    "moefuse::route",
    mutates_args=(),
    schema=f"(Tensor logits, Tensor? bias, {ROUTING_SCHEMA}) -> (Tensor, Tensor)",
)
def _route_operation(logits: Tensor, bias: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    return _call_backend(logits, routing_from(fields), bias)


@_route_operation.register_fake
def _empty_choices(
    logits: Tensor, bias: Tensor | None, top_k: int, *fields: Any
) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


gradients.guard("route")
