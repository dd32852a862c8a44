"""Layers whose projections or experts are stored unalike, and columns in act-order."""

import dataclasses

import pytest
import torch

import moefuse
from moefuse import Routing, formats, layers
from moefuse.formats import FLOAT_ACTIVATIONS
from moefuse.ops import mixtures
from tests.support.cases import (
    ACT_ORDER,
    FP8,
    INT4,
    NVFP4,
    Kind,
    Layer,
    expected_route,
    tolerance,
    worst_row_error,
)

SIZES = (4, 200, 136)


def check(layer, experts, target, tokens=6):
    x, weights, ids = layer.inputs(tokens, 3, target.dtype)
    ids[0, 0], weights[0, 0] = -1, torch.nan
    y = moefuse.fused_experts(x, experts, weights, ids)
    assert worst_row_error(y, layer.expected(x, weights, ids)) < tolerance(x.dtype)

    expert_map = torch.tensor([3, -1, 0, 2, 1], device=target.device)
    logits = torch.randn(tokens, 5).to(target.device)
    y = moefuse.FusedMoE(Routing(2), experts, expert_map=expert_map)(x, logits)
    weights, ids = expected_route(logits, Routing(2))
    assert worst_row_error(y, layer.expected(x, weights, expert_map[ids])) < tolerance(x.dtype)

    exact = layer.gate, layer.up, layer.down
    for actual, expected in zip(experts.dequantize(), exact, strict=True):
        torch.testing.assert_close(actual, expected.float(), rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    ("gate", "up", "down"),
    [
        (ACT_ORDER, None, ACT_ORDER),
        (ACT_ORDER, ACT_ORDER, ACT_ORDER),
        (INT4, None, ACT_ORDER),
        (INT4, Kind("int8", 32, shuffled=True), FP8),
        (NVFP4, FP8, ACT_ORDER),
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [2, 20])
def test_each_projection_may_have_its_own_format_and_order(target, gate, up, down, tokens):
    options = {"up_kind": up, "down_kind": down, "biased": True, "activation_dtype": "float"}
    layer = Layer(gate, SIZES, target.device, **options)
    check(layer, layer.experts, target, tokens)


def mixed_layer(target):
    """A layer's exact values, and its experts: 16-bit, act-order, and two of int4."""
    kinds = [INT4, Kind("bfloat16"), INT4, ACT_ORDER]
    layer, stored = Layer(INT4, SIZES, target.device, biased=True), []
    for expert, kind in enumerate(kinds):
        one = Layer(kind, (1, *SIZES[1:]), target.device)
        layer.gate[expert], layer.up[expert], layer.down[expert] = one.gate, one.up, one.down
        stored.append(one.stored)

    def read(run):
        (projections,) = stored[run]  # no two neighbours are alike
        return projections

    biases, device = tuple(layer.biases.values()), torch.device(target.device)
    return layer, layers.pack_experts(read, 4, device, "silu", biases, FLOAT_ACTIVATIONS, kinds)


def test_experts_may_differ_in_format(target):
    layer, experts = mixed_layer(target)
    assert len(experts._packed()) == 3
    check(layer, experts, target)


def in_float16(target, projections, kinds, x):
    """The first output of two experts, each with a weight of 1, that are stored in these types."""
    stored = [
        [each[expert, None].to(dtype) for each, dtype in zip(projections, kind, strict=True)]
        for expert, kind in enumerate(kinds)
    ]
    device, biases = torch.device(target.device), (None,) * 3
    experts = layers.pack_experts(
        lambda run: stored[run][0], 2, device, "silu", biases, FLOAT_ACTIVATIONS, kinds
    )
    assert not mixtures.is_one_call(experts._packed())
    ids = torch.arange(2, device=device).repeat(len(x), 1)
    return moefuse.fused_experts(x.to(device), experts, torch.ones_like(ids).float(), ids)[:, 0]


@pytest.mark.parametrize("unlike", ["experts", "gate and up"])
@pytest.mark.parametrize("tokens", [2, 20])
def test_a_mixture_keeps_the_precision_of_float16(target, unlike, tokens):
    """bfloat16 would lose the input's last bit, and the difference between two large outputs."""
    half, brain = torch.float16, torch.bfloat16
    kinds = [(half,) * 3, (brain,) * 3] if unlike == "experts" else [(half, brain, half)] * 2
    gate, up, down = torch.zeros(3, 2, 128, 128, device=target.device)
    x = torch.zeros(tokens, 128, dtype=half)
    x[:, 0], x[:, 1] = 1, 1 + 2**-10
    gate[:, :2, 0] = 32  # SiLU leaves it as it is
    up[:, :2, 0], up[:, :2, 1] = -128, 128  # so that two hidden values are 4
    down[0, 0, 0], down[1, 0, 0], down[0, 0, 1] = 2**15, -(2**15), 25
    assert in_float16(target, (gate, up, down), kinds, x).tolist() == [100] * tokens


def test_a_mixture_traces_whole(target):
    layer, experts = mixed_layer(target)
    moe = moefuse.FusedMoE(Routing(2), experts)
    x, logits = layer.inputs(3, 2, target.dtype)[0], torch.randn(3, 4).to(target.device)
    torch.compiler.reset()
    traced = torch.compile(moe, fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(x, logits), moe(x, logits))


def test_orders_may_part_ways_at_a_late_expert(target):
    layer = Layer(ACT_ORDER, SIZES, target.device)
    gate, up, down = layer.stored
    g_idx = up.g_idx.clone()
    g_idx[3] = g_idx[3].flip(-1)
    up = dataclasses.replace(
        up, g_idx=g_idx, codes=torch.cat([up.codes[:3], up.codes[3:].flip(-1)])
    )
    layer.up[3] = layer.up[3].flip(-1)
    experts = moefuse.Experts.from_quantized(gate, up, down, activation_dtype="float")
    check(layer, experts, target)


def test_a_shuffled_column_takes_its_own_group_s_scale(target):
    codes = torch.full((1, 256), 9, dtype=torch.uint8, device=target.device)
    scales, g_idx = torch.tensor([[1.0, 10.0]]), torch.arange(256) % 2
    weight = moefuse.QuantizedWeight(codes, scales.to(target.device), g_idx=g_idx.to(target.device))
    linear = moefuse.Linear.from_quantized(weight, activation_dtype="float")
    x = torch.eye(3, 256, dtype=target.dtype, device=target.device)
    assert linear(x).flatten().tolist() == [1, 10, 1]
    assert formats.dequantize(weight)[0, :3].tolist() == [1, 10, 1]
