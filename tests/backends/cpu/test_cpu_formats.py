"""FP8, FP4 and column orders in the CPU's kernels and its native step."""

import dataclasses
import itertools

import pytest
import torch

import moefuse
from moefuse import backends, layers
from moefuse.backends.cpu import core
from tests.support.cases import (
    ACT_ORDER,
    FP8,
    MXFP4,
    NVFP4,
    Kind,
    Layer,
    random_weight,
    rounded_to_int8,
    small_float,
    tolerance,
    worst_row_error,
)
from tests.support.native import cache_of, load_pair, native_only, with_cache

E4M3 = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)


def values_in_use(weight, batch):
    """Each of a Linear's values, as its kernel reads it."""
    linear = moefuse.Linear.from_quantized(weight)
    return torch.cat([linear(x) for x in torch.eye(linear.in_features).split(batch)]).T


@pytest.mark.parametrize("batch", [1, 32])
def test_every_fp8_code_is_exact_in_every_column(cpu_target, batch):
    codes = torch.stack([E4M3.roll(column) for column in range(32)], 1)
    weight = moefuse.QuantizedWeight(codes, torch.ones(len(codes), 1), element="fp8")
    assert torch.equal(values_in_use(weight, batch), small_float(codes, 4, 3).float())


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("kind", [NVFP4, MXFP4], ids=str)
def test_every_fp4_code_is_exact_with_every_scale(cpu_target, kind, batch):
    # Beyond 2^124, twice the largest code, which the kernels work with, leaves float32.
    scales = E4M3 if kind is NVFP4 else torch.arange(252, dtype=torch.uint8)
    factors = small_float(scales, 4, 3) if kind is NVFP4 else 2.0 ** (scales.double() - 127)
    codes = ((torch.arange(len(scales))[:, None] + torch.arange(16)) % 16).byte()
    weight = moefuse.QuantizedWeight(
        codes, scales.view(kind.scale_type)[:, None], element="fp4", group_size=kind.group_size
    )
    expected = small_float(codes, 2, 1) * factors[:, None]
    assert torch.equal(values_in_use(weight, batch).double(), expected)


@pytest.mark.parametrize("kind", [NVFP4, MXFP4], ids=str)
def test_each_row_has_its_own_global_scale_which_spares_the_bias(cpu_target, kind):
    weight, _ = random_weight(kind, (131, 72), "cpu")
    weight = dataclasses.replace(weight, global_scale=torch.randn(131, 1) / 300)
    bias, x = torch.randn(131) / 300, torch.randn(3, 72)
    expected = x.double() @ moefuse.formats.dequantize(weight).double().T + bias
    y = moefuse.Linear.from_quantized(weight, bias)(x)
    assert worst_row_error(y, expected) < tolerance(x.dtype)


@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 9])
@pytest.mark.parametrize("kind", [NVFP4, MXFP4], ids=str)
def test_a_few_tokens_times_fp4_are_as_precise_as_float32(cpu_target, kind, tokens):
    weight, values = random_weight(kind, (75, 336), "cpu")
    linear = moefuse.Linear.from_quantized(weight)
    for size in 1e-25, 1, 1e20:
        x = torch.randn(tokens, 336) * size
        assert worst_row_error(linear(x) / size, x.double() @ values.T / size) < 2e-6
    for bad in torch.nan, torch.inf:
        x[-1, 70] = bad
        assert linear(x).isfinite().any(1).tolist() == [True] * (tokens - 1) + [False]


@pytest.mark.parametrize("tokens", [1, 2, 5])
@pytest.mark.parametrize("kind", [NVFP4, MXFP4], ids=str)
def test_an_outlier_that_meets_zeros_spares_its_neighbours(cpu_target, kind, tokens):
    weight, values = random_weight(kind, (75, 336), "cpu")
    columns = [3, 200, 335]
    weight.codes[:, columns], values[:, columns] = 0, 0
    linear = moefuse.Linear.from_quantized(weight)
    for size in 1e4, 1e7, 1e20:
        x = torch.randn(tokens, 336)
        x[0, 3], x[-1, 200], x[:, 335] = size, -size, size
        assert worst_row_error(linear(x), x.double() @ values.T) < 2e-6


@pytest.mark.parametrize("kind", [NVFP4, MXFP4], ids=str)
def test_the_largest_digits_times_the_largest_fp4_codes_do_not_overflow(cpu_target, kind):
    """With AVX2, an activation is three digits from -85 to 85, and each digit has a 16-bit sum."""
    codes = torch.tensor([7, 15, 0], dtype=torch.uint8)[:, None].expand(3, 64)
    one = 0x38 if kind is NVFP4 else 127
    scales = torch.full((3, 64 // kind.group_size), one, dtype=torch.uint8).view(kind.scale_type)
    weight = moefuse.QuantizedWeight(codes, scales, element="fp4", group_size=kind.group_size)
    linear = moefuse.Linear.from_quantized(weight)
    digits = itertools.product([-85, 84, 85], [-85, 84, 85], [-72, 37, 72])
    for value in [2**21 - 1, 1 - 2**21, *(a + 170 * b + 170**2 * c for a, b, c in digits)]:
        expected = 64 * value * torch.tensor([[6.0, -6.0, 0.0]], dtype=torch.float64)
        assert worst_row_error(linear(torch.full((1, 64), float(value))), expected) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [FP8, NVFP4, MXFP4, ACT_ORDER], ids=str)
def test_a_token_has_the_same_bits_in_any_batch(cpu_target, kind, dtype):
    layer = Layer(kind, (3, 200, 136), "cpu", biased=True, batch_invariant=kind.element == "fp4")
    inputs = layer.inputs(1100, 2, dtype)

    def run(tokens):
        x, weights, ids = (each[-tokens:] for each in inputs)
        return moefuse.fused_experts(x, layer.experts, weights, ids)

    whole = run(1100)
    if kind is ACT_ORDER:  # a value halfway between two steps of int8 may fall either way
        assert worst_row_error(whole, layer.expected(*inputs, int8_block=64)) < 1e-2
    else:
        assert worst_row_error(whole, layer.expected(*inputs)) < tolerance(dtype)
    for tokens in *range(1, 14), 65:
        assert torch.equal(run(tokens), whole[-tokens:])


@pytest.mark.parametrize("tokens", [1, 1100])
def test_products_follow_each_row_s_own_id_and_order(cpu_target, tokens):
    layer = Layer(ACT_ORDER, (3, 200, 72), "cpu", gated=False, biased=True)
    matrix = layer.experts._packed()[0].gate_up
    matrix = dataclasses.replace(matrix, bias=torch.randn(3, 1, 72))
    x, out = torch.randn(tokens, 200), torch.full((tokens, 72), torch.nan)
    ids = torch.tensor([1, -1, 2, 3, 0, 2**32]).repeat(tokens)[:tokens]
    backends.named(cpu_target.name).products(x, matrix, ids, out)
    expected = torch.zeros_like(out, dtype=torch.float64)
    stored = moefuse.formats.dequantize(layers.packing.unpack(matrix))[:, 0].double()
    for expert in ids[(ids >= 0) & (ids < 3)].unique():
        rows = rounded_to_int8(x[ids == expert][:, matrix.order[expert]], 64)
        expected[ids == expert] = rows @ stored[expert].T + matrix.bias[expert]
    assert worst_row_error(out, expected) < tolerance(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("column", [-1, 200])
def test_an_order_that_leaves_the_row_shows(cpu_target, column, dtype):
    layer = Layer(ACT_ORDER, (1, 200, 72), "cpu")
    layer.experts._packed()[0].gate_up.order[0, 77] = column
    x, weights, ids = layer.inputs(2, 1, dtype)
    assert moefuse.fused_experts(x, layer.experts, weights, ids).isnan().all()


@pytest.mark.parametrize(
    "kind", [Kind("fp8", 32), NVFP4, MXFP4, Kind("int4", 32, shuffled=True)], ids=str
)
def test_the_native_step_runs_them(cpu_target, kind, tmp_path):
    # With every expert chosen, no rounding can change the routing.
    model, _ = load_pair(tmp_path, "qwen2_moe", num_experts_per_tok=4)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, layers.Linear):
                weight, _ = random_weight(kind, (child.out_features, child.in_features), "cpu")
                linear = moefuse.Linear.from_quantized(weight, child.bias, activation_dtype="float")
                setattr(parent, name, linear)
            elif isinstance(child, moefuse.Experts):
                sizes = child.dequantize()[2].shape
                setattr(parent, name, Layer(kind, sizes, "cpu", activation_dtype="float").experts)
    ids = torch.randint(96, (2, 20))
    with native_only(model):
        output = model(ids[:, :-1], use_cache=True)
        last = model(ids[:, -1:], **with_cache(model, cache_of(model, output))).logits
    layered = model(ids, output_hidden_states=True).logits
    assert worst_row_error(torch.cat([output.logits, last], 1), layered.double()) < 2e-5


def test_every_layout_that_the_core_accepts_runs_on_any_bytes(cpu_target):
    kernels, flags, accepted = core._core.kernels_named(cpu_target.name), (False, True), 0
    for *format, has_global_scale in itertools.product(
        range(10), (0, 16, 32, 48, 64), range(10), flags, flags
    ):
        try:
            layout = core._core.Layout(*format, 1, 3, 80, has_global_scale)
        except ValueError:
            continue
        data = torch.randint(256, (layout.expert_bytes,), dtype=torch.uint8)
        kernels.linear(torch.ones(1, 80), (layout, data, None, False, None), torch.empty(1, 3))
        accepted += 1
    # Plain floats ignore the scale type; then int4 and int8, int6 and fp8, and fp4.
    assert accepted == 3 * 9 + 2 * 18 + 2 * 9 + 4
