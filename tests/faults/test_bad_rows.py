"""Padding rows full of NaN and ids left over from another batch, through the whole layer."""

import math

import pytest
import torch

import moefuse
from moefuse import Routing
from tests.faults.support import expected_top_k, poisoned_memory, random_call, token_counts
from tests.support.cases import ACT_ORDER, INT4, Layer, tolerance, worst_row_error

SIZES = (8, 384, 320)
STALE_IDS = [[-1, 3], [8, 2**31 - 1], [0, 0], [-1, -1], [-(2**31), 7], [1 << 21, 1024]]


@pytest.fixture(params=[INT4, ACT_ORDER], ids=str)
def layer(request, target):
    sizes = (8, 128, 128) if target.name == "triton-interpreter" else SIZES
    return Layer(request.param, sizes, target.device, activation_dtype="float")


def test_padding_rows_harm_no_real_row(target, layer):
    moe = moefuse.FusedMoE(Routing(2), layer.experts)
    for tokens in token_counts(target):
        x, logits = random_call(layer, max(tokens, 6), target.dtype)
        expected = expected_top_k(layer, x[::5], logits[::5], 2)
        x[1::5] = logits[1::5] = logits[2::5, ::2] = math.nan
        logits[3::5, 1], logits[4::5] = math.inf, -math.inf
        with poisoned_memory():
            y = moe(x, logits)
        assert worst_row_error(y[::5], expected) < tolerance(x.dtype), tokens
        assert y[1::5].isnan().all(), tokens


def stale_ids(tokens, device):
    return torch.tensor(STALE_IDS, dtype=torch.int32, device=device).repeat(tokens, 1)[:tokens]


@pytest.mark.parametrize("mapped", [False, True])
def test_stale_ids_add_nothing(target, layer, mapped):
    expert_map = torch.arange(7, -1, -1, dtype=torch.int32, device=target.device)
    for tokens in token_counts(target):
        x, weights, _ = layer.inputs(max(tokens, 6), 2, target.dtype)
        ids = stale_ids(len(x), target.device)
        valid = (ids >= 0) & (ids < 8)
        weights[~valid], x[~valid.any(1)] = math.nan, math.nan
        with poisoned_memory():
            y = moefuse.fused_experts(
                x, layer.experts, weights, ids, expert_map=expert_map if mapped else None
            )
        expected = layer.expected(x, weights, torch.where(valid, 7 - ids if mapped else ids, -1))
        assert worst_row_error(y, expected) < tolerance(x.dtype), tokens
        assert not y[~valid.any(1)].any(), tokens


@pytest.mark.parametrize("tokens", [1, 40, 700])
def test_a_graph_meets_stale_ids_after_a_larger_eager_call(gpu_target, tokens):
    layer = Layer(INT4, SIZES, "cuda")
    x, weights, ids = layer.inputs(tokens, 2, gpu_target.dtype)
    moefuse.fused_experts(x, layer.experts, weights, ids)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = moefuse.fused_experts(x, layer.experts, weights, ids)
    larger_x, *larger_choices = layer.inputs(8192, 2, gpu_target.dtype)
    moefuse.fused_experts(larger_x, layer.experts, *larger_choices)
    torch.cuda.empty_cache()
    markers = [torch.full((1 << bits,), 7, device="cuda") for bits in [*range(6, 22)] * 2]
    for shift in range(len(STALE_IDS)):
        x.normal_()
        ids.copy_(stale_ids(tokens + shift, "cuda")[shift:])
        graph.replay()
        assert torch.equal(y, moefuse.fused_experts(x, layer.experts, weights, ids))
        assert worst_row_error(y, layer.expected(x, weights, ids)) < tolerance(x.dtype)
    assert all((marker == 7).all() for marker in markers)
