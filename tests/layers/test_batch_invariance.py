"""With `batch_invariant`, a token's bits do not depend on what else is in its batch."""

import copy

import pytest
import torch

import moefuse
from moefuse.hf.planning import lone_engine, serving_engine
from moefuse.runtime.requests import Limits, Request
from tests.support.cases import (
    ACT_ORDER,
    FP8,
    INT4,
    NVFP4,
    ON_GPU,
    Kind,
    Layer,
    gpu_if_any,
    random_weight,
    tolerance,
    worst_row_error,
)
from tests.support.engines import answer, assert_as_stock
from tests.support.models import save_random_model
from tests.support.native import FAMILIES

LAYERS = {
    "int4": {"kind": INT4},
    "bfloat16": {"kind": Kind("bfloat16")},
    "fp8": {"kind": FP8},
    "nvfp4": {"kind": NVFP4},
    "act-order": {"kind": ACT_ORDER},
    "unlike gate and up": {"kind": INT4, "up_kind": ACT_ORDER},
}


@pytest.fixture
def target(target):
    if target.name == "triton-interpreter":
        pytest.skip("its products are NumPy's, whose order of sums is not a GPU's")
    return target


def batches(target):
    """Runs of rows: they put the same tokens in other places, among others, in every tile."""
    sizes = [1, 4, 16, 64, 257, 3000] if target.device == "cuda" else [1, 4, 16, 64, 257]
    if target.name == "reference":
        sizes = [1, 4, 19]
    total = sizes[-1] + 3
    return total, [slice(start, start + size) for size in sizes for start in (0, 3)]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(target, name):
    # On a GPU, deep enough that a small batch would otherwise split its sums.
    sizes = (16, 2048, 2176) if target.device == "cuda" else (5, 256, 72)
    options = LAYERS[name] | {"activation_dtype": "float", "batch_invariant": True}
    case = Layer(sizes=sizes, device=target.device, **options)
    layer = moefuse.FusedMoE(moefuse.Routing(top_k=3), case.experts)
    total, runs = batches(target)
    x = torch.randn(total, case.hidden, device=target.device).to(target.dtype)
    logits = torch.randn(total, case.count, device=target.device)
    weights, ids = moefuse.fused_topk(logits, 3)
    routed, apart = layer(x, logits), moefuse.fused_experts(x, case.experts, weights, ids)
    assert worst_row_error(routed, case.expected(x, weights, ids)) < tolerance(target.dtype)
    for run in runs:
        assert torch.equal(layer(x[run], logits[run]), routed[run]), run
        alone = moefuse.fused_experts(x[run], case.experts, weights[run], ids[run])
        assert torch.equal(alone, apart[run]), run


@pytest.mark.parametrize("kind", [INT4, Kind("bfloat16")], ids=str)
def test_a_linear_layer(target, kind):
    shape = (200, 4096) if target.device == "cuda" else (40, 256)
    weight, values = random_weight(kind, shape, target.device)
    build = moefuse.Linear.from_quantized if kind is INT4 else moefuse.Linear.from_dense
    linear = build(weight, activation_dtype="float", batch_invariant=True)
    total, runs = batches(target)
    x = torch.randn(total, shape[1], device=target.device).to(target.dtype)
    whole = linear(x)
    assert worst_row_error(whole, x.double() @ values.T) < tolerance(target.dtype)
    for run in runs:
        assert torch.equal(linear(x[run]), whole[run]), run


@pytest.mark.gpu
def test_the_option_is_needed_and_survives_a_move(gpu_target, cpu_kernels):
    weight, _ = random_weight(INT4, (200, 4096), "cpu")
    x = torch.randn(300, 4096, device="cuda").bfloat16()
    for wanted in False, True:
        linear = moefuse.Linear.from_quantized(weight, batch_invariant=wanted)
        linear = copy.deepcopy(linear).cuda()
        alone = torch.cat([linear(row) for row in x.split(1)])
        assert torch.equal(alone, linear(x)) == wanted


def test_the_option_must_be_a_bool():
    with pytest.raises(TypeError, match="batch_invariant must be a bool"):
        moefuse.Linear.from_dense(torch.ones(8, 8), batch_invariant="no")


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_on_a_cpu(tmp_path, cpu_kernels, family, quantize):
    window = {"mixtral": {"sliding_window": None}, "qwen2_moe": {"use_sliding_window": False}}
    save_random_model(tmp_path, family, **window.get(family, {}))
    ids = torch.randint(3, 96, (3, 150))

    def is_invariant(model):
        together = model(ids).logits[1]
        first = model(ids[1:2, :100])
        later = [
            model(ids[1:2, place, None], past_key_values=first.past_key_values).logits
            for place in range(100, 103)
        ]
        return torch.equal(torch.cat([first.logits, *later], 1)[0], together[:103])

    for wanted in False, True:
        model = moefuse.load(tmp_path, device="cpu", quantize=quantize, batch_invariant=wanted)
        assert is_invariant(model) == wanted or (quantize and not wanted)  # int8 hides last bits


def test_a_model_with_stock_attention_says_so(tmp_path):
    save_random_model(tmp_path, "olmoe")
    with pytest.warns(match="may still depend on the batch"):
        model = moefuse.load(tmp_path, batch_invariant=True)
    with pytest.warns(match="may still depend on the batch"):
        lone_engine(model, 8, 8)
    with pytest.warns(match="may still depend on the batch"):
        serving_engine(model, Limits(max_model_len=64, max_num_seqs=2))


@pytest.mark.parametrize("way", ["compiled", "hidden states"])
def test_a_call_that_leaves_the_native_step_says_so(tmp_path, cpu_kernels, way):
    save_random_model(tmp_path, "granitemoe", num_hidden_layers=1)
    model = moefuse.load(tmp_path, device="cpu", batch_invariant=True)
    call = torch.compile(model, backend="eager") if way == "compiled" else model
    with pytest.warns(match="may still depend on the batch"), torch.no_grad():
        call(torch.tensor([[5, 6]]), output_hidden_states=way == "hidden states")


@gpu_if_any
@pytest.mark.filterwarnings("ignore:batch_invariant holds")  # from `load`, on a GPU
@pytest.mark.parametrize(
    "family",
    [
        "mixtral",
        "qwen2_moe",
        "gpt_oss",
        "gemma4_text",
        *["deepseek_v3", "qwen3_next"] * (not ON_GPU),
    ],
)
def test_a_request_to_the_engine(tmp_path, family):
    window = {"sliding_window": 100} if family in ("mixtral", "qwen2_moe") else {}
    stock = save_random_model(tmp_path, family, **window).requires_grad_(False)
    model = moefuse.load(tmp_path, dtype="float16" if ON_GPU else "float32", batch_invariant=True)
    prompts = [torch.randint(3, 96, (length,)).tolist() for length in (37, 200, 1, 70, 5)]
    requests = [Request(id, prompt, 6, logprobs=2) for id, prompt in enumerate(prompts)]

    def scores(requests, **limits):
        answers = answer(serving_engine(model, Limits(max_model_len=256, **limits)), requests)
        assert_as_stock(stock, requests, answers)
        return [[(token.id, token.score) for token in tokens] for tokens in answers]

    # Prompts are cut in other places, and share their steps with other requests' tokens.
    together = scores(requests, max_num_seqs=5, max_num_batched_tokens=50)
    assert scores(requests, max_num_seqs=1, max_num_batched_tokens=256) == together
