"""moefuse as a candidate for a benchmark that hands out layers: build(layer) -> forward(x, logits).

A layer has a `shape` with its routing rule, a `router_bias`, and int4 matrices `gate_up` (gate rows
first) and `down`, each with `codes`, `scales`, `zeros` and `to_bfloat16()`.
"""

from typing import Any

import moefuse


def _routed(layer: Any, experts: moefuse.Experts) -> moefuse.FusedMoE:
    shape = layer.shape
    common = {"renormalize": shape.renormalize, "routed_scale": shape.routed_scale}
    if not shape.groups:
        return moefuse.FusedMoE(moefuse.Routing(shape.top_k, **common), experts)
    groups = {"groups": shape.groups, "top_groups": shape.top_groups, "group_score": "top2_sum"}
    routing = moefuse.Routing(shape.top_k, scoring="sigmoid", **groups, **common)
    return moefuse.FusedMoE(routing, experts, bias=layer.router_bias)


def _split(matrix: Any, parts: int) -> list[moefuse.QuantizedWeight]:
    group_size = matrix.codes.shape[-1] // matrix.scales.shape[-1]
    pieces = (tensor.chunk(parts, 1) for tensor in (matrix.codes, matrix.scales, matrix.zeros))
    return [
        moefuse.QuantizedWeight(codes, scales, element="int4", group_size=group_size, zeros=zeros)
        for codes, scales, zeros in zip(*pieces, strict=True)
    ]


def build_int4(layer: Any) -> moefuse.FusedMoE:
    weights = *_split(layer.gate_up, 2), *_split(layer.down, 1)
    return _routed(layer, moefuse.Experts.from_quantized(*weights))


def build_bf16(layer: Any) -> moefuse.FusedMoE:
    weights = *layer.gate_up.to_bfloat16().chunk(2, 1), layer.down.to_bfloat16()
    return _routed(layer, moefuse.Experts.from_dense(*weights))
