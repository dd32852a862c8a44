"""The layers that are compared. Every contender gets the same weights, in its own layout."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse import QuantizedWeight, Routing, formats
from moefuse.formats.random import random_named
from moefuse.spec import LayerShape

GROUP_SIZE = 128
TOKENS = (1, 4, 16, 64, 256, 1024, 4096)
_INT4_BYTES = (4 + 20 / GROUP_SIZE) / 8  # each group has a 16-bit scale and a 4-bit zero point
BYTES_PER_VALUE = {
    "int4": _INT4_BYTES,
    "bf16": 2.0,
    "fp8": 1.0,
    "fp8-channel": 1.0,
    "int4-int8": _INT4_BYTES,
}

_DEEPSEEK_V3_RULE = Routing(
    8, scoring="sigmoid", groups=8, top_groups=4, group_score="top2_sum", routed_scale=2.5
)
ROUTING_SHAPE = "deepseek-v3-tp8"  # one GPU's eighth of each expert
SHAPES = {
    "mixtral-8x7b": LayerShape(8, 4096, 14336, Routing(2)),
    "qwen3-30b-a3b": LayerShape(128, 2048, 768, Routing(8)),
    "deepseek-v2-lite": LayerShape(64, 2048, 1408, Routing(6, renormalize=False)),
    ROUTING_SHAPE: LayerShape(256, 7168, 256, _DEEPSEEK_V3_RULE, has_selection_bias=True),
    "granite-1b-a400m": LayerShape(32, 1024, 512, Routing(8)),
}


@dataclass(frozen=True)
class Case:
    """One layer in asymmetric int4 or in FP8, and the token counts at which it will be called."""

    shape: LayerShape
    gate_up: QuantizedWeight  # [E, 2 I, H], the gate's rows above the up projection's
    down: QuantizedWeight  # [E, H, I]
    bias: Tensor | None
    tokens: tuple[int, ...]


Scaled = tuple[Tensor, Tensor | None]  # values, and their scales if they have 8 bits
Forward = Callable[[Tensor, Tensor], Tensor]  # from x [T, H] and logits [T, E] to y [T, H]
Builder = Callable[[Case], Forward]  # each call makes another copy of the weights
Router = Callable[[Tensor, Routing, Tensor], tuple[Tensor, Tensor]]  # logits, rule, bias


def random_bias(shape: LayerShape, device: torch.device) -> Tensor:
    return 0.01 * torch.randn(shape.experts, device=device)


def random_case(
    shape: LayerShape, weights: str, tokens: tuple[int, ...], device: torch.device
) -> Case:
    name = weights if weights.startswith("fp8") else f"int4-g{GROUP_SIZE}"
    gate_up, down = (
        random_named((shape.experts, *sizes), name, torch.bfloat16, device)
        for sizes in ((2 * shape.width, shape.hidden), (shape.hidden, shape.width))
    )
    bias = random_bias(shape, device) if shape.has_selection_bias else None
    return Case(shape, gate_up, down, bias, tokens)


def fp8_tensors(weight: QuantizedWeight) -> Scaled:
    """A copy as a checkpoint has it, with a scale for each row or for each square block."""
    scales = weight.scales[:, :: weight.group_size or 1]
    return weight.codes.view(torch.float8_e4m3fn).clone(), scales.contiguous()


def to_bfloat16(weight: QuantizedWeight) -> Tensor:
    """An expert at a time, since the whole stack in float32 would take many gigabytes."""
    dense = torch.empty_like(weight.codes, dtype=torch.bfloat16)
    for expert, matrix in enumerate(dense):
        one = formats.map_tensors(weight, lambda tensor, expert=expert: tensor[expert])
        matrix.copy_(formats.dequantize(one))
    return dense
