"""Every tile that a planner can choose, forced in turn on a real GPU."""

import dataclasses
import itertools

import pytest
import torch

import moefuse
from tests.cases import INT4, Kind, Layer, tolerance, worst_row_error

pytestmark = pytest.mark.gpu


def uneven_call(layer, counts):
    """Expert e gets counts[e] tokens."""
    ids = torch.repeat_interleave(torch.tensor(counts)).cuda()
    ids = ids[torch.randperm(len(ids))].int()[:, None]
    x, weights, _ = layer.inputs(len(ids), 1, torch.bfloat16)
    return x, weights, ids


@pytest.mark.parametrize("kind", [INT4, Kind("bfloat16")], ids=str)
@pytest.mark.parametrize(
    ("rows", "tokens", "depth"),
    [
        *itertools.product((64, 128), (16, 32), (64, 128)),
        *itertools.product((64, 128), (64, 128), (64,)),
    ],
)
def test_each_triton_tile(force_backend, monkeypatch, kind, rows, tokens, depth):
    force_backend("triton")
    from moefuse.backends.gpu.triton import backend, plan

    def forced(sizes, slots, experts, target, *, may_split):
        chosen = plan.plan_product(sizes, slots, experts, target, may_split=may_split)
        tiles = plan.Tiles(rows, tokens, depth, chosen.tiles.stages)
        splits = 3 if may_split and tokens <= 32 else 1
        return dataclasses.replace(
            chosen, tiles=tiles, token_tiles=slots // tokens + experts, splits=splits
        )

    monkeypatch.setattr(backend, "plan_product", forced)
    layer = Layer(kind, (4, 1152, 640), "cuda")
    x, weights, ids = uneven_call(layer, [1, 0, 70, 300])
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    assert worst_row_error(y, layer.expected(x, weights, ids)) < tolerance(x.dtype)
