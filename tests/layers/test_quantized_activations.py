"""FP8 and int8 activations as the GPU backends round them, against float64."""

import math

import pytest
import torch

import moefuse
from moefuse import Activation, Routing, formats, layers
from moefuse.formats import ActivationFormat
from tests.support.cases import (
    MXFP4,
    NVFP4,
    Kind,
    Layer,
    random_weight,
    small_float,
    tolerance,
    worst_row_error,
)
from tests.support.rounding import (
    FP8_BLOCKS,
    FP8_ROWS,
    INT8_ROWS,
    MAIN_PAIRS,
    PAIRS,
    TOLERANCE,
    rounded,
    rounding_error,
)

ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "triton")]
SIZES = (3, 328, 200)


@pytest.fixture(params=["reference", *ON_GPU])
def device(request, force_backend):
    return force_backend(request.param).device


def token_counts(device):
    return (1, 3, 9, 70, 300, 1500) if torch.device(device).type == "cuda" else (9,)


def make_layer(kind, element, device, sizes=SIZES, **options):
    return Layer(kind, sizes, device, activation_dtype=element, **options)


def check(layer, x, weights, ids, element):
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    assert rounding_error(layer, y, x, weights, ids, element) < TOLERANCE
    return y


@pytest.mark.parametrize(("kind", "element"), PAIRS, ids=str)
def test_linear(device, kind, element):
    weight, values = random_weight(kind, (203, 331), device)
    bias = torch.randn(203, device=device)
    linear = moefuse.Linear.from_quantized(weight, bias, activation_dtype=element)
    for tokens in token_counts(device):
        x = torch.randn(tokens, 331, device=device).half()
        # No hidden values, so no ties: this tells even int8 from no rounding at all.
        assert worst_row_error(linear(x), rounded(x, element) @ values.T + bias) < 1e-3


@pytest.mark.parametrize(
    ("kind", "element"), [*PAIRS, (Kind("int4", 128, shuffled=True), "int8")], ids=str
)
def test_experts(device, kind, element):
    layer = make_layer(kind, element, device)
    for tokens in token_counts(device):
        check(layer, *layer.inputs(tokens, 2, torch.bfloat16), element)


@pytest.mark.parametrize(
    ("kind", "element"),
    [(FP8_BLOCKS, "fp8"), (Kind("int8", 128, True), "int8"), (Kind("int4", 64, True), "int8")],
    ids=str,
)
def test_in_tritons_interpreter(force_backend, kind, element):
    force_backend("triton-interpreter")
    layer = make_layer(kind, element, "cpu", (2, 200, 136), biased=True)
    check(layer, *layer.inputs(5, 1, torch.float16), element)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": Activation("gpt_oss", 7, 1.702), "biased": True, "down_kind": FP8_ROWS},
        {"activation": Activation("relu2"), "biased": True, "gated": False},
    ],
    ids=["gpt_oss", "ungated"],
)
@pytest.mark.parametrize("kind", [FP8_BLOCKS, MXFP4], ids=str)
def test_biases_and_other_activations(device, kind, options):
    layer = make_layer(kind, "fp8", device, (3, 328, 300), **options)
    for tokens in token_counts(device):
        check(layer, *layer.inputs(tokens, 2, torch.float16), "fp8")


def test_8_bit_gate_and_up_with_a_4_bit_down(device):
    layer = make_layer(FP8_BLOCKS, "fp8", device, down_kind=MXFP4)
    for tokens in token_counts(device):
        check(layer, *layer.inputs(tokens, 2, torch.bfloat16), "fp8")


def test_a_gate_that_is_unlike_its_up(device):
    layer = make_layer(FP8_BLOCKS, "fp8", device, up_kind=FP8_ROWS)
    x, weights, ids = layer.inputs(9, 2, torch.bfloat16)
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    # Its hidden values pass through 16 bits, so many ties go the other way.
    assert 0.02 < worst_row_error(y, layer.expected(x, weights, ids)) < 0.1


@pytest.mark.parametrize(("kind", "element"), MAIN_PAIRS, ids=str)
def test_zeros_outliers_and_bad_rows_stay_in_their_rows(device, kind, element):
    layer = make_layer(kind, element, device)
    x, weights, ids = layer.inputs(12, 2, torch.bfloat16)
    x[0], x[1, 128:256], x[2, 7], x[3, 300] = 0, 0, 300, -1e4
    x[4] *= 1e-6
    clean = check(layer, x, weights, ids, element)
    x[5], x[6, 3], x[7, 200], ids[8] = math.nan, math.nan, math.inf, -1
    x[8] = weights[8] = math.nan  # padding
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    assert y[5:8].isnan().all()
    assert not y[[0, 8]].any()
    assert torch.equal(y[:5], clean[:5])
    assert torch.equal(y[9:], clean[9:])


@pytest.mark.parametrize(("kind", "element"), MAIN_PAIRS, ids=str)
def test_bad_rows_stay_in_their_rows_in_a_small_batch(device, kind, element):
    layer = make_layer(kind, element, device)
    x, weights, ids = layer.inputs(4, 2, torch.bfloat16)
    x[0, 128:256], x[0, 7], x[1] = 0, 300, 0
    clean = check(layer, x, weights, ids, element)
    x[2, 3], x[3, 200] = math.nan, math.inf
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    assert y[2:].isnan().all()
    assert torch.equal(y[:2], clean[:2])


@pytest.mark.parametrize(("kind", "element"), MAIN_PAIRS, ids=str)
@pytest.mark.parametrize("factor", [1e-15, 1e-21])
def test_a_dead_expert_adds_nothing(device, kind, element, factor):
    layer = make_layer(kind, element, device)
    for weight in layer.stored:
        if kind == MXFP4:
            weight.scales.view(torch.uint8)[0] -= round(-math.log2(factor))
        else:
            weight.scales[0] *= factor
    experts = moefuse.Experts.from_quantized(*layer.stored, activation_dtype=element)
    for tokens in 4, 9:
        x, weights, ids = layer.inputs(tokens, 2, torch.bfloat16)
        y = moefuse.fused_experts(x, experts, weights, ids)
        assert rounding_error(layer, y, x, weights, ids.where(ids != 0, -1), element) < TOLERANCE


def test_mxfp4_scales_far_apart_stay_exact(device):
    codes = torch.randint(16, (64, 128), dtype=torch.uint8, device=device)
    exponents = 130 - torch.randint(27, (64, 4), dtype=torch.uint8, device=device)
    weight = moefuse.QuantizedWeight(codes, exponents, element="fp4", group_size=32)
    values = small_float(codes, 2, 1) * torch.exp2(exponents.double() - 127).repeat_interleave(
        32, 1
    )
    linear = moefuse.Linear.from_quantized(weight, activation_dtype="fp8")
    y = linear(torch.eye(128, dtype=torch.bfloat16, device=device))
    assert torch.equal(y.double(), values.T)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "element"), [*MAIN_PAIRS, (FP8_ROWS, "fp8")], ids=str)
def test_deep_sums_of_one_sign_lose_nothing(gpu_target, kind, element):
    weight, values = random_weight(kind, (256, 14336), "cuda")
    linear = moefuse.Linear.from_quantized(weight, activation_dtype=element)
    x = (values[:130].sign() * (torch.rand(130, 14336, device="cuda") + 0.5)).half()
    assert worst_row_error(linear(x), rounded(x, element) @ values.T) < 3e-3
    layer = make_layer(kind, element, "cuda", (2, 512, 14336))
    for tokens in 2, 130:
        check(layer, *layer.inputs(tokens, 1, torch.bfloat16), element)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "element"), MAIN_PAIRS, ids=str)
def test_a_routed_token_has_the_same_bits_in_any_batch(gpu_target, kind, element):
    layer = make_layer(kind, element, "cuda", (8, 384, 320), batch_invariant=True)
    moe = moefuse.FusedMoE(Routing(2), layer.experts)
    x, logits = layer.inputs(3000, 2, torch.bfloat16)[0], torch.randn(3000, 8, device="cuda")
    y, best = moe(x, logits), logits.double().topk(2)
    choices = best.values.softmax(-1), best.indices
    assert rounding_error(layer, y, x, *choices, element) < TOLERANCE
    for tokens in 1, 40, 257:
        assert torch.equal(moe(x[:tokens], logits[:tokens]), y[:tokens])


def optional_experts(layer, element="fp8"):
    def read(run):
        return tuple(formats.map_tensors(each, lambda part: part[run]) for each in layer.stored)

    wanted = ActivationFormat(element, optional=True)
    return layers.pack_experts(read, layer.count, torch.device(layer.device), activations=wanted)


@pytest.mark.gpu
def test_optional_activations_wait_for_many_tokens_unless_batch_invariant(force_backend):
    force_backend("hopper")
    layer = make_layer(FP8_BLOCKS, "fp8", "cuda", (8, 1024, 512))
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


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "element", "hidden", "load"),
    [(FP8_BLOCKS, "fp8", 1024, 16), (INT8_ROWS, "int8", 2048, 192), (INT8_ROWS, "int8", 1024, 512)],
    ids=str,
)
def test_optional_activations_start_at_the_documented_load(
    force_backend, kind, element, hidden, load
):
    force_backend("hopper")
    layer = make_layer(kind, element, "cuda", (4, hidden, 256))
    floats, optional = (
        moefuse.Experts.from_quantized(*layer.stored),
        optional_experts(layer, element),
    )
    for tokens, twin in (2 * load - 1, floats), (2 * load, layer.experts):
        x, *choices = layer.inputs(tokens, 2, torch.bfloat16)
        y, expected = (moefuse.fused_experts(x, each, *choices) for each in (optional, twin))
        assert torch.equal(y, expected)


@pytest.mark.gpu
def test_optional_activations_count_the_experts_of_other_ranks(force_backend):
    force_backend("hopper")
    layer = make_layer(FP8_BLOCKS, "fp8", "cuda", (8, 1024, 512))
    x, weights, ids = layer.inputs(200, 2, torch.bfloat16)
    expert_map = torch.arange(64, device="cuda").where(torch.arange(64, device="cuda") < 8, -1)
    y, expected = (
        moefuse.fused_experts(x, experts, weights, ids, expert_map=expert_map)
        for experts in (optional_experts(layer), moefuse.Experts.from_quantized(*layer.stored))
    )
    assert torch.equal(y, expected)


def test_optional_activations_leave_unsuited_weights_in_16_bits(device):
    layer = Layer(FP8_BLOCKS, SIZES, device, down_kind=NVFP4)
    x, weights, ids = layer.inputs(token_counts(device)[-1], 2, torch.bfloat16)
    y = moefuse.fused_experts(x, optional_experts(layer), weights, ids)
    assert worst_row_error(y, layer.expected(x, weights, ids)) < tolerance(x.dtype)


@pytest.mark.parametrize(
    ("kind", "element"),
    [
        (MXFP4, "int8"),
        (NVFP4, "fp8"),
        (INT8_ROWS, "fp8"),
        (Kind("fp8", 32), "fp8"),
        (Kind("bfloat16"), "fp8"),
    ],
    ids=str,
)
def test_unsuited_weights_are_refused(device, kind, element):
    with pytest.raises(ValueError, match=f"or {element} weights.* these are {kind.element}"):
        Layer(kind, SIZES, device, activation_dtype=element)


def test_a_cpu_refuses_fp8(cpu_target):
    with pytest.raises(ValueError, match="activation_dtype='fp8' is not offered on cpu"):
        make_layer(FP8_BLOCKS, "fp8", "cpu")


def test_fp8_gives_way_to_floats_where_it_is_not_offered(force_backend, cpu_target):
    force_backend("reference")
    weight, values = random_weight(FP8_BLOCKS, (203, 331), "cpu")
    linear, x = moefuse.Linear.from_quantized(weight, activation_dtype="fp8"), torch.randn(9, 331)
    force_backend(cpu_target.name)
    with pytest.warns(UserWarning, match="float activations on cpu.*'fp8' is not offered"):
        linear._move(x.device)
    assert worst_row_error(linear(x), x.double() @ values.T) < 1e-4
    force_backend("reference")
    linear._move(x.device)
    assert worst_row_error(linear(x), rounded(x, "fp8") @ values.T) < 1e-4
