"""All that vLLM calls on a forward pass. It does not import vLLM, so any machine can test it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from moefuse import ops
from moefuse.layers import Linear, join_linears
from moefuse.layers.sharding import ExpertsPart
from moefuse.spec import Routing
from moefuse.vllm_plugin.support import unsupported

# On an empty tensor these fail with no word of why, or as `cat` does, not at all.
_USES_OF_VALUES = frozenset(
    {"linear", "matmul", "mm", "addmm", "bmm", "einsum", "cat", "stack", "split", "chunk"}
    | {"__getitem__", "view", "reshape", "t", "T", "mT", "transpose", "permute"}
)


def hold_experts(
    layer: nn.Module, part: ExpertsPart, routing: Routing | None, bias: Tensor | None
) -> None:
    """Without `routing`, vLLM chooses the experts."""
    layer.add_module("moefuse", part if routing is None else _Routed(part, routing, bias))


class _Routed(nn.Module):
    bias: Tensor | None

    def __init__(self, part: ExpertsPart, routing: Routing, bias: Tensor | None) -> None:
        super().__init__()
        self.part, self.fused = part, part.with_routing(routing, bias)
        self._rule = dataclasses.asdict(routing)
        bias = None if bias is None else bias.detach().to(torch.float32, copy=True)
        self.register_buffer("bias", bias, persistent=False)

    def forward(self, x: Tensor, logits: Tensor, is_padding: Tensor | None) -> Tensor:
        """The fused kernels take no mask, and a batch of one row has no padding."""
        if is_padding is None or len(x) == 1:
            return self.fused(x, logits)
        weights, ids = ops.grouped_topk(logits, bias=self.bias, **self._rule)
        return self.part(x, weights, ids.masked_fill_(is_padding[:, None], -1))


class ExpertsForward:
    """Both methods give this rank's partial sum. vLLM adds the shared experts and reduces."""

    _padding: Callable[[int], Tensor | None]  # which of so many rows only pad the batch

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
        return layer.moefuse(x, router_logits, self._padding(x.shape[0]))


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


class NoWeight(nn.Parameter):
    """A packed layer's `weight`, at which latent attention and LoRA look for a device and type."""

    module: str

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__
        if name in _USES_OF_VALUES:
            leaves = tree_leaves((arguments, options))
            module = next(each.module for each in leaves if isinstance(each, NoWeight))
            raise unsupported(f"this model, which reads {module}.weight where moefuse packed it")
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **options or {})


class LinearForward:
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = layer.moefuse(x)
        return y if bias is None else y + bias
