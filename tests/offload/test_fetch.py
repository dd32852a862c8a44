"""A fetched expert has the very bytes that the GPU's own packer gives it."""

import json
import os
import subprocess
import sys

import pytest
import torch

from moefuse import backends, formats
from moefuse.backends import Layout, Packed
from moefuse.backends.gpu import layout as gpu_layout
from tests.support.cases import ACT_ORDER, KINDS, ON_GPU, gpu_if_any, random_weight
from tests.support.processes import slow

DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")


@gpu_if_any
@pytest.mark.parametrize("kind", [each for each in KINDS if each != ACT_ORDER], ids=str)
def test_every_format(cpu_kernels, kind):
    from moefuse.offload.fetch import fetch
    from moefuse.offload.pinning import share

    # Ragged in both directions, with a last tile that only a slot has, and several tasks to a tile.
    parts, rows, columns = [(2, 40, 1216), (1, 136, 320), (1, 24, 64)][KINDS.index(kind) % 3]
    drawn = [random_weight(kind, (3, rows, columns), "cpu")[0] for _ in range(parts)]
    weight = formats.stack(drawn, 1)
    layout = Layout("portable", formats.format_of(weight), parts, rows, columns)
    expected = gpu_layout.pack(weight, layout)
    tensors = backends.named("portable").pack(weight, layout), torch.randn(3, parts, rows)
    shared = [share(each, DEVICE) for each in (*tensors, torch.rand(3, columns).argsort().int())]
    slots = [
        each.on_host.new_full((4, *each.on_host.shape[1:]), 7, device=DEVICE) for each in shared
    ]
    slots[0] = expected.new_full((4, expected.shape[1]), 7, device=DEVICE)

    fetches = torch.tensor([2, 2, 1, 0, 3, 1, 0], dtype=torch.int32, device=DEVICE)
    fetch(fetches, Packed(layout, *(each.on_device for each in shared)), Packed(layout, *slots))

    for held, given in zip(slots, [expected, shared[1].on_host, shared[2].on_host], strict=True):
        assert torch.equal(held[[1, 3]].cpu(), given[[2, 0]])
        assert (held[[0, 2]] == 7).all()


@slow
@pytest.mark.parametrize("architecture", [80, 89, 100])
def test_the_kernels_compile_for(cpu_kernels, architecture):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.offline_offload", str(architecture)]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    names = (f"{name}_kernel" for name in ("fetch", "post", "collect"))
    assert json.loads(finished.stdout) == dict.fromkeys(names, True)
