"""The core's arithmetic, and its checks on what Python hands it."""

import itertools

import pytest
import torch
from torch.nn import functional

import moefuse
from moefuse.backends.cpu import core, decoder
from moefuse.layers import packing
from moefuse.spec import Activation, Routing
from tests.cases import INT4, INTEGER_KINDS, KINDS, Kind, Layer, random_weight, worst_row_error


def rounded_to_int8(x, block):
    """Each block of columns on a grid of 127 steps to its largest magnitude."""
    blocks = functional.pad(x, (0, -x.shape[1] % block)).unflatten(1, (-1, block))
    largest = blocks.abs().amax(-1, keepdim=True)
    steps = (blocks * (torch.tensor(127.0) / largest)).round()
    return (steps.double() * largest / 127).flatten(1)[:, : x.shape[1]]


@pytest.mark.parametrize("kind", INTEGER_KINDS, ids=str)
def test_int8_activations_lose_only_their_rounding(cpu_target, kind):
    weight, values = random_weight(kind, (75, 328), "cpu")
    linear, x = moefuse.Linear.from_quantized(weight), torch.randn(60, 328)
    x[:, 5] *= 1000  # an outlier must coarsen no block but its own
    expected = rounded_to_int8(x, min(kind.group_size or 64, 64)) @ values.T
    assert worst_row_error(linear(x), expected) < 1e-6


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(("element", "top"), [("int4", 15), ("int8", 255)])
def test_the_largest_products_do_not_overflow(cpu_target, element, top, tokens):
    ends = torch.tensor(list(itertools.product([0, top], repeat=2)), dtype=torch.uint8)
    codes, zeros = ends[:, :1].expand(4, 256), ends[:, 1:]
    weight = moefuse.QuantizedWeight(
        codes, torch.ones(4, 1), element=element, group_size=None, zeros=zeros
    )
    linear = moefuse.Linear.from_quantized(weight)
    for value in 127.0, -127.0:
        expected = 256 * value * (codes[:, 0].float() - zeros[:, 0])
        assert torch.equal(linear(torch.full((tokens, 256), value)), expected.expand(tokens, 4))


@pytest.mark.parametrize("activation_dtype", ["int8", "float"])
@pytest.mark.parametrize("kind", [*KINDS[2:5], Kind("int8", 64), Kind("bfloat16")], ids=str)
def test_a_token_has_the_same_bits_in_any_batch(cpu_target, kind, activation_dtype):
    layer = Layer(kind, (2, 200, 136), "cpu", activation_dtype=activation_dtype)
    inputs = layer.inputs(1100, 2, torch.float32)

    def run(tokens):
        x, weights, ids = (each[-tokens:] for each in inputs)
        return moefuse.fused_experts(x, layer.experts, weights, ids)

    whole = run(1100)
    for tokens in *range(1, 14), 49:
        assert torch.equal(run(tokens), whole[-tokens:])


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
    for tokens in 1, 4, 30:
        x = torch.randn(tokens, 328)
        x[0] = -1
        assert torch.equal(narrow(x)[:, :-1], wide(x)[:, :-1])


def variants(value):
    """Wrong things to pass in place of `value`, each differing from it in one place."""
    yield from (None, "text", -1, 2**31 - 1, (), torch.empty(0))
    if isinstance(value, torch.Tensor):
        flat = value.flatten()
        yield from (flat[:-1], torch.cat([flat, flat]), value.to("meta"), value.double())
        yield from (value.to_sparse(), flat[:1].expand(value.shape), value.half(), value.long())
        if not value.is_floating_point() and value.dtype != torch.uint8:
            yield from (value - 2**30, value + 2**30, value.flip(-1))
    elif isinstance(value, tuple):
        yield value[:-1]
        for place, item in enumerate(value):
            yield from ((*value[:place], other, *value[place + 1 :]) for other in variants(item))


def refusals(function, arguments):
    """Makes every wrong call, any of which could crash the process, and counts those refused."""
    function(*arguments)
    refused = 0
    for place, argument in enumerate(arguments):
        for wrong in variants(argument):
            try:
                function(*arguments[:place], wrong, *arguments[place + 1 :])
            except (TypeError, ValueError, RuntimeError):
                refused += 1
    return refused


def test_no_argument_crashes_a_product():
    bank = Layer(INT4, (4, 144, 64), "cpu", biased=True).experts._packed()[0]
    kernels = core._core.kernels_named(bank.down.layout.backend)
    fields = core.native_bank(bank, torch.arange(4))
    routing, bias = core.native_routing(Routing(2)), torch.zeros(4)
    x, out, logits = torch.randn(3, 144), torch.empty(3, 144), torch.randn(3, 4)
    weights, ids = torch.ones(3, 2), torch.ones(3, 2, dtype=torch.int32)
    codes, zeros = (torch.zeros(3, width, dtype=torch.uint8) for width in (144, 2))
    scales, dense = torch.ones(3, 2, dtype=torch.bfloat16), packed(144, 144)
    layout = core._core.Layout(0, 128, 3, True, 1, 3, 144, False)
    data = torch.zeros(layout.expert_bytes, dtype=torch.uint8)
    calls = [
        (kernels.route, (logits, 4, routing, bias, weights, ids)),
        (kernels.experts, (x, fields, weights, ids, out)),
        (kernels.moe, (x, fields, logits, routing, bias, out)),
        (kernels.linear, (x, core.native_matrix(dense), out)),
        (kernels.round, (x, 144, 128, 4, (1.0,), codes, scales, zeros)),
        (layout.pack, (codes, scales, zeros, None, data)),
        (layout.unpack, (codes, scales, zeros, None, data)),
        (core._core.Layout, (0, 128, 3, True, 1, 3, 144, False)),
    ]
    for function, arguments in calls:
        assert refusals(function, arguments) > 4 * len(arguments)


def packed(rows, columns):
    return moefuse.Linear.from_dense(torch.randn(rows, columns), quantize="int4")._packed()


def test_no_argument_crashes_the_decoder():
    bank = Layer(INT4, (4, 32, 16), "cpu").experts._packed()[0]
    layer = decoder.Layer(
        torch.ones(32),
        [packed(32, 32), packed(16, 32), packed(16, 32), packed(32, 32)],
        (torch.ones(16), torch.ones(16)),
        torch.ones(32),
        decoder.Sparse(torch.randn(4, 32), Routing(2), torch.zeros(4), bank, torch.arange(4)),
        decoder.Dense(packed(48, 32), packed(48, 32), packed(32, 48), torch.ones(1, 32)),
    )
    widths = 32, 2, 1, 16
    kernels = core._core.kernels_named(bank.down.layout.backend)
    tensors = torch.ones(8), torch.ones(32), core.native_matrix(packed(10, 32))
    spans = torch.tensor([[0, 1], [0, 2], [0, 3]])
    tokens = torch.randn(3, 32), *[torch.arange(3)] * 3, spans, torch.arange(3), torch.empty(3, 10)

    def step(widths, layers, tensors, caches, tokens):
        scales = [1.0] * 6
        rule = core._core.DecoderRule(*widths, core.native_activation(Activation()), *scales)
        native = core._core.Decoder(kernels, rule, layers, *tensors)
        native.step(core._core.Cache(native, caches), *tokens)

    caches = (tuple(torch.zeros(2, 3, 1, 16)),)
    assert refusals(step, (widths, (decoder._layer(layer),), tensors, caches, tokens)) > 500
