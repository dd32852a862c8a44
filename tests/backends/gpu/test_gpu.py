"""What only a real GPU shows: graphs, streams, tracing, and each size of tile."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moefuse
from moefuse import Routing
from moefuse.backends.gpu import base
from tests.support.cases import (
    ACT_ORDER,
    FP8,
    INT4,
    MXFP4,
    NVFP4,
    Kind,
    Layer,
    random_weight,
    tolerance,
    worst_row_error,
)

pytestmark = pytest.mark.gpu

SIZES = (8, 384, 320)
ROUTING = Routing(2)
# One count for each way through the kernels: few tokens, routed while sorting, routed before.
TOKEN_COUNTS = [3, 40, 700]


def inputs(layer, tokens, dtype=torch.bfloat16):
    x = torch.randn(tokens, layer.hidden, device="cuda").to(dtype)
    return x, torch.randn(tokens, layer.count, device="cuda")


def error(layer, y, x, logits, top_k=2):
    best = logits.double().topk(top_k)
    return worst_row_error(y, layer.expected(x, best.values.softmax(-1), best.indices))


@pytest.fixture(params=[INT4, ACT_ORDER], ids=str)
def layer(request, gpu_target):
    return Layer(request.param, SIZES, "cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "kind",
    [
        INT4,
        Kind("int4", 32),
        Kind("int8", 64, True),
        Kind("bfloat16"),
        FP8,
        NVFP4,
        MXFP4,
        ACT_ORDER,
    ],
    ids=str,
)
def test_token_counts_across_every_threshold(gpu_target, kind, dtype):
    layer = Layer(kind, SIZES, "cuda")
    moe = moefuse.FusedMoE(ROUTING, layer.experts)
    for tokens in [*range(1, 10), 17, 33, 65, 130, 256, 257, 700, 9000]:
        x, logits = inputs(layer, tokens, dtype)
        assert error(layer, moe(x, logits), x, logits) < tolerance(dtype), tokens


@pytest.mark.parametrize(
    ("sizes", "top_k"),
    [((60, 2048, 1408), 4), ((512, 256, 128), 10), ((1024, 128, 64), 40), ((4, 2880, 2880), 2)],
    ids=str,
)
@pytest.mark.parametrize("kind", [INT4, MXFP4], ids=str)
def test_many_experts_and_large_ones(gpu_target, sizes, top_k, kind):
    layer = Layer(kind, sizes, "cuda")
    moe = moefuse.FusedMoE(Routing(top_k), layer.experts)
    for tokens in 1, 7, 24, 200, 1500:
        x, logits = inputs(layer, tokens)
        logits += torch.linspace(0, 3, layer.count, device="cuda")  # some experts are far busier
        assert error(layer, moe(x, logits), x, logits, top_k) < tolerance(x.dtype), tokens


@pytest.mark.parametrize("kind", [INT4, Kind("bfloat16")], ids=str)
@pytest.mark.parametrize("shape", [(72, 200), (1001, 4099), (20000, 512)], ids=str)
def test_linear_token_counts(gpu_target, shape, kind):
    weight, values = random_weight(kind, shape, "cuda")
    linear = (moefuse.Linear.from_quantized if kind is INT4 else moefuse.Linear.from_dense)(weight)
    for tokens in 1, 5, 8, 9, 31, 64, 100, 129, 2500:
        x = torch.randn(tokens, shape[1], device="cuda").bfloat16()
        assert worst_row_error(linear(x), x.double() @ values.T) < tolerance(x.dtype), tokens


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
def test_a_graph_follows_new_routing_and_survives_a_larger_call(layer, tokens):
    moe = moefuse.FusedMoE(ROUTING, layer.experts)
    x, logits = inputs(layer, tokens)
    moe(x, logits)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Back to back, so that each call's kernels overlap the last call's.
        y = moe(moe(moe(x, logits), logits), logits)
    moe(*inputs(layer, 8192))
    torch.cuda.empty_cache()
    markers = [torch.full((1 << 18,), 7, device="cuda") for _ in range(16)]
    for _ in range(3):
        expected = x.normal_()
        logits.normal_()
        graph.replay()
        for _ in range(3):
            torch.cuda.synchronize()
            expected = moe(expected, logits)
        assert torch.equal(y, expected)
    assert all((marker == 7).all() for marker in markers)


def test_torch_compile_traces_every_operation_whole(layer):
    moe = moefuse.FusedMoE(ROUTING, layer.experts)
    linear = moefuse.Linear.from_quantized(random_weight(INT4, (64, layer.hidden), "cuda")[0])

    def run(x, logits):
        apart = moefuse.fused_experts(x, layer.experts, *moefuse.fused_topk(logits, 2))
        return moe(x, logits), apart, linear(x)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True)
    for tokens in TOKEN_COUNTS:
        given = inputs(layer, tokens)
        assert all(map(torch.equal, compiled(*given), run(*given)))


def test_threads_share_a_layer_on_their_own_streams_and_get_the_same_bits(layer):
    moe = moefuse.FusedMoE(ROUTING, layer.experts)
    calls = [inputs(layer, tokens) for tokens in [*TOKEN_COUNTS, 5000]]
    expected = [moe(*call) for call in calls]
    torch.cuda.synchronize()

    def repeat(call, answer):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [moe(*call) for _ in range(50)]
            return all(torch.equal(result, answer) for result in results)

    with ThreadPoolExecutor(len(calls)) as pool:
        assert all(pool.map(repeat, calls, expected))


@pytest.mark.parametrize("tokens", TOKEN_COUNTS)
def test_stale_scratch_memory_changes_nothing(layer, tokens):
    x, weights, ids = layer.inputs(tokens, 2, torch.bfloat16)
    ids[::2] = -1
    torch.cuda.empty_cache()
    stale = [torch.full((size,), -1, device="cuda") for size in [1 << 16] * 16 + [1 << 22]]
    del stale  # all ones: NaN as any float, and a wild index
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    assert worst_row_error(y, layer.expected(x, weights, ids)) < tolerance(x.dtype)


def test_a_long_batch_runs_in_chunks_under_the_cap(gpu_target, monkeypatch):
    layer = Layer(INT4, SIZES, "cuda")
    monkeypatch.setattr(base, "CHUNK_BYTES", 4 << 20)
    x, logits = inputs(layer, 20000)
    moe = moefuse.FusedMoE(ROUTING, layer.experts)
    torch.cuda.reset_peak_memory_stats()
    y = moe(x, logits)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1.5 * (4 << 20)
    assert error(layer, y, x, logits) < tolerance(x.dtype)


def test_moving_between_devices_keeps_every_value(layer, monkeypatch):
    monkeypatch.setenv("MOEFUSE_BACKEND", "reference")
    moefuse.backends.select(torch.device("cpu"))  # so that no C++ core is needed
    moved = copy.deepcopy(layer.experts).cpu()
    assert all(map(torch.equal, moved.dequantize(), (v.cpu() for v in layer.experts.dequantize())))
    assert torch.equal(moved.cuda()._packed()[0].down.data, layer.experts._packed()[0].down.data)
