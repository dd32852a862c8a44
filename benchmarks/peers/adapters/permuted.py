"""A layer around products that want each expert's rows to lie together."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.peers.adapters.activation import activate
from benchmarks.peers.adapters.vllm_kernels import VllmKernels
from benchmarks.peers.cases import Case, Forward

# From rows [T K, in] and each expert's first row (int64 [E + 1]) to rows [T K, out].
Product = Callable[[Tensor, Tensor], Tensor]


def around(vllm: VllmKernels, case: Case, gate_up: Product, down: Product) -> Forward:
    shape, top_k = case.shape, case.shape.routing.top_k
    # Numbered once, so that the timed call has no kernel for it.
    slots = case.down.codes.new_empty(max(case.tokens), top_k, dtype=torch.int32)
    slots.view(-1).copy_(torch.arange(slots.numel()))

    def forward(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids = vllm.route(logits, shape.routing, case.bias)
        rows = x.new_empty(ids.numel(), shape.hidden)
        starts = ids.new_empty(shape.experts + 1, dtype=torch.int64)
        row_of_slot, slot_of_row = torch.empty_like(ids), ids.new_empty(ids.numel())
        experts = None, shape.experts, shape.experts  # no map: all of them are on this GPU
        vllm.operators.moe_permute(
            x, ids, slots[: len(x)], *experts, top_k, rows, starts, row_of_slot, slot_of_row
        )
        results = down(activate(gate_up(rows, starts)), starts)
        y = torch.empty_like(x)
        vllm.operators.moe_unpermute(results, weights, row_of_slot.view(-1), starts, top_k, y)
        return y

    return forward
