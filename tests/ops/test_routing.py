import dataclasses
import math

import pytest
import torch

import moefuse
from moefuse import Routing
from tests.support.cases import expected_route

DEEPSEEK_V3 = Routing(
    8, scoring="sigmoid", groups=8, top_groups=4, group_score="top2_sum", routed_scale=2.5
)
RULES = {
    "mixtral": (8, Routing(2), False),
    "sixty-experts": (60, Routing(4, renormalize=False), False),
    "one-expert": (1, Routing(1), False),
    "every-expert": (37, Routing(37), False),
    "top-40-of-1024": (1024, Routing(40), False),
    "sigmoid-with-bias": (384, Routing(8, scoring="sigmoid", routed_scale=2.827), True),
    "softmax-with-bias": (64, Routing(6), True),
    "deepseek-v2": (
        160,
        Routing(6, renormalize=False, groups=8, top_groups=3, group_score="max", routed_scale=16),
        False,
    ),
    "deepseek-v3": (256, DEEPSEEK_V3, True),
    "odd-groups": (45, dataclasses.replace(DEEPSEEK_V3, groups=9, top_groups=2), True),
    "200-groups": (1000, dataclasses.replace(DEEPSEEK_V3, groups=200, top_groups=35), True),
    "groups-of-one": (12, Routing(3, groups=12, top_groups=5, group_score="max"), False),
}


def route(logits, routing, bias=None):
    options = dataclasses.asdict(routing)
    options["top_groups"] = routing.top_groups or 1
    options["group_score"] = routing.group_score or "max"
    return moefuse.grouped_topk(logits, bias=bias, **options)


@pytest.mark.parametrize("rule", RULES)
def test_follows_the_rule(target, rule):
    experts, routing, biased = RULES[rule]
    logits = torch.randn(5, experts).to(target.device)
    bias = (0.1 * torch.randn(experts)).to(target.device) if biased else None
    weights, ids = route(logits, routing, bias)
    expected_weights, expected_ids = expected_route(logits, routing, bias)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(weights.double(), expected_weights, rtol=1e-5, atol=0)


def test_epsilon_joins_the_sum_that_renormalizes(target):
    """Two scores of 1e-6 each get a third, where they would otherwise get a half."""
    logits = torch.full((3, 8), math.log(1e-6), device=target.device)
    weights, _ = route(logits, Routing(2, scoring="sigmoid", epsilon=1e-6))
    torch.testing.assert_close(weights.cpu(), torch.full((3, 2), 1 / 3), rtol=1e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_strided_logits(target, dtype):
    logits = torch.randn(128, 6).to(target.device, dtype).T
    weights, ids = moefuse.fused_topk(logits, 8)
    expected_weights, expected_ids = expected_route(logits, Routing(8))
    assert ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(weights.double(), expected_weights, rtol=1e-5, atol=0)


def test_the_lower_id_wins_a_tie(target):
    logits = torch.tensor([[-1.0, -0.0, 0.0, -0.0, 0.0, -1.0]], device=target.device)
    assert moefuse.fused_topk(logits, 5)[1].tolist() == [[1, 2, 3, 4, 0]]
    tied = torch.zeros(1, 256, device=target.device)
    assert route(tied, DEEPSEEK_V3)[1].tolist() == [list(range(8))]


def test_neighbouring_experts_may_win_every_place(target):
    logits = torch.randn(3, 512)
    logits[0, 32:48] += 10
    logits[1, 500:506] += 10
    logits[2] = 0
    _, ids = moefuse.fused_topk(logits.to(target.device), 10)
    assert ids.tolist() == expected_route(logits, Routing(10))[1].tolist()


def test_the_bias_keeps_float32_precision(target):
    logits = torch.zeros(1, 2, dtype=torch.bfloat16, device=target.device)
    bias = torch.tensor([7.0, 7.01], device=target.device)
    assert route(logits, Routing(1, scoring="sigmoid"), bias)[1].tolist() == [[1]]


@pytest.mark.parametrize(
    ("bias", "chosen"), [([-1, -1, -2, -2], [0, 1]), ([0.4, -0.4, 0.1, 0.1], [2, 3])]
)
def test_groups_rank_by_biased_scores_and_weights_ignore_the_bias(target, bias, chosen):
    routing = Routing(
        2, scoring="sigmoid", renormalize=False, groups=2, top_groups=1, group_score="top2_sum"
    )
    bias = torch.tensor(bias, dtype=torch.float32, device=target.device)
    weights, ids = route(torch.zeros(1, 4, device=target.device), routing, bias)
    assert ids.tolist() == [chosen]
    assert weights.tolist() == [[0.5, 0.5]]


def test_vanishing_scores_renormalize_to_finite_weights(target):
    weights, _ = route(torch.full((1, 256), -200.0, device=target.device), DEEPSEEK_V3)
    assert weights.isfinite().all()


@pytest.mark.parametrize("rule", ["sixty-experts", "deepseek-v2", "deepseek-v3", "odd-groups"])
def test_broken_rows_get_distinct_valid_ids_and_harm_no_other(target, rule):
    experts, routing, _ = RULES[rule]
    logits = torch.randn(6, experts).to(target.device)
    clean_weights, clean_ids = route(logits, routing)
    logits[1], logits[2, ::2], logits[3, 1], logits[4] = math.nan, math.nan, math.inf, -math.inf
    weights, ids = route(logits, routing)
    for row in ids.tolist():
        assert len(set(row)) == routing.top_k
        assert all(0 <= expert < experts for expert in row)
    assert torch.equal(ids[[0, 5]], clean_ids[[0, 5]])
    assert torch.equal(weights[[0, 5]], clean_weights[[0, 5]])


def test_no_tokens(target):
    weights, ids = moefuse.fused_topk(torch.empty(0, 8, device=target.device), 2)
    assert weights.shape == ids.shape == (0, 2)


@pytest.mark.parametrize(
    ("experts", "options", "message"),
    [
        (1025, {}, "1 to 1024 experts"),
        (4, {"top_k": 5}, "top_k=5"),
        (8, {"top_k": 0}, "top_k must be at least 1"),
        (8, {"scoring": "tanh"}, "scoring must be one of"),
        (8, {"groups": 2}, "needs top_groups and group_score"),
        (8, {"groups": 3, "top_groups": 1, "group_score": "max"}, "must divide"),
        (8, {"groups": 2, "top_groups": 3, "group_score": "max"}, "top_groups=3"),
        (8, {"groups": 8, "top_groups": 1, "group_score": "max"}, "top_k=2"),
        (8, {"groups": 8, "top_groups": 2, "group_score": "top2_sum"}, "two experts"),
        (8, {"routed_scale": math.nan}, "routed_scale must be finite"),
        (8, {"epsilon": -1e-6}, "epsilon must be from 0 to 1"),
    ],
)
def test_an_impossible_rule_is_refused(experts, options, message):
    with pytest.raises(ValueError, match=message):
        route(torch.zeros(1, experts), Routing(**{"top_k": 2} | options))
