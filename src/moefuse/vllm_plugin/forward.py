"""All that vLLM calls on a forward pass. It does not import vLLM, so any machine can test it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from moefuse.layers import Linear, join_linears
from moefuse.layers.sharding import ExpertsPart
from moefuse.spec import Routing


def hold_experts(
    layer: nn.Module, part: ExpertsPart, routing: Routing | None, bias: Tensor | None
) -> None:
    """Without `routing`, vLLM chooses the experts."""
    layer.add_module("moefuse", part if routing is None else part.with_routing(routing, bias))


class ExpertsForward:
    """Both methods give this rank's partial sum. vLLM adds the shared experts and reduces."""

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """The ids are those of the whole layer, and -1 for a token that only pads the batch."""
        return layer.moefuse(x, topk_weights, topk_ids)

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        return layer.moefuse(x, router_logits)


def hold_matrices(layer: nn.Module, matrices: Sequence[nn.Module], outputs: int) -> None:
    """Their outputs lie side by side, and zeros fill what remains of `outputs`."""
    linears = [each for each in matrices if isinstance(each, Linear)]
    if len(linears) == len(matrices) > 1 and (joined := join_linears(linears)) is not None:
        matrices = [joined]
    layer.add_module("moefuse", _SideBySide(matrices, outputs))


class _SideBySide(nn.Module):
    def __init__(self, matrices: Sequence[nn.Module], outputs: int) -> None:
        super().__init__()
        self.matrices, self.outputs = nn.ModuleList(matrices), outputs

    def forward(self, x: Tensor) -> Tensor:
        results = [matrix(x) for matrix in self.matrices] or [x[..., :0]]
        y = results[0] if len(results) == 1 else torch.cat(results, -1)
        missing = self.outputs - y.shape[-1]
        return functional.pad(y, (0, missing)) if missing else y


class LinearForward:
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = layer.moefuse(x)
        return y if bias is None else y + bias
