"""The GPU's delta net against the reference's recurrence, one token at a time in float64."""

import dataclasses

import pytest
import torch

from moefuse.backends.decoder import DeltaNetWeights, Norm
from moefuse.backends.reference.decoder import _delta_net
from moefuse.runtime.cache import CacheSizes
from moefuse.runtime.requests import Request
from moefuse.runtime.runners.inputs import InputBuffer
from moefuse.runtime.sequence import Chunk, Sequence
from moefuse.spec import GatedDeltaNet
from tests.support.cases import ON_GPU, gpu_if_any, worst_row_error

kernels = pytest.importorskip("moefuse.backends.gpu.delta_net", exc_type=ImportError)

pytestmark = gpu_if_any

DEVICE = torch.device("cuda" if ON_GPU else "cpu")
TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 3e-2}
HALF, BRAIN = TOLERANCES
QWEN = GatedDeltaNet(16, 32, 128, 128, taps=4)
# Each step gives the two sequences so many tokens. A single token that goes on must come first.
CASES = {
    "odd sizes": (GatedDeltaNet(1, 2, 24, 40, taps=3), [(2, 70), (1, 1), (1, 5)], HALF, 0),
    "keys that are alike": (GatedDeltaNet(1, 1, 16, 16, taps=4), [(1, 64), (1, 2)], HALF, 6),
    "Qwen3.5, narrower": (GatedDeltaNet(2, 6, 72, 64, taps=3), [(2, 9), (1, 1), (1, 1)], HALF, 0),
    "Qwen3.5": (QWEN, [(700, 1), (1, 2), (1, 200), (1, 1)], BRAIN, 0),
    "Qwen3.5, keys that are alike": (QWEN, [(300, 64), (1, 1)], BRAIN, 2),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * ("Qwen" in name)) for name in CASES]
)
@pytest.mark.parametrize("backend", ["hopper", "triton"] if ON_GPU else ["triton-interpreter"])
def test_prompts_and_single_tokens(force_backend, backend, name):
    force_backend(backend)
    kind, steps, dtype, common = CASES[name]
    lengths, heads = [sum(each) for each in zip(*steps, strict=True)], kind.value_heads

    def random(*shape):
        return torch.randn(shape, device=DEVICE).to(dtype)

    channels = 2 * kind.key_heads * kind.key_dim + heads * kind.value_dim
    widths = [channels, heads * kind.value_dim, heads, heads]
    sequences = [random(length, sum(widths)) for length in lengths]
    for each in sequences:
        each[:, :channels] += common * random(1)[0].sign()
    rates, norm = random(heads) - 3, Norm(1 + random(kind.value_dim) / 4, 1e-6)
    weights = DeltaNetWeights(
        [], random(channels, 1, kind.taps) / 2, rates, random(heads), norm, None
    )

    states = torch.full((5, kind.state), torch.nan, device=DEVICE)
    buffer = InputBuffer(CacheSizes(1024, 2, 1024, {}, 4, False), DEVICE, False)
    done, outputs = [0, 0], [[], []]
    for turn, counts in enumerate(steps):
        # The first sequence's state moves to another slot each time, and the second's stays.
        slots = (1 + turn % 2, 2 - turn % 2), (3, 3)
        chunks = [
            Chunk(Sequence(Request(0, [], 1), [0] * 1024), start, start + count, {}, *own)
            for start, count, own in zip(done, counts, slots, strict=True)
        ]
        rows = torch.cat([x[c.start : c.end] for x, c in zip(sequences, chunks, strict=True)])
        inputs, given = buffer.inputs(chunks), weights.split(kind, rows.split(widths, 1))
        out = kernels.delta_net(kind, weights, given, states, inputs.states, inputs.batch)
        for own, part in zip(outputs, out.split(counts), strict=True):
            own.append(part)
        done = [chunk.end for chunk in chunks]

    exact = dataclasses.replace(
        weights,
        inputs=[lambda x, at=at: x.split(widths, 1)[at] for at in range(4)],
        output=lambda x: x,
        **{
            name: getattr(weights, name).double()
            for name in ("convolution", "log_rates", "step_bias")
        },
    )
    for x, own in zip(sequences, outputs, strict=True):
        assert (
            worst_row_error(torch.cat(own), _delta_net(kind, exact, x.double())) < TOLERANCES[dtype]
        )
    assert states[[0, 4]].isnan().all()
