"""The parts of a layer, run in turn on one device, sum to the whole."""

import pytest
import torch

from moefuse import formats
from moefuse.layers import sharding
from moefuse.spec import Shard
from tests import cases


def parts_of(layer, ranks, by_expert=False, activation="silu"):
    def read(run, cut):
        take = lambda weight: formats.map_tensors(weight, lambda tensor: tensor[run])  # noqa: E731
        return tuple(None if weight is None else take(weight) for weight in layer.stored)

    unit = formats.column_unit([formats.format_of(layer.stored[2])])
    biases = tuple(layer.biases.get(f"{name}_bias") for name in ("gate", "up", "down"))
    whole = sharding.WholeExperts(read, layer.count, layer.up.shape[1], unit, biases)
    device = formats.values_of(layer.stored[1]).device
    return [
        sharding.shard_experts(whole, Shard(rank, ranks, by_expert), device, activation, "float")
        for rank in range(ranks)
    ]


def check_sum(layer, target, ranks, by_expert=False, tokens=(3,)):
    parts = parts_of(layer, ranks, by_expert, layer.activation)
    for count in tokens:
        x, weights, ids = layer.inputs(count, 2, target.dtype)
        ids[0, 0] = -1
        total = sum(part(x, weights, ids).double() for part in parts)
        error = cases.worst_row_error(total, layer.expected(x, weights, ids))
        assert error < cases.tolerance(target.dtype), f"{ranks} ranks, {count} tokens"


@pytest.mark.parametrize("kind", cases.KINDS, ids=str)
@pytest.mark.parametrize("by_expert", [False, True])
def test_every_format(force_backend, kind, by_expert):
    target = force_backend("portable")
    layer = cases.Layer(kind, (5, 96, 336), "cpu", biased=True)
    for ranks in 2, 3, 8:
        check_sum(layer, target, ranks, by_expert)


@pytest.mark.parametrize("kind", cases.KINDS, ids=str)
def test_any_run_of_a_linear_layers_inputs(force_backend, kind):
    force_backend("portable")
    weight, values = cases.random_weight(kind, (24, 600), "cpu")
    x, bias, cpu = torch.randn(3, 600), torch.randn(24), torch.device("cpu")
    for edges in (0, 256, 600), (0, 64, 160, 512, 600), (0, 7, 40, 200, 599, 600):
        cuts = list(map(slice, edges, edges[1:]))
        parts = [sharding.pack_columns(weight, cut, bias, cpu, "float")(x[:, cut]) for cut in cuts]
        assert cases.worst_row_error(sum(parts), x.double() @ values.T + bias) < 1e-5
