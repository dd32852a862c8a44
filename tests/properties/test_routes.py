"""Routing under any rule, against plain Python."""

import dataclasses
import operator

import torch
from hypothesis import given
from hypothesis import strategies as st

import moefuse
from tests.properties.strategies import floats, routings, seeds, sizes, strides
from tests.support.cases import expected_route


def draw_scores(draw, tokens, experts):
    """Logits, often with exact ties, and a selection bias or None."""
    levels = 1.5 * torch.randn(draw(st.sampled_from([4096, 5, 1])))
    logits = levels[torch.randint(len(levels), (tokens, experts))].to(draw(floats))
    bias = draw(strides)(0.1 * torch.randn(experts)) if draw(st.booleans()) else None
    return draw(strides)(logits), bias


def expected_choices(logits, routing, bias):
    """Weights and ids, and which tokens have no near tie that float32 might settle otherwise."""
    if len(logits) == 0:
        empty = torch.zeros(0, routing.top_k)
        return empty.double(), empty.long(), torch.zeros(0, dtype=torch.bool)
    weights, ids = expected_route(logits, routing, bias)
    clear, noise = torch.ones(len(logits), dtype=torch.bool), torch.randn(logits.shape[1])
    for sign in -1, 1:  # equal logits stay equal
        nudged = logits.double() + sign * 1e-3 * (1e4 * logits.double()).sin()
        other_bias = None if bias is None else bias + sign * 2e-6 * noise
        clear &= (expected_route(nudged, routing, other_bias)[1] == ids).all(1)
    return weights, ids, clear


divisible = st.builds(operator.mul, st.integers(2, 32), st.integers(2, 32))


@given(st.data(), seeds, divisible | sizes(1024), st.sampled_from([4, 1, 0]))
def test_routing_follows_its_rule(cpu_target, data, seed, experts, tokens):
    torch.manual_seed(seed)
    routing = data.draw(routings(experts))
    logits, bias = draw_scores(data.draw, tokens, experts)
    weights, ids = moefuse.grouped_topk(logits, bias=bias, **dataclasses.asdict(routing))
    expected_weights, expected_ids, clear = expected_choices(logits, routing, bias)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert ids[clear].tolist() == expected_ids[clear].tolist()
    torch.testing.assert_close(weights[clear].double(), expected_weights[clear], rtol=1e-5, atol=0)


@given(st.data(), st.integers(1, 24), floats)
def test_any_logits_give_distinct_experts(cpu_target, data, experts, dtype):
    routing = data.draw(routings(experts))
    row = data.draw(st.lists(st.floats(width=32), min_size=experts, max_size=experts))
    _, ids = moefuse.grouped_topk(torch.tensor([row]).to(dtype), **dataclasses.asdict(routing))
    assert len(set(ids[0].tolist()) & set(range(experts))) == routing.top_k
