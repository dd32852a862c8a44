"""The parts of a layer, run in turn on one device, sum to the whole."""

import pytest
import torch

import moefuse
from moefuse import formats
from moefuse.formats import FLOAT_ACTIVATIONS
from moefuse.layers import sharding
from tests.support import cases
from tests.support.cases import ACT_ORDER, FP8, INT4, MXFP4, NVFP4, Kind
from tests.support.shards import parts_of

ROUTING = moefuse.Routing(2, scoring="sigmoid", routed_scale=2.5)


def check_sum(layer, target, ranks, by_expert=False):
    parts = parts_of(layer, ranks, by_expert)
    for count in (3, 40, 300) if target.device == "cuda" else (5,):  # each has its own kernels
        x, weights, ids = layer.inputs(count, 2, target.dtype)
        ids[0, 0] = -1
        total = sum(part(x, weights, ids).double() for part in parts)
        error = cases.worst_row_error(total, layer.expected(x, weights, ids))
        assert error < cases.tolerance(target.dtype), f"{ranks} ranks, {count} tokens"
    return parts


@pytest.fixture
def fast_target(target):
    if target.name == "triton-interpreter":
        pytest.skip("too slow for dozens of parts")
    return target


def widths(parts):
    return [0 if part.experts is None else part.experts.dequantize()[1].shape[1] for part in parts]


# Widths that an even cut would split inside a group, each with its widths on eight ranks.
AWKWARD = {
    "10944-in-64s": (Kind("int4", 64, zeros=True), 10944, [1408] * 3 + [1344] * 5),
    "320-in-128s": (INT4, 320, [128, 128, 64] + [0] * 5),
    "640-in-128s": (INT4, 640, [128] * 5 + [0] * 3),
    "1856-in-16s": (NVFP4, 1856, [240] * 4 + [224] * 4),
    "1536-in-fp8-blocks": (FP8, 1536, [256] * 4 + [128] * 4),
    "768-act-order": (ACT_ORDER, 768, [128] * 4 + [64] * 4),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_slices_on_group_edges_sum_to_the_whole(fast_target, name):
    kind, width, on_eight = AWKWARD[name]
    layer = cases.Layer(kind, (3, 192, width), fast_target.device)
    for ranks in 2, 4, 8:
        parts = check_sum(layer, fast_target, ranks)
    assert widths(parts) == on_eight


@pytest.mark.parametrize("count", [5, 10])
def test_experts_that_do_not_divide_evenly_sum_to_the_whole(fast_target, count):
    layer = cases.Layer(INT4, (count, 192, 256), fast_target.device)
    for ranks in 2, 4, 8:
        parts = check_sum(layer, fast_target, ranks, by_expert=True)
    held = [0 if part.experts is None else len(part.experts.dequantize()[1]) for part in parts]
    assert held == ([1] * 5 + [0] * 3 if count == 5 else [2] * 2 + [1] * 6)


@pytest.mark.parametrize("by_expert", [False, True])
def test_biases_count_once(fast_target, by_expert):
    """gpt-oss, at its own width."""
    activation = moefuse.Activation("gpt_oss", 7.0, 1.702)
    layer = cases.Layer(
        MXFP4, (3, 96, 2880), fast_target.device, biased=True, activation=activation
    )
    for ranks in 2, 4, 8:
        check_sum(layer, fast_target, ranks, by_expert)


@pytest.mark.parametrize("by_expert", [False, True])
def test_the_routed_scale_counts_once(fast_target, by_expert):
    layer = cases.Layer(INT4, (6, 192, 640), fast_target.device)
    x = layer.inputs(5, 2, fast_target.dtype)[0]
    logits, bias = torch.randn(5, 6).to(x.device), torch.rand(6).to(x.device)
    expected = layer.expected(x, *cases.expected_route(logits, ROUTING, bias))
    for ranks in 2, 4, 8:
        parts = [part.with_routing(ROUTING, bias) for part in parts_of(layer, ranks, by_expert)]
        total = sum(part(x, logits).double() for part in parts)
        assert cases.worst_row_error(total, expected) < cases.tolerance(fast_target.dtype)


def check_linear(weight, values, all_edges, target):
    device = formats.values_of(weight).device
    x = torch.randn(3, values.shape[1]).to(device, target.dtype)
    bias = torch.randn(len(values)).to(x)
    for edges in all_edges:
        cuts = list(map(slice, edges, edges[1:]))
        parts = (
            sharding.pack_columns(weight, cut, bias, device, FLOAT_ACTIVATIONS) for cut in cuts
        )
        total = sum(part(x[:, cut]).double() for part, cut in zip(parts, cuts, strict=True))
        error = cases.worst_row_error(total, x.double() @ values.T + bias)
        assert error < cases.tolerance(target.dtype), edges


def test_a_linear_layer_whose_groups_alternate(target):
    """Every run of its inputs holds some of each group."""
    codes = torch.randint(16, (24, 256), dtype=torch.uint8, device=target.device)
    scales = torch.tensor([1, 10], dtype=torch.float16, device=target.device).expand(24, 2)
    groups = torch.arange(256, device=target.device) % 2
    weight = moefuse.QuantizedWeight(codes, scales, g_idx=groups)
    values = (codes.double() - 8) * (1 + 9 * groups)
    check_linear(weight, values, [range(0, 257, 256 // ranks) for ranks in (2, 4, 8)], target)


@pytest.mark.parametrize("kind", cases.KINDS, ids=str)
def test_every_format(force_backend, kind):
    target = force_backend("portable")
    for gated in True, False:
        layer = cases.Layer(kind, (5, 96, 336), "cpu", gated=gated, biased=True)
        for ranks in 2, 3, 8:
            check_sum(layer, target, ranks)
    check_sum(layer, target, 3, by_expert=True)
    edges = (0, 256, 600), (0, 64, 160, 512, 600), (0, 7, 40, 200, 599, 600)
    check_linear(*cases.random_weight(kind, (24, 600), "cpu"), edges, target)


def test_gate_and_up_with_orders_and_formats_of_their_own(force_backend):
    target, other = force_backend("portable"), Kind("int8", 32, shuffled=True)
    check_sum(cases.Layer(ACT_ORDER, (3, 128, 320), "cpu", up_kind=other, biased=True), target, 4)
