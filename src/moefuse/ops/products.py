"""The products with packed weights: a whole MoE layer, its experts alone, and a dense Linear."""

from typing import Any, Protocol

import torch
from torch import Tensor

from moefuse import backends
from moefuse.backends import Bank, Packed
from moefuse.ops import flattening, gradients, mixtures
from moefuse.ops.checks import FLOATS, INDICES, check_tensor, needs_dispatcher
from moefuse.ops.routing import ROUTING_SCHEMA, check_routing, routing_fields, routing_from
from moefuse.spec import MAX_EXPERTS, MAX_TOKENS, Routing, check_size

_GPU_FLOATS = (torch.bfloat16, torch.float16)


class Operand(Protocol):
    """A module's weights in two forms: for a backend, and flattened for a registered operation."""

    def _packed(self) -> Any: ...

    def _flattened(self) -> flattening.Flattened: ...


def _check_input(x: Tensor, weight: Packed) -> None:
    device = weight.data.device
    check_tensor("x", x, ("T", weight.layout.columns), FLOATS, device)
    check_size("x", x.shape[0], MAX_TOKENS, "tokens", "split the batch")
    if x.dtype not in _GPU_FLOATS and x.is_cuda:
        raise TypeError(f"on a GPU, x must be bfloat16 or float16, not {x.dtype}")


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def check_choices(
    x: Tensor, weights: Tensor, ids: Tensor, expert_map: Tensor | None, out: Tensor | None
) -> None:
    device = x.device
    check_tensor("ids", ids, (x.shape[0], "K"), INDICES, device)
    check_tensor("weights", weights, ids.shape, FLOATS, device)
    if ids.shape[1] == 0:
        raise ValueError("ids must name at least one expert for each token; use -1 for none")
    check_size("ids", ids.shape[1], MAX_EXPERTS, "experts for each token", "sum several calls")
    if expert_map is not None:
        check_tensor("expert_map", expert_map, ("E",), INDICES, device)
        if expert_map.shape[0] == 0:
            raise ValueError("expert_map must have one entry for each routed expert, but is empty")
    if out is not None:
        check_tensor("out", out, x.shape, (x.dtype,), device)


def run_experts(
    x: Tensor,
    operand: Operand,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    banks = operand._packed()
    _check_input(x, banks[0].gate_up)
    check_choices(x, weights, ids, expert_map, out)
    if needs_dispatcher(x, weights, out):
        y = torch.ops.moefuse.experts(x, weights, ids, expert_map, *operand._flattened())
    else:
        in_place = out is not None and out.is_contiguous() and not _share_memory(out, x)
        y = _experts(x, banks, weights, ids, expert_map, out if in_place else None)
        if y is out:
            torch.autograd.graph.increment_version(out)  # autograd may have saved its old values
    return y if out is None or out is y else out.copy_(y)


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _experts(
    x: Tensor,
    banks: tuple[Bank, ...],
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x) if out is None else out
    if x.shape[0]:
        choices = weights.contiguous(), ids.contiguous(), _contiguous(expert_map)
        backend = backends.named(banks[0].down.layout.backend)
        if mixtures.is_one_call(banks):
            backend.experts(x, banks[0], *choices, out)
        else:
            mixtures.run(x, banks, *choices, out)
    return out


def run_moe(
    x: Tensor,
    operand: Operand,
    logits: Tensor,
    routing: Routing,
    bias: Tensor | None,
    expert_map: Tensor | None,
) -> Tensor:
    """`bias` and `expert_map` belong to the layer, which has checked them and made them dense."""
    banks = operand._packed()
    _check_input(x, banks[0].gate_up)
    local = banks[0].down.data if len(banks) == 1 else banks[0].members
    routed = (local if expert_map is None else expert_map).shape[0]
    check_tensor("router_logits", logits, (x.shape[0], routed), FLOATS, x.device)
    check_routing(routing, routed)
    if bias is not None and bias.shape[0] != routed:
        raise ValueError(
            f"the layer's bias is for {bias.shape[0]} experts, but it routes to {routed}"
        )
    for owned in (bias, expert_map):
        if owned is not None and owned.device != x.device:
            raise ValueError("the layer and its experts are on different devices; move the layer")
    if needs_dispatcher(x, logits):
        return torch.ops.moefuse.moe(
            x, logits, bias, expert_map, *operand._flattened(), *routing_fields(routing)
        )
    return _moe(x, banks, logits, routing, bias, expert_map)


def _moe(
    x: Tensor,
    banks: tuple[Bank, ...],
    logits: Tensor,
    routing: Routing,
    bias: Tensor | None,
    expert_map: Tensor | None,
) -> Tensor:
    x = x.contiguous()
    out = torch.empty_like(x)
    if x.shape[0]:
        backend, logits = backends.named(banks[0].down.layout.backend), logits.contiguous()
        if mixtures.is_one_call(banks):
            backend.moe(x, banks[0], logits, routing, bias, expert_map, out)
        else:
            mixtures.run(x, banks, *backend.route(logits, routing, bias), expert_map, out)
    return out


def run_linear(x: Tensor, operand: Operand) -> Tensor:
    weight = operand._packed()
    _check_input(x, weight)
    if weight.bias is not None:
        check_tensor("bias", weight.bias, (weight.layout.rows,), FLOATS, x.device)
    if needs_dispatcher(x, weight.bias):
        return torch.ops.moefuse.linear(x, *operand._flattened())
    return _linear(x, weight)


def _linear(x: Tensor, weight: Packed) -> Tensor:
    out = x.new_empty((x.shape[0], weight.layout.rows))
    if weight.order is not None:
        x = x.index_select(1, weight.order[0])
        weight = Packed(weight.layout, weight.data, weight.bias)
    if x.shape[0]:
        backends.named(weight.layout.backend).linear(x.contiguous(), weight, out)
    return out


def _register(name: str, arguments: str) -> Any:
    return torch.library.custom_op(
        f"moefuse::{name}", mutates_args=(), schema=f"(Tensor x, {arguments}) -> Tensor"
    )


_WEIGHTS_SCHEMA = "Tensor?[] tensors, str description"


@_register("experts", f"Tensor weights, Tensor ids, Tensor? expert_map, {_WEIGHTS_SCHEMA}")
def _experts_operation(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    expert_map: Tensor | None,
    tensors: list[Tensor | None],
    description: str,
) -> Tensor:
    return _experts(x, flattening.banks_from(tensors, description), weights, ids, expert_map)


@_register(
    "moe", f"Tensor logits, Tensor? bias, Tensor? expert_map, {_WEIGHTS_SCHEMA}, {ROUTING_SCHEMA}"
)
def _moe_operation(
    x: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    expert_map: Tensor | None,
    tensors: list[Tensor | None],
    description: str,
    *fields: Any,
) -> Tensor:
    return _moe(
        x,
        flattening.banks_from(tensors, description),
        logits,
        routing_from(fields),
        bias,
        expert_map,
    )


@_register("linear", _WEIGHTS_SCHEMA)
def _linear_operation(x: Tensor, tensors: list[Tensor | None], description: str) -> Tensor:
    return _linear(x, flattening.matrix_from(tensors, description))


@_experts_operation.register_fake
def _shaped_like_input(x: Tensor, *arguments: Any) -> Tensor:
    return x.new_empty(x.shape)


_moe_operation.register_fake(_shaped_like_input)


@_linear_operation.register_fake
def _one_column_per_row(x: Tensor, tensors: list[Tensor | None], description: str) -> Tensor:
    layout = flattening.parse_matrix(description)
    return x.new_empty((x.shape[0], layout.rows))


for _name in "experts", "moe", "linear":
    gradients.guard(_name)
