"""The routed scale counts once, the shared expert once, and float16 overflows around neither."""

import dataclasses

import pytest
import torch
from torch import nn

import moefuse
from moefuse import Routing, formats
from moefuse.layers import sharding
from moefuse.models.modules import MoEBlock
from moefuse.spec import Shard
from tests.faults.support import (
    SIZE,
    constant_experts,
    constant_projections,
    one_in_each_row,
    poisoned_memory,
    token_counts,
    unit_input,
)

SCALED = Routing(2, routed_scale=2.5)


def assert_all(values, expected, rel=1e-5):
    assert values.unique().tolist() == [pytest.approx(expected, rel=rel)]


def parts_of_ones(count, shards, device):
    """Experts that each give 1, as a quarter from each run of 128 in their width."""
    gate, up, down = constant_projections(torch.full((count, 1), 0.25), device)
    gate, up, down = map(one_in_each_row, (gate.repeat(1, 4, 1), up.repeat(1, 4, 1), down))
    codes, scales, zeros = (each.repeat(1, 1, 4) for each in (down.codes, down.scales, down.zeros))
    stored = gate, up, moefuse.QuantizedWeight(codes, scales, zeros=zeros)

    def read(run, cut):
        return tuple(formats.map_tensors(each, lambda tensor: tensor[run]) for each in stored)

    whole = sharding.WholeExperts(read, count, 4 * SIZE, SIZE)
    return [sharding.shard_experts(whole, shard, torch.device(device)) for shard in shards]


@pytest.mark.parametrize(("ranks", "by_expert"), [(1, False), (4, False), (4, True)])
def test_routed_and_shared_experts_give_three_and_a_half(compiled_target, ranks, by_expert):
    target = compiled_target
    shards = [Shard(rank, ranks, by_expert) for rank in range(ranks)]
    routed, folded = (parts_of_ones(count, shards, target.device) for count in (4, 5))
    shared = parts_of_ones(1, shards, target.device)
    for tokens in 3, 300:
        x, logits = unit_input(tokens, target), torch.zeros(tokens, 4, device=target.device)
        weights, ids = moefuse.fused_topk(logits, 2)
        one = torch.ones_like(weights[:, :1])
        apart = sum(part.with_routing(SCALED)(x, logits) for part in routed)
        apart = apart + sum(part(x, one, ids[:, :1] * 0) for part in shared)
        assert_all(apart[:, 0], 3.5)
        with_shared = torch.cat([2.5 * weights, one], 1), torch.cat([ids, 4 * one.int()], 1)
        assert_all(sum(part(x, *with_shared) for part in folded)[:, 0], 3.5)


def test_a_models_block_does_not_scale_its_shared_expert(target):
    moe = moefuse.FusedMoE(SCALED, constant_experts(torch.ones(4, 1), target.device))
    block = MoEBlock(nn.Identity(), moe, shared_experts=nn.Identity(), shared_gate=None)
    logits = torch.zeros(3, 4, device=target.device)
    assert_all(block(unit_input(3, target), logits)[:, 0], 3.5)


def test_a_scaled_top_1_reads_no_unwritten_memory(target):
    experts = constant_experts(torch.full((4, SIZE), 2.0), target.device)
    moe = moefuse.FusedMoE(Routing(1, renormalize=False, routed_scale=1.5), experts)
    for tokens in token_counts(target):
        x, logits = unit_input(tokens, target), torch.zeros(tokens, 4, device=target.device)
        with poisoned_memory():
            assert_all(moe(x, logits), 1.5 * 0.25 * 2)


def in_float16(target, projections, routing):
    """The first output of every token, with all experts equally likely."""
    target = dataclasses.replace(target, dtype=torch.float16)
    experts = moefuse.Experts.from_dense(*(each.half() for each in projections))
    moe, count = moefuse.FusedMoE(routing, experts), len(projections[0])
    inputs = (unit_input(tokens, target) for tokens in token_counts(target))
    return torch.cat([moe(x, x.new_zeros(len(x), count))[:, 0] for x in inputs]).double()


def test_float16_survives_an_activation_of_90000(target):
    gate, _, down = constant_projections(torch.full((2, 1), 2.0**-14), target.device)
    gate[:, 0, 0] = 300
    y = in_float16(target, (gate, gate, down), Routing(2, routed_scale=16))
    assert (y / (300 * 300 / 1024) - 1).abs().max() < 2**-8


def test_float16_survives_a_routed_scale_of_16(target):
    """Outputs of 10000 and -9000, each weighted by 8."""
    gate, up, down = constant_projections(torch.tensor([[80.0], [-72.0]]), target.device)
    assert_all(in_float16(target, (gate, 125 * up, down), Routing(2, routed_scale=16)), 8000)


@pytest.mark.parametrize("power", [12, 13, 14, 15, 16, 17, 22, 29])
def test_float16_survives_an_output_that_fits_only_with_its_weight(target, power):
    sign = (-1) ** power
    gate, up, down = constant_projections(torch.full((2, 1), sign * 255 * 2.0**7), target.device)
    routing = Routing(2, routed_scale=2.0 ** (7 - power))
    assert_all(in_float16(target, (gate, 2.0 ** (power - 14) * up, down), routing), sign * 255)
