"""Router scores for Hypothesis to draw, and the choices that a rule must make from them."""

import torch
from hypothesis import strategies as st

from tests.support.cases import expected_route
from tests.support.strategies import floats, strides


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
