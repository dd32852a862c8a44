"""A layer around products that want each expert's rows to lie together."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.peers.adapters.activation import activate
from benchmarks.peers.adapters.vllm_kernels import VllmKernels
from benchmarks.peers.cases import Case, Forward

# From rows [T K, in] and each expert's first row (int64 [E + 1]) to rows [T K, out].
Product = Callable[[Tensor, Tensor], Tensor]


def _numbered_slots(case: Case) -> Tensor:
    """Made once, so that the timed call has no kernel for it."""
    size = max(case.tokens), case.shape.routing.top_k
    return torch.arange(size[0] * size[1], device=case.down.codes.device).int().view(size)


def around(vllm: VllmKernels, case: Case, gate_up: Product, down: Product) -> Forward:
    shape, top_k, slots = case.shape, case.shape.routing.top_k, _numbered_slots(case)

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
        return sum_slots(vllm, results, weights, row_of_slot, starts)

    return forward


def sorter(vllm: VllmKernels, case: Case) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """From ids to each expert's first row and each slot's row, for a peer that moves the rows."""
    slots, experts = _numbered_slots(case), case.shape.experts
    size = vllm.operators.moe_permute_sort_workspace_size(slots.numel(), experts)
    workspace = slots.new_empty(size, dtype=torch.int8)

    def sort(ids: Tensor) -> tuple[Tensor, Tensor]:
        starts = ids.new_empty(experts + 1, dtype=torch.int64)
        row_of_slot, *scratch = (torch.empty_like(ids) for _ in range(4))
        vllm.operators.moe_prepare_scatter(
            ids, slots[: len(ids)], None, experts, experts, starts, row_of_slot, workspace, *scratch
        )
        return starts, row_of_slot

    return sort


def sum_slots(
    vllm: VllmKernels, results: Tensor, weights: Tensor, row_of_slot: Tensor, starts: Tensor
) -> Tensor:
    (tokens, top_k), rows = weights.shape, row_of_slot.view(-1)
    y = results.new_empty(tokens, results.shape[1])
    vllm.operators.moe_unpermute(results, weights, rows, starts, top_k, y)
    return y
