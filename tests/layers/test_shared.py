"""A shared MLP that runs among the routed experts."""

import pytest
import torch

import moefuse
from moefuse import Activation, Routing
from moefuse.layers import join_rows, join_shared
from moefuse.models import walker
from moefuse.runtime.engine import Engine
from moefuse.runtime.sizing import for_one
from moefuse.spec import Shard
from tests.support import cases
from tests.support import stored_formats as stored
from tests.support.cases import INT4, Kind, Layer, random_weight, worst_row_error
from tests.support.engines import answer, requests_of
from tests.support.stored_experts import quantized_twin, where

EXPERTS, HIDDEN, WIDTH = 8, 256, 128
SOFTMAX = Routing(2)
GROUPED = Routing(3, scoring="sigmoid", groups=4, top_groups=2, group_score="max", routed_scale=2.5)


@pytest.fixture(
    params=[
        "triton-interpreter",
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "triton")),
    ]
)
def gpu_kernels(request, force_backend):
    return force_backend(request.param)


def random_mlp(kind, width, device, **options):
    """Its three layers, and their exact values."""
    shapes = (width, HIDDEN), (width, HIDDEN), (HIDDEN, width)
    made = [random_weight(kind, shape, device) for shape in shapes]
    linears = [moefuse.Linear.from_quantized(weight, **options) for weight, _ in made]
    return linears, [values for _, values in made]


@pytest.mark.parametrize(
    ("kind", "routing", "shared", "is_gated"),
    [(INT4, SOFTMAX, 1, True), (INT4, GROUPED, 2, False), (cases.NVFP4, SOFTMAX, 2, True)],
    ids=["one with a gate", "two", "two with row scales and a gate"],
)
def test_the_sum_of_routed_and_shared_experts(gpu_kernels, kind, routing, shared, is_gated):
    device, dtype = gpu_kernels.device, gpu_kernels.dtype
    routed = Layer(kind, (EXPERTS, HIDDEN, WIDTH), device)
    mlp, (gate, up, down) = random_mlp(kind, shared * WIDTH, device)
    bias = torch.rand(EXPERTS, device=device) if routing is GROUPED else None
    run = join_shared(moefuse.FusedMoE(routing, routed.experts, bias=bias), mlp, Activation())
    for tokens in (1, 5, 8, 20, 256, 700) if device == "cuda" else (3,):
        x = torch.randn(tokens, HIDDEN, device=device).to(dtype)
        logits = torch.randn(tokens, EXPERTS + 8 * is_gated, device=device)
        logits[:, EXPERTS + 1 :] = torch.nan
        expected = cases.activate(Activation(), x.double() @ gate.T, x.double() @ up.T) @ down.T
        if is_gated:
            expected *= logits[:, EXPERTS, None].double().sigmoid()
        expected += routed.expected(x, *cases.expected_route(logits[:, :EXPERTS], routing, bias))
        assert worst_row_error(run(x, logits), expected) < cases.tolerance(dtype)


UNLIKE = {
    "format": (Kind("int4", 64), WIDTH, {}),
    "width": (INT4, WIDTH + 64, {}),
    "too wide": (INT4, 3 * WIDTH, {}),
    "activations": (INT4, WIDTH, {"activation_dtype": "int8"}),
}


@pytest.mark.parametrize("case", [*UNLIKE, "bias", "activation", "act-order", "expert map"])
def test_an_mlp_unlike_the_experts_stays_apart(gpu_kernels, case):
    device, (kind, width, options) = gpu_kernels.device, UNLIKE.get(case, (INT4, WIDTH, {}))
    routed_kind = INT4
    if case == "act-order":
        kind = routed_kind = cases.ACT_ORDER
    mlp, _ = random_mlp(kind, width, device, **options)
    if case == "bias":
        mlp[2].bias = torch.nn.Parameter(torch.ones(HIDDEN, device=device))
    places = torch.arange(EXPERTS).flip(0) if case == "expert map" else None
    experts = Layer(routed_kind, (EXPERTS, HIDDEN, WIDTH), device).experts
    moe = moefuse.FusedMoE(SOFTMAX, experts, expert_map=places)
    assert join_shared(moe, mlp, Activation("gelu" if case == "activation" else "silu")) is None


def test_a_gate_joins_its_router_once_and_both_stay_live():
    router, gate = (torch.nn.Parameter(torch.randn(rows, 16)) for rows in (8, 1))
    expected, joined = torch.cat([router, gate]).detach(), join_rows([router, gate], 8)
    assert joined.shape == (16, 16) and torch.equal(joined[:9], expected)
    assert join_rows([router, gate], 8).data_ptr() == joined.data_ptr()
    gate.data.fill_(3)
    assert (joined[8] == 3).all()


@pytest.mark.skipif(cases.ON_GPU, reason="tests/runtime/test_formats.py has it on a GPU")
def test_a_fused_step_with_a_gated_shared_expert(tmp_path, force_backend):
    force_backend("triton-interpreter")
    from moefuse.runtime.runners.gpu import GpuRunner

    sizes = {"shared_expert_intermediate_size": 64, "num_hidden_layers": 1}
    writers = where(("shared_expert.", stored.awq), ("experts.", stored.awq))
    stock = quantized_twin(tmp_path, "qwen2_moe", stored.AWQ, writers, **sizes)
    model = moefuse.load(tmp_path, dtype="float16")
    runner = GpuRunner(*walker.walk(model), model.dtype, True, Shard())
    assert runner._prepared[0]._mlp is None
    (request,) = requests_of([5], 2)
    (tokens,) = answer(Engine(runner, for_one(runner.layout, 16, 8, False), Shard()), [request])
    expected = stock(torch.tensor([[*request.prompt, tokens[0].id]])).logits[0, -2:].log_softmax(1)
    for token, row in zip(tokens, expected, strict=True):
        assert all(abs(row[id] - logprob) < 0.01 for id, logprob in token.score.likeliest)
