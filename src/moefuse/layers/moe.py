"""A whole MoE layer: routing and experts in one call."""

import math
from typing import Any

import torch
from torch import Tensor

from moefuse import ops
from moefuse.layers import packing
from moefuse.layers.experts import Experts
from moefuse.ops.checks import FLOATS, INDICES, check_tensor
from moefuse.spec import Routing


class FusedMoE(packing.PackedModule):
    """Routes each token from its logits and runs its experts.

    `bias` [E] is the selection bias, kept in float32. With `expert_map` [E], which gives each
    routed expert's position in `experts` or -1, the result is these experts' share of the sum.
    """

    _bias: Tensor | None
    _expert_map: Tensor | None

    def __init__(
        self,
        routing: Routing,
        experts: Experts,
        *,
        bias: Tensor | None = None,
        expert_map: Tensor | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(routing, Routing):
            raise TypeError(f"routing must be moefuse.Routing, not {type(routing).__name__}")
        if not isinstance(experts, Experts):
            raise TypeError(f"experts must be moefuse.Experts, not {type(experts).__name__}")
        self.routing, self.experts = routing, experts
        device, routed = experts._device(), experts._count
        if expert_map is not None:
            check_tensor("expert_map", expert_map, ("E",), INDICES)
            local = (expert_map >= 0) & (expert_map < routed)
            expert_map = expert_map.where(local, -1).to(device, torch.int32).contiguous()
            routed = len(expert_map)
        ops.check_routing(routing, routed)
        if bias is not None:
            check_tensor("bias", bias, (routed,), FLOATS)
            bias = bias.detach().to(device, torch.float32, copy=True).contiguous()
        self.register_buffer("_bias", packing.as_bits(bias), persistent=False)
        self.register_buffer("_expert_map", expert_map, persistent=False)

    def forward(self, x: Tensor, router_logits: Tensor) -> Tensor:
        """x is [..., H] and router_logits [..., E]; the result is shaped and typed like x."""
        if isinstance(x, Tensor) and isinstance(router_logits, Tensor) and x.ndim not in (0, 2):
            tokens = math.prod(x.shape[:-1])
            if router_logits.shape[:-1] not in (x.shape[:-1], (tokens,)) or not router_logits.ndim:
                raise ValueError(
                    f"router_logits must have a row for each token of x {list(x.shape)}, in the "
                    f"same order, but is {list(router_logits.shape)}"
                )
            logits = router_logits.reshape(tokens, router_logits.shape[-1])
            return self.forward(x.reshape(tokens, x.shape[-1]), logits).view(x.shape)
        # As attributes, these three would take a tenth of a call's time on the host.
        bias, expert_map = packing.from_bits(self._buffers["_bias"]), self._buffers["_expert_map"]
        experts: Any = self._modules["experts"]
        return experts._route_and_run(x, router_logits, self.routing, bias, expert_map)

    def extra_repr(self) -> str:
        return str(self.routing)

    def _device(self) -> torch.device:
        own = next(self.buffers(recurse=False), None)
        return self.experts._device() if own is None else own.device

    def _move(self, device: torch.device) -> None:
        self.experts.to(device)
        for name, buffer in list(self.named_buffers(recurse=False)):
            setattr(self, name, buffer.to(device))
