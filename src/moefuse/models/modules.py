"""The modules that take the place of stock ones in a transformers model."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from moefuse import ops
from moefuse.distributed import group
from moefuse.layers import Experts, fused_experts
from moefuse.layers.mapping import mapped
from moefuse.layers.sharding import ExpertsPart
from moefuse.spec import Routing


def _in_wide_range(x: Tensor) -> Tensor:
    """One rank's part of a sum can overflow float16 while the whole fits."""
    if x.dtype != torch.float16:
        return x
    return x.to(torch.bfloat16 if x.is_cuda else torch.float32)


class MoEBlock(nn.Module):
    """A stock MoE block's router and shared experts, around a `FusedMoE`.

    If it `is_part`, both kinds of experts give this rank's share, and the ranks add those up once.
    """

    def __init__(
        self,
        router: nn.Module,
        experts: nn.Module,
        shared_experts: nn.Module | None,
        shared_gate: nn.Module | None,
        is_part: bool = False,
    ) -> None:
        super().__init__()
        self.router, self.experts, self.is_part = router, experts, is_part
        self.shared_experts, self.shared_gate = shared_experts, shared_gate

    def forward(self, hidden_states: Tensor, router_logits: Tensor | None = None) -> Tensor:
        x = hidden_states.flatten(0, -2)
        logits = self.router(x) if router_logits is None else router_logits
        y = self.experts(_in_wide_range(x) if self.is_part else x, logits)
        if self.shared_experts is not None:
            shared = self.shared_experts(x)
            if self.shared_gate is not None:
                shared = shared * self.shared_gate(x).sigmoid()
            y = y + (shared.to(y.dtype) if self.is_part else shared)
        return (group.add_up(y).to(x.dtype) if self.is_part else y).view(hidden_states.shape)


class PairMoEBlock(MoEBlock):
    """For a layer that also takes the routing weights from its block, only to drop them."""

    def forward(self, hidden_states: Tensor, router_logits: Tensor | None = None) -> Any:
        return super().forward(hidden_states, router_logits), None


class RoutedExperts(nn.Module):
    """Packed experts, called as a stock block calls its own."""

    def __init__(self, experts: Experts | ExpertsPart) -> None:
        super().__init__()
        self.experts = experts
        self.num_experts = experts._count if isinstance(experts, Experts) else experts.num_experts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if isinstance(self.experts, ExpertsPart):
            part = self.experts(_in_wide_range(hidden_states), top_k_weights, top_k_index)
            return group.add_up(part).to(hidden_states.dtype)
        return fused_experts(hidden_states, self.experts, top_k_weights, top_k_index)


class ScaledExperts(nn.Module):
    """`RoutedExperts` called as a `FusedMoE` is, with a factor on each expert's routing weight."""

    def __init__(self, top_k: int, routed: RoutedExperts, scales: Tensor) -> None:
        super().__init__()
        self.routing, self.routed, self.scales = Routing(top_k), routed, scales

    def forward(self, x: Tensor, router_logits: Tensor) -> Tensor:
        weights, ids = ops.fused_topk(router_logits, self.routing.top_k)
        return self.routed(
            x, ids, weights * self.scales.index_select(0, ids.flatten()).view_as(ids)
        )


class LoraLinear(nn.Module):
    """A low-rank update beside a linear layer, whose packed weight stays as it was stored."""

    def __init__(self, base: nn.Module, down: nn.Linear, up: nn.Linear) -> None:
        super().__init__()
        self.base, self.down, self.up = base, down, up
        self.in_features, self.out_features = down.in_features, up.out_features

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


class _LogitsOnly(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return functional.linear(
            x if x.dtype == weight.dtype else x.to(weight.dtype), weight, self.bias
        )


@functools.cache
def _logits_only_class(stock: type) -> type:
    return type(stock.__name__, (_LogitsOnly, stock), {})


def stop_at_logits(router: nn.Module) -> None:
    """Leave the choice to `FusedMoE`. `output_router_logits` finds a router by its stock class."""
    if not hasattr(router, "bias"):
        router.register_parameter("bias", None)
    stock: type = type(router)
    router.__class__ = _logits_only_class(stock)


class NarrowEmbedding(nn.Embedding):
    """Keeps a 16-bit table in a float32 model, and widens only the rows that it looks up."""

    _output_like: Tensor

    def __init__(self, table: Tensor, padding_idx: int | None, dtype: torch.dtype) -> None:
        super().__init__(table.shape[0], table.shape[1], padding_idx, device="meta")
        # As the first parameter, the table would decide what transformers calls the model's dtype.
        del self.weight
        self.register_buffer("weight", table)
        self.register_buffer("_output_like", table.new_empty(0, dtype=dtype), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids).to(self._output_like.dtype)


class HostEmbedding(nn.Module):
    """A table that stays in host memory, as it was stored. The rows looked up follow the model."""

    _output_like: Tensor

    def __init__(self, table: Tensor, scale: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.scale = table, scale  # neither parameter nor buffer, so `to` leaves it
        self.register_buffer("_output_like", table.new_empty(0, dtype=dtype), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        rows = functional.embedding(ids.to(self.weight.device), self.weight).to(
            self._output_like.device
        )
        return (rows if self.scale == 1 else rows.float() * self.scale).to(self._output_like.dtype)

    def map_to_device(self) -> None:
        """Let the GPU read rows over the bus itself, which a CUDA graph can hold."""
        if self._output_like.is_cuda and self.weight.is_cpu:
            self._table, self.weight = self.weight, mapped(self.weight, self._output_like.device)
