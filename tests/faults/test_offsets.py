"""Batches and weights so large that an offset into them passes 2^31."""

import pytest
import torch

import moefuse
from moefuse import Routing
from moefuse.backends.gpu import base
from tests.conftest import Target
from tests.faults.support import expected_top_k, large, random_call
from tests.support.cases import INT4, Layer, tolerance, worst_row_error

# Tokens, top-k, hidden and width. Tokens times top-k times a row passes 2^31 in each.
BATCHES = [(56_000, 8, 7168, 256), (100_000, 6, 256, 2048), (65_536, 10, 4096, 256)]


@pytest.fixture
def default_cpu(cpu_kernels):
    """Offsets are worked out above the instruction sets, so one of them stands for all."""
    return Target("default", "cpu", torch.bfloat16)


def telling_rows(tokens, per_token):
    """The first and last, a spread, and those around each place where 32 bits would run out."""
    edges = [2**bits // per_token for bits in (30, 31, 32)]
    near = {edge + step for edge in [0, tokens, *edges] for step in range(-8, 8)}
    return sorted(row for row in near | {*range(0, tokens, tokens // 50 + 1)} if 0 <= row < tokens)


def check_batch(target, tokens, top_k, hidden, width, *, sparse=False):
    """If `sparse`, only the rows that are checked have experts, which a CPU can afford."""
    layer = Layer(INT4, (top_k + 2, hidden, width), target.device, activation_dtype="float")
    rows = telling_rows(tokens, top_k * max(hidden, 2 * width))
    x, logits = random_call(layer, len(rows), target.dtype)
    expected = expected_top_k(layer, x, logits, top_k)
    all_x, all_logits = (each[:1].repeat(tokens, 1) for each in (x, logits))
    all_x[rows], all_logits[rows] = x, logits
    moe = moefuse.FusedMoE(Routing(top_k), layer.experts)
    if sparse:
        weights, ids = moefuse.fused_topk(all_logits, top_k)
        few = torch.full_like(ids, -1)
        few[rows] = ids[rows]
        y = moefuse.fused_experts(all_x, layer.experts, weights, few)
    else:
        y = moe(all_x, all_logits)
        distances = (y - expected[0].to(y)).norm(dim=1)
        distances[rows[1:]] = 0  # every other token is a copy of the first
        assert distances.max() < tolerance(x.dtype) * expected[0].norm()
    assert worst_row_error(y[rows], expected) < tolerance(x.dtype)
    assert worst_row_error(y[-8:], moe(x[-8:], logits[-8:]).double()) < tolerance(x.dtype)


@pytest.mark.parametrize("sizes", BATCHES, ids=str)
def test_the_last_rows_of_a_huge_batch_on_a_gpu(roomy_gpu, sizes):
    check_batch(roomy_gpu, *sizes)


@pytest.mark.parametrize("sizes", BATCHES, ids=str)
def test_the_last_rows_of_a_huge_batch_on_a_cpu(default_cpu, sizes):
    check_batch(default_cpu, *sizes, sparse=True)


def test_a_batch_of_several_chunks(target, monkeypatch):
    """The GPU kernels keep 32-bit offsets, and small batches their speed, by running in chunks."""
    sizes = (9, 1, 128, 128) if target.name == "triton-interpreter" else (2500, 2, 384, 320)
    monkeypatch.setattr(base, "CHUNK_BYTES", 512 * sizes[0])
    check_batch(target, *sizes)


def check_linear(target, tokens, rows, columns):
    """Each of the weight's rows is one of 61, so that the answer is cheap."""
    patterns = torch.randn(61, columns, device=target.device).bfloat16() / 64
    pattern_of_row = torch.arange(rows, device=target.device) % 61
    linear = moefuse.Linear.from_dense(patterns[pattern_of_row])
    x = torch.randn(tokens, columns, device=target.device, dtype=target.dtype)
    for given in x[-1:], x:
        checked = telling_rows(len(given), rows) if len(given) > 50 else slice(None)
        expected = (given[checked].double() @ patterns.double().T)[:, pattern_of_row]
        assert worst_row_error(linear(given)[checked], expected) < tolerance(x.dtype)


# Tokens, rows and columns: a head's logits of over 2^31 values, and a matrix of over 2^31 bytes.
LINEARS = [(16_500, 131_072, 128), (40, 132_096, 8192)]


@pytest.mark.parametrize("sizes", LINEARS, ids=str)
def test_a_huge_linear_layer_on_a_gpu(roomy_gpu, sizes):
    check_linear(roomy_gpu, *sizes)


@large
@pytest.mark.parametrize("sizes", LINEARS, ids=str)
def test_a_huge_linear_layer_on_a_cpu(default_cpu, sizes):
    check_linear(default_cpu, *sizes)
