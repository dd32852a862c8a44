"""Routing under any rule, against plain Python."""

import dataclasses
import operator

import torch
from hypothesis import given
from hypothesis import strategies as st

import moefuse
from tests.support.routes import draw_scores, expected_choices
from tests.support.strategies import floats, routings, seeds, sizes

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
