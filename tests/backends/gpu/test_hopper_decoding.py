"""Hopper's kernels for single tokens compile without a GPU, and keep their values in registers."""

import pytest
import torch

from moefuse.backends.attention import PagedLayer, Rotary
from moefuse.spec import GQA, MLA, GatedDeltaNet


@pytest.fixture
def remarks_on(hopper):
    return lambda text: hopper.compiler.compile_source(text, "--ptxas-options=-v")[1]


@pytest.mark.parametrize(
    ("kind", "pairs", "types"),
    [
        (MLA(128, 64, 512, scale=1), 32, (None, None, torch.bfloat16, None)),
        (GQA(16, 2, 512, 512, scale=1), 256, (torch.float32, torch.bfloat16, None, None)),
        (GQA(64, 8, 64, 64, scale=1, softcap=3), 0, (None, None, None, torch.float16)),
    ],
    ids=["latent", "wide", "sinks"],
)
def test_attention(remarks_on, kind, pairs, types):
    from moefuse.backends.gpu.hopper import attention

    rotary = Rotary(torch.zeros(1, pairs, 2), isinstance(kind, MLA), normalizes_values=pairs > 0)
    sizes = attention.Sizes.of(PagedLayer(kind, None, None, rotary=rotary))
    (text,) = {*attention.kernel_sources(sizes, (torch.bfloat16, *types)).values()}
    assert remarks_on(text).count(" 0 bytes stack frame") == 2


def test_the_delta_net(remarks_on):
    from moefuse.backends.gpu.hopper import delta_net

    types = torch.bfloat16, torch.bfloat16, torch.float32, torch.bfloat16, torch.float32
    text = delta_net.source(GatedDeltaNet(16, 32, 128, 128, taps=4), types)
    assert " 0 bytes stack frame" in remarks_on(text)
