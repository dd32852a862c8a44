"""The operations: each validates once, then calls its backend."""

from moefuse.ops.flattening import flatten_banks, flatten_matrix
from moefuse.ops.products import Operand, check_choices, run_experts, run_linear, run_moe
from moefuse.ops.routing import check_routing, fused_topk, grouped_topk, route

__all__ = [
    "Operand",
    "check_choices",
    "check_routing",
    "flatten_banks",
    "flatten_matrix",
    "fused_topk",
    "grouped_topk",
    "route",
    "run_experts",
    "run_linear",
    "run_moe",
]
