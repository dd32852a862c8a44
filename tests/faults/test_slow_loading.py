"""Loading takes a few large transfers on every rank, and turning a matrix is not its bulk."""

import time

import pytest
import torch

from moefuse.checkpoints.experts import ExpertsShape
from moefuse.checkpoints.store import Store
from moefuse.layers import sharding
from moefuse.spec import Shard
from tests.support import stored_formats as stored

CPU = torch.device("cpu")


def pack_rank(weights, shape, shard):
    experts = weights.experts("experts", shape, CPU)
    whole = sharding.WholeExperts(experts.read, shape.count, shape.width, 32, kinds=experts.kinds)
    return sharding.shard_experts(whole, shard, CPU)


@pytest.mark.parametrize("by_expert", [False, True])
def test_the_first_and_last_rank_make_the_same_few_transfers(
    cpu_kernels, tmp_path, monkeypatch, by_expert
):
    tensors, shape = {}, ExpertsShape(256, 32, 256)
    for name, size in {"gate": (256, 32), "up": (256, 32), "down": (32, 256)}.items():
        parts, _ = stored.awq(*size)
        for expert in range(shape.count):
            copies = {part: tensor.clone() for part, tensor in parts.items()}
            tensors |= stored.named(f"experts.{expert}.{name}_proj", copies)
    weights = stored.open_weights(tmp_path, tensors, stored.AWQ)
    transfers = {0: [], 7: []}
    for rank, sizes in transfers.items():
        with monkeypatch.context() as patch:
            for name in "read", "read_slice":
                patch.setattr(Store, name, counted(getattr(Store, name), sizes))
            pack_rank(weights, shape, Shard(rank, 8, by_expert))
    assert transfers[0] == transfers[7]
    assert len(transfers[0]) <= 36  # of 2304 tensors
    assert sum(transfers[0]) < 1.1 * sum(tensor.nbytes for tensor in tensors.values()) / 8


def counted(read, sizes):
    def run(*arguments):
        sizes.append((tensor := read(*arguments)).nbytes)
        return tensor

    return run


def test_turned_fp8_stacks_load_about_as_fast_as_straight_ones(cpu_kernels, tmp_path):
    shape, seconds = ExpertsShape(4, 2048, 768), {}
    sizes = {
        "gate_up_proj": (2 * shape.width, shape.hidden),
        "down_proj": (shape.hidden, shape.width),
    }
    for turned in False, True:
        tensors = {}
        for name, size in sizes.items():
            rows, columns = size[::-1] if turned else size
            codes = torch.full((shape.count, rows, columns), 0x38, dtype=torch.uint8)
            tensors[f"experts.{name}"] = codes.view(torch.float8_e4m3fn)
            tensors[f"experts.{name}_scale_inv"] = torch.ones(4, rows // 128, columns // 128)
        weights = stored.open_weights(tmp_path, tensors, stored.FP8)
        rounds = []
        for _ in range(3):
            start = time.thread_time()  # which other processes do not lengthen
            pack_rank(weights, shape, Shard())
            rounds.append(time.thread_time() - start)
        seconds[turned] = min(rounds)
    assert seconds[True] < 5 * seconds[False]
