"""moefuse, through its public interface."""

from dataclasses import replace

from torch import Tensor

import moefuse
from benchmarks.peers.cases import Case, Forward, to_bfloat16


def _build_quantized(case: Case, activation_dtype: str | None) -> Forward:
    both, width = case.gate_up, case.shape.width

    def part(rows: slice) -> moefuse.QuantizedWeight:
        zeros = None if both.zeros is None else both.zeros[:, rows]
        return replace(both, codes=both.codes[:, rows], scales=both.scales[:, rows], zeros=zeros)

    weights = part(slice(width)), part(slice(width, None)), case.down
    experts = moefuse.Experts.from_quantized(*weights, activation_dtype=activation_dtype)
    return moefuse.FusedMoE(case.shape.routing, experts, bias=case.bias)


def build_int4(case: Case) -> Forward:
    return _build_quantized(case, None)


def build_fp8(case: Case) -> Forward:
    """FP8 activations at every token count, like the peers'."""
    return _build_quantized(case, "fp8")


def build_bf16(case: Case) -> Forward:
    gate, up = to_bfloat16(case.gate_up).chunk(2, 1)
    experts = moefuse.Experts.from_dense(gate, up, to_bfloat16(case.down))
    return moefuse.FusedMoE(case.shape.routing, experts, bias=case.bias)


def route(logits: Tensor, rule: moefuse.Routing, bias: Tensor) -> tuple[Tensor, Tensor]:
    return moefuse.grouped_topk(
        logits,
        rule.top_k,
        groups=rule.groups,
        top_groups=rule.top_groups,
        scoring=rule.scoring,
        group_score=rule.group_score,
        renormalize=rule.renormalize,
        bias=bias,
        routed_scale=rule.routed_scale,
    )
