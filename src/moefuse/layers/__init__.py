"""Modules that hold packed weights."""

from moefuse.layers.experts import Experts, fused_experts, pack_experts
from moefuse.layers.joining import join_linears, join_rows, join_with_gaps
from moefuse.layers.linear import Linear, pack_linear
from moefuse.layers.moe import FusedMoE
from moefuse.layers.shared import join_shared

__all__ = [
    "Experts",
    "FusedMoE",
    "Linear",
    "fused_experts",
    "join_linears",
    "join_rows",
    "join_shared",
    "join_with_gaps",
    "pack_experts",
    "pack_linear",
]
