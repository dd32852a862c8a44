"""The core's arithmetic."""

import itertools

import pytest
import torch
from torch.nn import functional

import moefuse
from moefuse.backends.cpu import core
from moefuse.layers import packing
from tests.support.cases import (
    INT8_ACTIVATION_KINDS,
    KINDS,
    MXFP4,
    NVFP4,
    Kind,
    Layer,
    random_weight,
    rounded_to_int8,
    worst_row_error,
)


@pytest.mark.parametrize("kind", INT8_ACTIVATION_KINDS, ids=str)
def test_int8_activations_lose_only_their_rounding(cpu_target, kind):
    weight, values = random_weight(kind, (75, 328), "cpu")
    linear, x = moefuse.Linear.from_quantized(weight), torch.randn(60, 328)
    x[:30] *= torch.where(torch.rand(30, 328) < torch.linspace(0, 0.6, 30)[:, None], 200, 1)
    expected = rounded_to_int8(x, kind.int8_rule) @ values.T
    assert worst_row_error(linear(x), expected) < 1e-6


OUTLIER_CHANNELS = {
    "scattered": [5, 70, 71, 200, 333, 511],
    "one-in-each-block": range(3, 512, 64),
    "eight-together": range(64, 72),
    "twenty-together": range(100, 120),
}


@pytest.mark.parametrize("channels", OUTLIER_CHANNELS)
@pytest.mark.parametrize("place", ["input", "hidden"])
def test_outlier_channels_cost_int8_activations_under_3_percent(cpu_target, channels, place):
    """Their weights are as much smaller, so the other channels carry the result."""
    for size in 10, 30, 100, 1e4:
        gains = torch.ones(512).index_fill(0, torch.tensor(OUTLIER_CHANNELS[channels]), size)
        x, (gate, up, down) = torch.randn(16, 512), torch.randn(3, 1, 512, 512) / 22
        if place == "input":
            x, gate, up = x * gains, gate / gains, up / gains
        else:
            up, down = up * gains[:, None], down / gains
        experts = moefuse.Experts.from_dense(gate, up, down, quantize="int8-g128")
        gate, up, down = (each[0].double() for each in experts.dequantize())
        expected = (functional.silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T
        y = moefuse.FusedMoE(moefuse.Routing(1), experts)(x, torch.zeros(16, 1))
        assert (y - expected).norm() < 0.03 * expected.norm(), size


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(("element", "top"), [("int4", 15), ("int8", 255)])
def test_the_largest_products_do_not_overflow(cpu_target, element, top, tokens):
    ends = torch.tensor(list(itertools.product([0, top], repeat=2)), dtype=torch.uint8)
    codes, zeros = ends[:, :1].expand(4, 256), ends[:, 1:]
    weight = moefuse.QuantizedWeight(
        codes, torch.ones(4, 1), element=element, group_size=None, zeros=zeros
    )
    linear = moefuse.Linear.from_quantized(weight)
    for value in 120.0, -120.0:
        expected = 256 * value * (codes[:, 0].float() - zeros[:, 0])
        assert torch.equal(linear(torch.full((tokens, 256), value)), expected.expand(tokens, 4))


@pytest.mark.parametrize("group_size", [32, 64])
@pytest.mark.parametrize(
    ("element", "low", "high"), [("int4", 0, 15), ("int8", 0, 255), ("int8", 96, 159)]
)
def test_sums_are_exact_on_both_sides_of_what_16_bits_hold(
    cpu_target, element, low, high, group_size
):
    """Extreme codes, and values from too small to saturate or wrap a 16-bit sum to sure to."""
    codes = torch.where(torch.rand(64, 64) < torch.linspace(0, 1, 64)[:, None], high, low)
    scales = torch.ones(64, 64 // group_size)
    weight = moefuse.QuantizedWeight(codes.byte(), scales, element=element, group_size=group_size)
    sizes = torch.arange(40, 121).repeat(12)[:, None]
    signs = torch.where(torch.rand(len(sizes), 64) < torch.rand(len(sizes), 1), 1, -1)
    signs[:81], signs[81:162] = 1, -1
    x = sizes * signs
    x[:, ::32] = 120  # so that rounding changes nothing
    expected = x @ (codes - (8 if element == "int4" else 128)).T
    linear = moefuse.Linear.from_quantized(weight)
    for batch in 1, 4, 8, len(x):
        assert torch.equal(
            torch.cat([linear(each) for each in x.float().split(batch)]), expected.float()
        )


@pytest.mark.parametrize("activation_dtype", ["int8", "float"])
@pytest.mark.parametrize(
    "kind", [*KINDS[2:5], Kind("int8", 64), NVFP4, MXFP4, Kind("bfloat16")], ids=str
)
def test_a_token_has_the_same_bits_in_any_batch(cpu_target, kind, activation_dtype):
    layer = Layer(kind, (2, 200, 136), "cpu", activation_dtype=activation_dtype)
    inputs = layer.inputs(1100, 2, torch.float32)
    inputs[0].mul_(torch.where(torch.rand(1100, 200) < 0.02, 50, 1))  # outliers

    def run(tokens):
        x, weights, ids = (each[-tokens:] for each in inputs)
        return moefuse.fused_experts(x, layer.experts, weights, ids)

    whole = run(1100)
    for tokens in *range(1, 14), 65:
        assert torch.equal(run(tokens), whole[-tokens:])


@pytest.mark.parametrize("kind", [each for each in INT8_ACTIVATION_KINDS if each != MXFP4], ids=str)
def test_amx_gives_the_bits_of_avx512(force_backend, kind):
    """Except for MXFP4, whose groups it joins. `.ci/arm` checks it without the hardware."""

    def run(backend):
        force_backend(backend)
        torch.manual_seed(0)
        layer = Layer(kind, (2, 328, 136), "cpu", biased=True)
        x, weights, ids = layer.inputs(130, 2, torch.float32)
        x.mul_(torch.where(torch.rand_like(x) < 0.02, 50, 1))  # outliers
        counts = *range(1, 20), 33, 48, 64, 130
        return [moefuse.fused_experts(x[:n], layer.experts, weights[:n], ids[:n]) for n in counts]

    assert torch.equal(torch.cat(run("amx")), torch.cat(run("avx512-vnni")))


@pytest.mark.parametrize("group_size", [32, 128, None])
@pytest.mark.parametrize("activation_dtype", ["int8", "float"])
def test_int8_codes_that_fit_six_bits_take_six(cpu_target, group_size, activation_dtype):
    codes = torch.randint(-32, 32, (75, 328), dtype=torch.int8)
    codes[0], codes[1] = 31, -32  # with the first token, the largest sums
    scales = torch.rand(75, -(-328 // (group_size or 328))).half()

    def pack(last_code):
        codes[-1, -1] = last_code
        weight = moefuse.QuantizedWeight(codes, scales, element="int8", group_size=group_size)
        linear = moefuse.Linear.from_quantized(weight, activation_dtype=activation_dtype)
        assert torch.equal(packing.unpack(linear._packed()).codes[0, 0], weight.codes)
        return linear

    narrow, wide = pack(31), pack(32)
    assert narrow._data.nbytes < 0.8 * wide._data.nbytes == 0.8 * pack(-33)._data.nbytes
    for tokens in *range(1, 18), 30:
        x = torch.randn(tokens, 328)
        x[:, 3::37] *= 100
        x[0] = -1
        assert torch.equal(narrow(x)[:, :-1], wide(x)[:, :-1])


@pytest.mark.parametrize("rows", [1, 1001])
def test_the_read_that_sets_the_floor_reads_every_word(cpu_target, rows):
    words = torch.randint(1 << 31, (rows, 64), dtype=torch.int32)
    kernels = core._core.kernels_named(cpu_target.name)
    assert kernels.sum_words(words) == words.sum().item() % 2**32
