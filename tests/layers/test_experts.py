import math

import pytest
import torch

import moefuse
from moefuse import Activation, Routing, layers
from tests.support.cases import (
    INT4,
    INT8_ACTIVATION_KINDS,
    KINDS,
    Kind,
    Layer,
    expected_route,
    tolerance,
    worst_row_error,
)

SMALL = (4, 128, 64)
RAGGED = (3, 328, 300)  # neither width fills a tile or a group


def float_layer(kind, sizes, target, **options):
    return Layer(kind, sizes, target.device, activation_dtype="float", **options)


def check(layer, x, weights, ids, *, int8_activations=False):
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    limit = tolerance(x.dtype, int8_activations=int8_activations)
    assert worst_row_error(y, layer.expected(x, weights, ids)) < limit


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_each_format(target, kind):
    layer = float_layer(kind, RAGGED, target)
    check(layer, *layer.inputs(7, 2, target.dtype))


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_packing_loses_nothing(target, kind):
    layer = float_layer(kind, RAGGED, target)
    exact = layer.gate, layer.up, layer.down
    for actual, expected in zip(layer.experts.dequantize(), exact, strict=True):
        assert torch.equal(actual, expected.float())  # even NVFP4: codes times scales are exact


@pytest.mark.parametrize("tokens", [1, 7, 67])
@pytest.mark.parametrize("kind", INT8_ACTIVATION_KINDS, ids=str)
def test_int8_activations_are_the_default_on_a_cpu(cpu_target, kind, tokens):
    layer = Layer(kind, RAGGED, "cpu")
    x, weights, ids = layer.inputs(tokens, 2, torch.float32)
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    # How much the rounding costs depends on the weights, so the answer is rounded alike. A value
    # halfway between two steps may still fall either way.
    rounded = layer.expected(x, weights, ids, int8_rule=kind.int8_rule)
    assert worst_row_error(y, rounded) < 3e-3 < worst_row_error(y, layer.expected(x, weights, ids))


def test_float32_weights(cpu_target):
    layer = Layer(Kind("float32"), RAGGED, "cpu")
    check(layer, *layer.inputs(7, 2, torch.float32))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "kind", [INT4, Kind("int8", 64), Kind("bfloat16"), Kind("float16")], ids=str
)
def test_half_precision_activations(target, kind, dtype):
    layer = float_layer(kind, SMALL, target)
    x, weights, ids = layer.inputs(5, 2, dtype)
    check(layer, x, weights.to(dtype), ids.long())


@pytest.mark.parametrize("tokens", [1, 2, 33, 150])
def test_token_counts(target, tokens):
    layer = float_layer(INT4, (5, 256, 128), target)
    check(layer, *layer.inputs(tokens, 3, target.dtype))


def test_odd_widths(target):
    layer = float_layer(INT4, (2, 67, 13), target, biased=True)
    check(layer, *layer.inputs(3, 2, target.dtype))


def test_down_may_have_its_own_format(target):
    layer = float_layer(INT4, RAGGED, target, down_kind=Kind("int8", 64, zeros=True))
    check(layer, *layer.inputs(4, 2, target.dtype))


@pytest.mark.parametrize(
    ("activation", "gated"),
    [
        (Activation("silu", limit=0.5), True),
        (Activation("gpt_oss", limit=0.7, alpha=1.702), True),
        (Activation("gelu"), True),
        (Activation("gelu_tanh"), True),
        (Activation("relu2"), False),
        (Activation("silu", limit=0.5), False),
    ],
    ids=str,
)
def test_activations_and_biases(target, activation, gated):
    layer = float_layer(INT4, (3, 136, 72), target, activation=activation, gated=gated, biased=True)
    check(layer, *layer.inputs(5, 2, target.dtype))


@pytest.mark.parametrize("copies", [1, 20])
def test_invalid_ids_add_nothing_and_repeated_ids_add_twice(target, copies):
    layer = float_layer(INT4, (8, 128, 64), target, biased=True)
    ids = torch.tensor([[-1, 8, 2**31 - 1, 3], [0, 0, 0, 0], [-1, -1, 2**32 + 1, -(2**40)]])
    ids = ids.repeat(copies, 1).to(target.device)
    x, weights, _ = layer.inputs(len(ids), 4, target.dtype)
    weights[0, 0] = math.nan
    check(layer, x, weights, ids)


@pytest.mark.parametrize("tokens", [1, 40])
def test_expert_map(target, tokens):
    layer = float_layer(INT4, SMALL, target)
    expert_map = torch.tensor([2, -1, 0, 4, 3, 3], device=target.device)
    x, weights, _ = layer.inputs(tokens, 8, target.dtype)
    ids = torch.arange(-1, 7, device=target.device).expand(tokens, 8)
    local = torch.tensor([-1, 2, -1, 0, -1, 3, 3, -1], device=target.device).expand(tokens, 8)
    y = moefuse.fused_experts(x, layer.experts, weights, ids, expert_map=expert_map)
    assert worst_row_error(y, layer.expected(x, weights, local)) < tolerance(x.dtype)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_broken_token_shows_and_harms_no_other(target, poison):
    layer = Layer(INT4, (3, 136, 72), target.device, activation=Activation(limit=5))
    x, weights, ids = layer.inputs(6, 2, target.dtype)
    clean = moefuse.fused_experts(x, layer.experts, weights, ids)
    x[2, :64] = poison
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    assert not y[2].isfinite().any()
    assert torch.equal(y[[0, 1, 3, 4, 5]], clean[[0, 1, 3, 4, 5]])


def test_float16_survives_a_large_activation(target):
    gate, down = torch.zeros(2, 1, 64, 64, dtype=torch.float16, device=target.device)
    gate[0, 0, 0], down[0, 0, 0] = 300, 2**-10
    experts = moefuse.Experts.from_dense(gate, gate, down)
    x = torch.eye(1, 64, dtype=torch.float16, device=target.device)
    ids = torch.zeros(1, 1, dtype=torch.int32, device=target.device)
    y = moefuse.fused_experts(x, experts, x[:, :1], ids)
    assert y[0, 0].item() == pytest.approx(300 * 300 / 1024, rel=4e-3)


@pytest.mark.parametrize("tokens", [1, 20, 300])
@pytest.mark.parametrize("kinds", [[0, 0], [0, 1]], ids=["one-bank", "two-banks"])
def test_float16_survives_large_parts_of_a_sum(target, kinds, tokens):
    gate, down = torch.zeros(2, 2, 64, 64, dtype=torch.float16, device=target.device)
    gate[:, 0, 0], down[0, 0, 0], down[1, 0, 0] = 256, 2, -1.75  # outputs of 2^17 and 7/8 of that
    experts = layers.pack_experts(
        lambda run: (gate[run], gate[run], down[run]), 2, gate.device, kinds=kinds
    )
    x = torch.eye(1, 64, dtype=torch.float16, device=target.device).repeat(tokens, 1)
    ids = torch.arange(2, device=target.device).repeat(tokens, 1)
    y = moefuse.fused_experts(x, experts, torch.ones_like(x[:, :2]), ids)
    assert y[:, 0].tolist() == [2**14] * tokens


def test_out_may_be_strided_or_the_input_itself(target):
    layer = float_layer(INT4, SMALL, target)
    x, weights, ids = layer.inputs(5, 2, target.dtype)
    expected = moefuse.fused_experts(x, layer.experts, weights, ids)
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)  # off a vector's alignment
    for out in torch.full_like(x, math.nan), x.new_empty(x.shape[::-1]).T, shifted:
        assert moefuse.fused_experts(shifted, layer.experts, weights, ids, out=out) is out
        assert torch.equal(out, expected)


def test_no_tokens(target):
    layer = float_layer(INT4, SMALL, target)
    x, weights, ids = layer.inputs(0, 2, target.dtype)
    assert moefuse.fused_experts(x, layer.experts, weights, ids).shape == (0, 128)


@pytest.mark.parametrize("tokens", [1, 3, 50])
@pytest.mark.parametrize("grouped", [False, True])
def test_the_layer_routes_from_logits(target, grouped, tokens):
    layer = float_layer(INT4, (12, 128, 64), target)
    rule = {"scoring": "sigmoid", "groups": 4, "top_groups": 2, "group_score": "top2_sum"}
    routing = Routing(3, routed_scale=2.5, **rule) if grouped else Routing(3)
    bias = (0.1 * torch.randn(12)).to(target.device) if grouped else None
    x, logits = layer.inputs(tokens, 3, target.dtype)[0], torch.randn(tokens, 12).to(target.device)
    y = moefuse.FusedMoE(routing, layer.experts, bias=bias)(x, logits)
    expected = layer.expected(x, *expected_route(logits, routing, bias))
    assert worst_row_error(y, expected) < tolerance(x.dtype)


@pytest.mark.parametrize("tokens", [1, 30])
def test_the_layer_gives_its_share_under_an_expert_map(target, tokens):
    layer = float_layer(INT4, SMALL, target)
    expert_map = torch.tensor([-1, 3, 2, 9, -1, 0, 1], device=target.device)
    x, logits = layer.inputs(tokens, 4, target.dtype)[0], torch.randn(tokens, 7).to(target.device)
    y = moefuse.FusedMoE(Routing(4), layer.experts, expert_map=expert_map)(x, logits)
    weights, ids = expected_route(logits, Routing(4))
    assert worst_row_error(y, layer.expected(x, weights, expert_map[ids])) < tolerance(x.dtype)
