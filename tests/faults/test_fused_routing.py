"""Routing's numerical traps inside `FusedMoE`, whose kernels route for themselves."""

import pytest
import torch

import moefuse
from moefuse import Routing
from tests.faults.support import constant_experts, token_counts, unit_input

TOP_1 = Routing(1, scoring="sigmoid")
GROUPED = Routing(
    2, scoring="sigmoid", renormalize=False, groups=2, top_groups=1, group_score="top2_sum"
)


def weights_in_use(target, routing, bias, logit):
    """Each expert writes 1 to a column of its own, so a row of the output is its weights."""
    experts = constant_experts(torch.eye(4), target.device)
    # A model is cast as a whole, and that must not round the bias.
    moe = moefuse.FusedMoE(routing, experts, bias=torch.tensor(bias)).to(torch.bfloat16)
    rows = []
    for tokens in token_counts(target):
        logits = torch.full((tokens, 4), logit, dtype=torch.bfloat16, device=target.device)
        rows.append(moe(unit_input(tokens, target), logits)[:, :4].float().cpu())
    return torch.cat(rows)


@pytest.mark.parametrize(
    ("routing", "bias", "expected"),
    [
        (TOP_1, [7.0, 7.01, 0.0, 0.0], [0.0, 1, 0, 0]),
        (GROUPED, [-1.0, -1.0, -2.0, -2.0], [0.5, 0.5, 0, 0]),
        (GROUPED, [0.4, -0.4, 0.1, 0.1], [0, 0, 0.5, 0.5]),
    ],
    ids=["float32-bias", "dropped-groups-lose-to-negative-scores", "groups-by-their-best-two"],
)
def test_the_bias_picks_the_experts_and_stays_out_of_the_weights(target, routing, bias, expected):
    weights = weights_in_use(target, routing, bias, 0.0)
    torch.testing.assert_close(weights, torch.tensor(expected).expand_as(weights))


def test_vanishing_scores_give_a_finite_output(target):
    assert weights_in_use(target, TOP_1, [0.0] * 4, -200.0).isfinite().all()
