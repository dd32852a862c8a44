"""Depths that end inside a tile or a group, and cuts among ranks that do."""

import pytest
import torch

import moefuse
from moefuse.checkpoints.experts import ExpertsShape
from moefuse.formats import FLOAT_ACTIVATIONS
from moefuse.layers import sharding
from moefuse.spec import Shard
from tests.support import stored_formats as stored
from tests.support.cases import ACT_ORDER, INT4, Kind, Layer, tolerance, worst_row_error
from tests.support.shards import parts_of


@pytest.mark.parametrize(
    ("kind", "hidden", "width"),
    [
        (Kind("int4", 64, zeros=True), 192, 10944),
        (Kind("int4", 64, zeros=True), 10944, 192),
        (INT4, 320, 320),
    ],
    ids=str,
)
def test_a_depth_with_a_tail(compiled_target, kind, hidden, width):
    target = compiled_target
    layer = Layer(kind, (2, hidden, width), target.device)
    int8 = layer.experts._packed()[0].down.layout.activations.is_quantized
    for tokens in 1, 70 if target.device == "cuda" else 5:
        x, weights, ids = layer.inputs(tokens, 2, target.dtype)
        y = moefuse.fused_experts(x, layer.experts, weights, ids)
        expected = layer.expected(x, weights, ids, int8_rule=kind.int8_rule if int8 else None)
        assert worst_row_error(y, expected) < (3e-3 if int8 else tolerance(x.dtype))


def test_act_order_on_two_ranks_with_bfloat16_input_and_float16_scales(target):
    layer = Layer(ACT_ORDER, (2, 128, 256), target.device, up_kind=ACT_ORDER)
    x, weights, ids = layer.inputs(3, 2, torch.bfloat16)
    total = sum(part(x, weights, ids).double() for part in parts_of(layer, 2))
    assert worst_row_error(total, layer.expected(x, weights, ids)) < tolerance(x.dtype)


@pytest.mark.parametrize("actorder", ["static", "weight"])
def test_a_static_order_is_cut_like_no_order(compiled_target, tmp_path, actorder):
    target, tensors = compiled_target, {}
    layer = Layer(INT4, (2, 128, 768), target.device)
    for name in "gate", "up", "down":
        for expert, values in enumerate(getattr(layer, name)):
            parts, exact = stored.packed(*values.shape)
            values.copy_(exact)
            tensors |= stored.named(f"experts.{expert}.{name}_proj", parts)
    scheme = {"num_bits": 4, "group_size": 32, "symmetric": True, "actorder": actorder}
    weights, device = (
        stored.open_weights(tmp_path, tensors, stored.compressed(scheme)),
        values.device,
    )
    read = weights.experts("experts", ExpertsShape(2, 128, 768), device).read
    whole, call = sharding.WholeExperts(read, 2, 768, 32), layer.inputs(3, 2, target.dtype)
    parts = [
        sharding.shard_experts(whole, Shard(rank, 2), device, "silu", FLOAT_ACTIVATIONS)
        for rank in (0, 1)
    ]
    total = sum(part(*call).double() for part in parts)
    assert worst_row_error(total, layer.expected(*call)) < tolerance(target.dtype)
    for part in parts:
        (bank,) = part.experts._packed()
        assert (bank.gate_up.order, bank.down.layout.columns) == (None, 384)
