"""The operations: each validates once, then calls its backend."""

from moefuse.ops.products import Operand, describe, run_experts, run_linear, run_moe
from moefuse.ops.routing import check_routing, fused_topk, grouped_topk

__all__ = [
    "Operand",
    "check_routing",
    "describe",
    "fused_topk",
    "grouped_topk",
    "run_experts",
    "run_linear",
    "run_moe",
]
