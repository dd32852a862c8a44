"""FP8 and int8 activations as the GPU backends round them, against float64."""

import math

import pytest
import torch

import moefuse
from moefuse import Activation, Routing, formats, layers
from moefuse.formats import ActivationFormat
from tests.support.cases import INT4, Kind, Layer, random_weight, tolerance, worst_row_error
from tests.support.rounding import (
    FP8_BLOCKS,
    FP8_ROWS,
    INT8_ROWS,
    TOLERANCE,
    W8A8_KINDS,
    rounded,
    rounding_error,
)

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "triton")]
MAIN_KINDS = [FP8_BLOCKS, INT8_ROWS]
SIZES = (3, 328, 200)


@pytest.fixture(params=["reference", *ON_GPU])
def device(request, force_backend):
    return force_backend(request.param).device


def token_counts(device):
    return (1, 9, 70, 300, 1500) if torch.device(device).type == "cuda" else (9,)


def make_layer(kind, device, sizes=SIZES, **options):
    return Layer(kind, sizes, device, activation_dtype=kind.element, **options)


def check(layer, x, weights, ids, element):
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    assert rounding_error(layer, y, x, weights, ids, element) < TOLERANCE
    return y


@pytest.mark.parametrize("kind", W8A8_KINDS, ids=str)
def test_linear(device, kind):
    weight, values = random_weight(kind, (203, 331), device)
    bias = torch.randn(203, device=device)
    linear = moefuse.Linear.from_quantized(weight, bias, activation_dtype=kind.element)
    for tokens in token_counts(device):
        x = torch.randn(tokens, 331, device=device).half()
        # No hidden values, so no ties: this tells even int8 from no rounding at all.
        assert worst_row_error(linear(x), rounded(x, kind.element) @ values.T + bias) < 1e-3


@pytest.mark.parametrize("kind", [*W8A8_KINDS, Kind("int8", 128, shuffled=True)], ids=str)
def test_experts(device, kind):
    layer = make_layer(kind, device)
    for tokens in token_counts(device):
        check(layer, *layer.inputs(tokens, 2, torch.bfloat16), kind.element)


@pytest.mark.parametrize("kind", [FP8_BLOCKS, Kind("int8", 128, zeros=True)], ids=str)
def test_in_tritons_interpreter(force_backend, kind):
    force_backend("triton-interpreter")
    layer = make_layer(kind, "cpu", (2, 200, 136), biased=True)
    check(layer, *layer.inputs(5, 1, torch.float16), kind.element)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": Activation("gpt_oss", 7, 1.702), "biased": True, "down_kind": FP8_ROWS},
        {"activation": Activation("relu2"), "biased": True, "gated": False},
    ],
    ids=["gpt_oss", "ungated"],
)
def test_biases_and_other_activations(device, options):
    layer = make_layer(FP8_BLOCKS, device, (3, 328, 300), **options)
    for tokens in token_counts(device):
        check(layer, *layer.inputs(tokens, 2, torch.float16), "fp8")


def test_a_gate_that_is_unlike_its_up(device):
    layer = make_layer(FP8_BLOCKS, device, up_kind=FP8_ROWS)
    x, weights, ids = layer.inputs(9, 2, torch.bfloat16)
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    # Its hidden values pass through 16 bits, so many ties go the other way.
    assert 0.02 < worst_row_error(y, layer.expected(x, weights, ids)) < 0.1


@pytest.mark.parametrize("kind", MAIN_KINDS, ids=str)
def test_zeros_outliers_and_bad_rows_stay_in_their_rows(device, kind):
    layer = make_layer(kind, device)
    x, weights, ids = layer.inputs(12, 2, torch.bfloat16)
    x[0], x[1, 128:256], x[2, 7], x[3, 300] = 0, 0, 300, -1e4
    x[4] *= 1e-6
    clean = check(layer, x, weights, ids, kind.element)
    x[5], x[6, 3], x[7, 200], ids[8] = math.nan, math.nan, math.inf, -1
    x[8] = weights[8] = math.nan  # padding
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    assert y[5:8].isnan().all()
    assert not y[[0, 8]].any()
    assert torch.equal(y[:5], clean[:5])
    assert torch.equal(y[9:], clean[9:])


@pytest.mark.parametrize("kind", MAIN_KINDS, ids=str)
@pytest.mark.parametrize("factor", [1e-15, 1e-21])
def test_a_dead_expert_adds_nothing(device, kind, factor):
    layer = make_layer(kind, device)
    for weight in layer.stored:
        weight.scales[0] *= factor
    experts = moefuse.Experts.from_quantized(*layer.stored, activation_dtype=kind.element)
    x, weights, ids = layer.inputs(9, 2, torch.bfloat16)
    y = moefuse.fused_experts(x, experts, weights, ids)
    assert rounding_error(layer, y, x, weights, ids.where(ids != 0, -1), kind.element) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [*MAIN_KINDS, FP8_ROWS], ids=str)
def test_deep_sums_of_one_sign_lose_nothing(gpu_target, kind):
    weight, values = random_weight(kind, (256, 14336), "cuda")
    linear = moefuse.Linear.from_quantized(weight, activation_dtype=kind.element)
    x = (values[:130].sign() * (torch.rand(130, 14336, device="cuda") + 0.5)).half()
    assert worst_row_error(linear(x), rounded(x, kind.element) @ values.T) < 3e-3
    layer = make_layer(kind, "cuda", (2, 512, 14336))
    check(layer, *layer.inputs(130, 1, torch.bfloat16), kind.element)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MAIN_KINDS, ids=str)
def test_a_routed_token_has_the_same_bits_in_any_batch(gpu_target, kind):
    layer = make_layer(kind, "cuda", (8, 384, 320), batch_invariant=True)
    moe = moefuse.FusedMoE(Routing(2), layer.experts)
    x, logits = layer.inputs(3000, 2, torch.bfloat16)[0], torch.randn(3000, 8, device="cuda")
    y, best = moe(x, logits), logits.double().topk(2)
    choices = best.values.softmax(-1), best.indices
    assert rounding_error(layer, y, x, *choices, kind.element) < TOLERANCE
    for tokens in 1, 40, 257:
        assert torch.equal(moe(x[:tokens], logits[:tokens]), y[:tokens])


def optional_experts(layer):
    def read(run):
        return tuple(formats.map_tensors(each, lambda part: part[run]) for each in layer.stored)

    wanted = ActivationFormat("fp8", optional=True)
    return layers.pack_experts(read, layer.count, torch.device(layer.device), activations=wanted)


@pytest.mark.gpu
def test_optional_activations_wait_for_many_tokens_unless_batch_invariant(force_backend):
    force_backend("hopper")
    layer = make_layer(FP8_BLOCKS, "cuda", (8, 1024, 512))
    floats = moefuse.Experts.from_quantized(*layer.stored)
    invariant = optional_experts(layer)._set_batch_invariant(True)
    for tokens, twin in (2, floats), (20, floats), (4000, layer.experts):
        x, *choices = layer.inputs(tokens, 2, torch.bfloat16)
        y, expected, always, quantized = (
            moefuse.fused_experts(x, experts, *choices)
            for experts in (optional_experts(layer), twin, invariant, layer.experts)
        )
        assert torch.equal(y, expected)
        assert torch.equal(always, quantized)


def test_optional_activations_leave_unsuited_weights_in_16_bits(device):
    layer = Layer(FP8_BLOCKS, SIZES, device, down_kind=INT4)
    x, weights, ids = layer.inputs(token_counts(device)[-1], 2, torch.bfloat16)
    y = moefuse.fused_experts(x, optional_experts(layer), weights, ids)
    assert worst_row_error(y, layer.expected(x, weights, ids)) < tolerance(x.dtype)


@pytest.mark.parametrize(
    ("kind", "element"),
    [(INT4, "int8"), (INT8_ROWS, "fp8"), (Kind("fp8", 32), "fp8"), (Kind("bfloat16"), "fp8")],
    ids=str,
)
def test_unsuited_weights_are_refused(device, kind, element):
    with pytest.raises(ValueError, match=f"needs {element} weights .* these are {kind.element}"):
        Layer(kind, SIZES, device, activation_dtype=element)


def test_a_cpu_refuses_fp8(cpu_target):
    with pytest.raises(ValueError, match="activation_dtype='fp8' is not offered on cpu"):
        make_layer(FP8_BLOCKS, "cpu")
