"""moefuse, with its layers made as the loader makes them."""

from torch import Tensor

import moefuse
from benchmarks.peers.cases import Case, Forward, to_bfloat16
from moefuse import formats, layers
from moefuse.formats import ActivationFormat, Weight


def build_quantized(case: Case, activations: ActivationFormat | None = None) -> Forward:
    """Optional activations are those of a checkpoint that asks for them: used where faster."""
    width = case.shape.width

    def read(run: slice) -> tuple[Weight, Weight, Weight]:
        def part(weight: Weight, rows: slice) -> Weight:
            return formats.map_tensors(weight, lambda tensor: tensor[run, rows])

        gate, up = part(case.gate_up, slice(width)), part(case.gate_up, slice(width, None))
        return gate, up, part(case.down, slice(None))

    device = case.down.codes.device
    experts = layers.pack_experts(read, case.shape.experts, device, activations=activations)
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
