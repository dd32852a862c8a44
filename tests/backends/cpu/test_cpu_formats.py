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


def values_in_use(weight, batch, activation_dtype=None):
    """Each of a Linear's values, as its kernel reads it."""
    linear = moefuse.Linear.from_quantized(weight, activation_dtype=activation_dtype)
    size = 115 / 128  # which FP4's int8 activations hold exactly
    inputs = (size * torch.eye(linear.in_features)).split(batch)
    return torch.cat([linear(x) for x in inputs]).T.double() / size


@pytest.mark.parametrize("batch", [1, 32])
def test_every_fp8_code_is_exact_in_every_column(cpu_target, batch):
    codes = torch.stack([E4M3.roll(column) for column in range(32)], 1)
    weight = moefuse.QuantizedWeight(codes, torch.ones(len(codes), 1), element="fp8")
    assert torch.equal(values_in_use(weight, batch), small_float(codes, 4, 3))


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("activation_dtype", ["int8", "float"])
@pytest.mark.parametrize("kind", [NVFP4, MXFP4], ids=str)
def test_every_fp4_code_is_exact_with_every_scale(cpu_target, kind, activation_dtype, batch):
    # Beyond 2^124, twice the largest code, which the kernels work with, leaves float32.
    scales = E4M3 if kind is NVFP4 else torch.arange(252, dtype=torch.uint8)
    factors = small_float(scales, 4, 3) if kind is NVFP4 else 2.0 ** (scales.double() - 127)
    codes = ((torch.arange(len(scales))[:, None] + torch.arange(16)) % 16).byte()
    weight = moefuse.QuantizedWeight(
        codes, scales.view(kind.scale_type)[:, None], element="fp4", group_size=kind.group_size
    )
    expected = small_float(codes, 2, 1) * factors[:, None]
    assert torch.equal(values_in_use(weight, batch, activation_dtype), expected)


def test_mxfp4_s_neighbouring_scales_may_be_any_distance_apart(cpu_target):
    """AMX joins two groups if all 64 rows of a tile are within 3 powers of two. One row differs."""
    gaps = torch.tensor([0, 3, -3, 4, 1, -4, 9, 40, -2, 3])
    exponents = torch.randint(118, 122, (70, len(gaps), 2))
    exponents[[17, 69]] = 120 + torch.stack([0 * gaps, gaps], 1)
    codes = torch.randint(16, (70, 64 * len(gaps)), dtype=torch.uint8)
    scales = exponents.flatten(1).byte().view(MXFP4.scale_type)
    weight = moefuse.QuantizedWeight(codes, scales, element="fp4", group_size=32)
    factors = 2.0 ** (exponents.flatten(1).double() - 127)
    expected = small_float(codes, 2, 1) * factors.repeat_interleave(32, 1)
    for batch in 5, 37:
        assert torch.equal(values_in_use(weight, batch), expected)
    linear, x = moefuse.Linear.from_quantized(weight), torch.randn(37, codes.shape[1])
    assert torch.equal(linear(x), torch.cat([linear(each) for each in x.split(1)]))


@pytest.mark.parametrize("kind", [NVFP4, MXFP4], ids=str)
def test_each_row_has_its_own_global_scale_which_spares_the_bias(cpu_target, kind):
    weight, _ = random_weight(kind, (131, 72), "cpu")
    weight = dataclasses.replace(weight, global_scale=torch.randn(131, 1) / 300)
    bias, x = torch.randn(131) / 300, torch.randn(3, 72)
    expected = rounded_to_int8(x, kind.int8_rule) @ moefuse.formats.dequantize(weight).double().T
    y = moefuse.Linear.from_quantized(weight, bias)(x)
    assert worst_row_error(y, expected + bias) < tolerance(x.dtype)


@pytest.mark.parametrize("tokens", [1, 2, 9])
@pytest.mark.parametrize("kind", [NVFP4, MXFP4], ids=str)
@pytest.mark.parametrize(("activation_dtype", "limit"), [("float", 2e-6), ("int8", 1e-2)])
def test_fp4_takes_activations_of_any_size(cpu_target, kind, tokens, activation_dtype, limit):
    weight, values = random_weight(kind, (75, 336), "cpu")
    linear = moefuse.Linear.from_quantized(weight, activation_dtype=activation_dtype)
    for size in 1e-25, 1, 1e20:
        x = torch.randn(tokens, 336) * size
        assert worst_row_error(linear(x) / size, x.double() @ values.T / size) < limit
    for bad in torch.nan, torch.inf:
        x[-1, 70] = bad
        assert linear(x).isfinite().any(1).tolist() == [True] * (tokens - 1) + [False]


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("kind", [NVFP4, MXFP4], ids=str)
def test_outliers_that_meet_zeros_spare_their_neighbours(cpu_target, kind, tokens):
    weight, values = random_weight(kind, (75, 336), "cpu")
    columns = [3, 200, 335, *range(100, 120)]  # the last fill most of a group
    weight.codes[:, columns], values[:, columns] = 0, 0
    linear = moefuse.Linear.from_quantized(weight)
    for size in 1e4, 1e7, 1e20:
        x = torch.randn(tokens, 336)
        x[0, 3], x[-1, 200], x[:, columns[2:]] = size, -size, size
        assert worst_row_error(linear(x), x.double() @ values.T) < 1e-2


@pytest.mark.parametrize("kind", [NVFP4, MXFP4], ids=str)
def test_fp4_sums_are_exact_on_both_sides_of_what_16_bits_hold(cpu_target, kind):
    """Codes of 6 and -6, and values from too small to saturate a 16-bit sum to sure to."""
    codes = torch.where(torch.rand(64, 64) < torch.linspace(0, 1, 64)[:, None], 7, 15).byte()
    one = 0x38 if kind is NVFP4 else 127
    scales = torch.full((64, 64 // kind.group_size), one, dtype=torch.uint8).view(kind.scale_type)
    weight = moefuse.QuantizedWeight(codes, scales, element="fp4", group_size=kind.group_size)
    sizes = torch.arange(35, 116).repeat(12)[:, None]
    signs = torch.where(torch.rand(len(sizes), 64) < torch.rand(len(sizes), 1), 1, -1)
    signs[:81], signs[81:162] = 1, -1
    x = (sizes * signs).float()
    x[:, 0] = 115  # so that rounding changes nothing
    linear = moefuse.Linear.from_quantized(weight)
    for batch in 1, 4, len(x):
        y = torch.cat([linear(each) for each in x.split(batch)])
        assert torch.equal(y, x @ small_float(codes, 2, 1).float().T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [FP8, MXFP4, ACT_ORDER], ids=str)
def test_a_token_has_the_same_bits_in_any_batch(cpu_target, kind, dtype):
    layer = Layer(kind, (3, 200, 136), "cpu", biased=True)
    inputs = layer.inputs(1100, 2, dtype)

    def run(tokens):
        x, weights, ids = (each[-tokens:] for each in inputs)
        return moefuse.fused_experts(x, layer.experts, weights, ids)

    whole = run(1100)
    if kind is not FP8:  # a value halfway between two steps of int8 may fall either way
        assert worst_row_error(whole, layer.expected(*inputs, int8_rule=kind.int8_rule)) < 1e-2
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
        rows = rounded_to_int8(x[ids == expert][:, matrix.order[expert]], ACT_ORDER.int8_rule)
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
