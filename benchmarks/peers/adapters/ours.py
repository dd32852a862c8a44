"""moefuse, through its public interface and with its default settings."""

from dataclasses import replace

from torch import Tensor

import moefuse
from benchmarks.peers.cases import Case, Forward, to_bfloat16


def build_int4(case: Case) -> Forward:
    both, width = case.gate_up, case.shape.width
    gate, up = (
        replace(
            both, codes=both.codes[:, rows], scales=both.scales[:, rows], zeros=both.zeros[:, rows]
        )
        for rows in (slice(width), slice(width, None))
    )
    experts = moefuse.Experts.from_quantized(gate, up, case.down)
    return moefuse.FusedMoE(case.shape.routing, experts, bias=case.bias)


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
