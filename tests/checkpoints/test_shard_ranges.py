"""A rank decodes its part of a stored matrix from that part's bytes."""

from functools import partial

import pytest
import torch

import moefuse
from moefuse import formats
from moefuse.checkpoints.experts import ExpertsShape
from moefuse.checkpoints.shard_ranges import COLUMNS, ROWS, ShardRange
from moefuse.checkpoints.store import Store
from moefuse.spec import Shard
from tests.support import stored_formats as stored
from tests.support.stored_experts import COUNT, SPELLINGS, random_stacks, stack_of
from tests.support.stored_formats import AWQ, FP8, GPTQ, MODELOPT, compressed, named, open_weights

CPU = torch.device("cpu")
SHAPE = (520, 608)  # both end in a short block
INT4 = {"num_bits": 4, "group_size": 32, "symmetric": True}
FP8_ROWS = {"quant_method": "fp8", "activation_scheme": "dynamic"}
LAYOUTS = {
    "floats": (stored.floats, None),
    "awq": (partial(stored.awq, group_size=128), AWQ | {"group_size": 128}),
    **{f"gptq-{n}": (partial(stored.gptq, bits=n), GPTQ | {"bits": n}) for n in (2, 3, 4, 8)},
    "gptq-rows": (partial(stored.gptq, group_size=608), GPTQ | {"group_size": -1}),
    "packed": (stored.packed, compressed(INT4)),
    "packed-zeros": (
        partial(stored.packed, symmetric=False),
        compressed(INT4 | {"symmetric": False}),
    ),
    "packed-folded": (stored.folded, compressed(INT4 | {"num_bits": 5})),
    "int8": (stored.int8, compressed({"num_bits": 8, "strategy": "channel", "symmetric": True})),
    "fp8-blocks": (stored.fp8, FP8),
    "fp8-rows": (partial(stored.fp8, block=(1, 608), name="weight_scale"), FP8_ROWS),
    "fp8-whole": (partial(stored.fp8, block=SHAPE, name="weight_scale"), FP8_ROWS),
    "mxfp4": (partial(stored.mxfp4, names=("blocks", "scales")), {"quant_method": "mxfp4"}),
    "nvfp4": (partial(stored.nvfp4, modelopt=True), MODELOPT),
}


@pytest.fixture
def bytes_read(monkeypatch):
    sizes = []

    def counting(read):
        def counted(*arguments):
            sizes.append((tensor := read(*arguments)).nbytes)
            return tensor

        return counted

    for name in "read", "read_slice":
        monkeypatch.setattr(Store, name, counting(getattr(Store, name)))
    return sizes


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_range_has_its_values_and_costs_its_share(tmp_path, bytes_read, layout):
    write, scheme = LAYOUTS[layout]
    parts, values = write(*SHAPE)
    weights = open_weights(tmp_path, named("layer", parts), scheme)
    shard_ranges = [ShardRange(ROWS, slice(*ends)) for ends in ((0, 128), (131, 250), (517, 520))]
    shard_ranges += [
        ShardRange(COLUMNS, slice(*ends)) for ends in ((0, 128), (384, 512), (512, 608))
    ]
    for shard_range in shard_ranges:
        bytes_read.clear()
        found = formats.dequantize(weights.matrix("layer", SHAPE, CPU, shard_range))
        wanted = values[shard_range.run] if shard_range.axis == ROWS else values[:, shard_range.run]
        torch.testing.assert_close(found, wanted, rtol=1e-6, atol=0)
        assert sum(bytes_read) < 0.3 * size_of(parts), shard_range
    weights.check_all_read([])


@pytest.mark.parametrize("part", ["qweight", "qzeros", "scales", "g_idx"])
def test_damage_outside_a_range_is_still_named(tmp_path, part):
    parts, _ = stored.gptq(*SHAPE)
    parts[part] = parts[part][..., :-1]
    weights = open_weights(tmp_path, named("layer", parts), GPTQ)
    for axis in ROWS, COLUMNS:
        with pytest.raises(moefuse.CheckpointError, match=f"layer.{part}"):
            weights.matrix("layer", SHAPE, CPU, ShardRange(axis, slice(0, 64)))


def check_cuts(folder, tensors, scheme, shape, wholes, bytes_read):
    experts = open_weights(folder, tensors, scheme).experts("experts", shape, CPU)
    for rank in range(4):
        bytes_read.clear()
        cut, (gate, up, down) = Shard(rank, 4).cut(shape.width), wholes
        found = [formats.dequantize(each) for each in experts.read(slice(0, COUNT), cut)]
        torch.testing.assert_close(found, [gate[:, cut], up[:, cut], down[..., cut]])
        assert sum(bytes_read) < 0.26 * size_of(tensors)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_cut_of_experts_in_each_spelling(tmp_path, bytes_read, spelling):
    stacks, shape = random_stacks(96, 128), ExpertsShape(COUNT, 96, 128)
    check_cuts(tmp_path, SPELLINGS[spelling](*stacks), None, shape, stacks, bytes_read)


def test_a_cut_of_transposed_fp8_stacks(tmp_path, bytes_read):
    (first, gate_up), (second, down) = (
        stack_of(stored.fp8, 1024, 256),
        stack_of(stored.fp8, 256, 512),
    )
    tensors = named("experts.w13", first, "_") | named("experts.w2", second, "_")
    tensors = {name: tensor.mT for name, tensor in tensors.items()}
    wholes = *gate_up.chunk(2, 1), down
    check_cuts(tmp_path, tensors, FP8, ExpertsShape(COUNT, 256, 512), wholes, bytes_read)


def test_a_cut_of_a_stack_with_a_global_scale_for_each_half(tmp_path, bytes_read):
    (gate, gate_values), (up, up_values), (down, down_values) = (
        stack_of(partial(stored.nvfp4, factor=factor, modelopt=True), 256, 256)
        for factor in (0.001, 0.01, 0.1)
    )
    both = {part: torch.cat([gate[part], up[part]], 1) for part in ("weight", "weight_scale")}
    both["weight_scale_2"] = torch.stack([gate["weight_scale_2"], up["weight_scale_2"]], 1)
    tensors = named("experts.w13", both, "_") | named("experts.w2", down, "_")
    wholes = gate_values, up_values, down_values
    check_cuts(tmp_path, tensors, MODELOPT, ExpertsShape(COUNT, 256, 256), wholes, bytes_read)
