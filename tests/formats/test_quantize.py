import math

import pytest
import torch

import moefuse
from moefuse import backends, formats
from tests.conftest import CPU_BACKENDS

SCHEMES = ["int4-g32", "int4-g64", "int4-g128-sym", "int4-row", "int8-g64", "int8-row-sym"]


@pytest.fixture(params=["reference", *CPU_BACKENDS])
def quantize(request, force_backend):
    force_backend(request.param)
    backend = backends.named(request.param)
    return lambda weight, scheme: backend.quantize(weight, formats.parse_scheme(scheme))


def group_errors(weight, quantized, emphasis=0):
    squares = weight.double().square()
    misses = (formats.dequantize(quantized).double() - weight.double()).square()
    groups = zip(
        *(each.split(quantized.group_size or 9999, -1) for each in (misses, squares)), strict=True
    )
    if emphasis:
        groups = ((miss * (1 + emphasis * own / own.mean(-1, True)), own) for miss, own in groups)
    return torch.stack([miss.sum(-1) for miss, _ in groups], -1)


def on_grid(group, step, zero, top):
    return ((group / step + zero).round().clamp(0, top) - zero) * step


def grid_errors(group, step, zero, top):
    return (on_grid(group, step, zero, top) - group).square().sum(-1)


def plain_rounding(weight, scheme):
    """A grid from each group's least value to its greatest, in float64."""
    scheme = formats.parse_scheme(scheme)
    top, groups = 15 if scheme.element == "int4" else 255, []
    for group in weight.double().split(scheme.group_size or 9999, -1):
        low, high = group.amin(-1, True).clamp(max=0), group.amax(-1, True).clamp(min=0)
        step = group.abs().amax(-1, True) / (top // 2) if scheme.symmetric else (high - low) / top
        zero = top // 2 + 1 if scheme.symmetric else (-low / step).round()
        groups.append(on_grid(group, step, zero, top))
    return torch.cat(groups, -1)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_search_beats_plain_rounding(quantize, scheme, dtype):
    weight = (0.02 * torch.randn(2, 40, 300)).to(dtype)
    quantized, plain = quantize(weight, scheme), plain_rounding(weight, scheme)
    limit = 0.92 if scheme.startswith("int4") else 1.02
    assert group_errors(weight, quantized).sum() < limit * (plain - weight).square().sum()


def test_the_search_comes_close_to_an_exhaustive_one(quantize):
    weight = torch.randn(200, 64)
    spans = (weight.amax(-1, True) - weight.amin(-1, True)).double()
    tried = [
        grid_errors(weight.double(), spans * fraction / 15, zero, 15)
        for fraction in torch.linspace(0.6, 1.2, 150).tolist()
        for zero in range(4, 12)
    ]
    least = torch.stack(tried).amin(0).sum()
    assert group_errors(weight, quantize(weight, "int4-g64")).sum() < 1.02 * least


@pytest.mark.parametrize("scheme", ["int4-g128-sym", "int4-row-sym", "int4-g128", "int4-row"])
def test_the_search_keeps_the_large_weights_that_meet_large_inputs(quantize, scheme):
    """Clipped, they would all err in one direction, which a product adds up."""
    weight, x = torch.randn(400, 512), torch.randn(100, 512)
    weight[:, 7::64], x[:, 7::64] = 5 + 0.2 * torch.randn(400, 8), 10
    error = (x @ (formats.dequantize(quantize(weight, scheme)) - weight).T).norm()
    assert error < 1.1 * (x.double() @ (plain_rounding(weight, scheme) - weight).T).norm()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_native_rounding_is_that_of_the_definition(cpu_target, scheme):
    weight, scheme = torch.randn(3, 50, 333).transpose(0, 1), formats.parse_scheme(scheme)
    ours = backends.named(cpu_target.name).quantize(weight, scheme)
    defined = formats.quantize(weight, scheme)
    assert formats.format_of(ours) == formats.format_of(defined)
    # The two add up a group's error in different orders, which can turn a near tie.
    assert (formats.dequantize(ours) == formats.dequantize(defined)).float().mean() > 0.995
    errors = (group_errors(weight, each, scheme.emphasis) for each in (ours, defined))
    assert torch.allclose(*errors, rtol=1e-4)


def test_a_scheme_may_use_fewer_bits_than_its_element(cpu_target):
    weight, scheme = torch.randn(50, 256), formats.Scheme("int8", 128, True, used_bits=6)
    steps = weight.unflatten(1, (2, 128)).abs().amax(-1, keepdim=True).double() / 31
    plain = (
        (on_grid(weight.unflatten(1, (2, 128)), steps, 32, 63).flatten(1) - weight).square().sum()
    )
    for quantize in formats.quantize, backends.named(cpu_target.name).quantize:
        quantized = quantize(weight, scheme)
        assert [int(code) for code in quantized.codes.aminmax()] == [128 - 32, 128 + 31]
        assert group_errors(weight, quantized).sum() < 0.92 * plain


def test_values_that_lie_on_a_grid_are_kept(quantize):
    codes = torch.rand(30, 4, 64).argsort() % 16
    weight = ((codes - torch.randint(16, (30, 4, 1))) * 0.125).flatten(1)
    assert torch.equal(formats.dequantize(quantize(weight, "int4-g64")), weight)


def test_a_symmetric_grid_may_reach_8_steps_on_either_side(quantize):
    weight = (torch.rand(30, 64).argsort() % 16 - 8) * torch.tensor([0.25, -0.25]).repeat(15)[
        :, None
    ]
    assert torch.equal(formats.dequantize(quantize(weight, "int4-g64-sym")), weight)


@pytest.mark.parametrize("scheme", ["int4-g32", "int4-g32-sym", "int8-g32"])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 1e-30), (torch.float32, 1e30), (torch.float16, 1e-5)]
)
def test_extreme_and_one_sided_groups(quantize, scheme, dtype, size):
    rows = [torch.randn(64), torch.rand(64) + 1, -torch.rand(64) - 1, torch.ones(64)]
    weight = (torch.stack([*rows, torch.zeros(64)]) * size).to(dtype)
    errors = group_errors(weight, quantize(weight, scheme)).sum(-1)
    assert (errors <= 0.02 * weight.double().square().sum(-1)).all()


@pytest.mark.parametrize("poison", [math.nan, -math.nan, math.inf, -math.inf])
def test_a_weight_that_is_not_finite_is_refused(quantize, poison):
    weight = torch.randn(70, 100)
    weight[69, 99] = poison
    with pytest.raises(ValueError, match="NaN or infinity"):
        quantize(weight, "int4-g64")


def test_quantizing_leaves_its_input_alone(quantize):
    weight = torch.randn(8, 128)
    before = weight.clone()
    quantize(weight, "int4-g64")
    assert torch.equal(weight, before)


@pytest.mark.parametrize("name", ["int3", "int4-g48", "int4-sym", ""])
def test_an_unknown_scheme_is_refused(name):
    with pytest.raises(ValueError, match="-g32, -g64, -g128 or -row"):
        moefuse.Linear.from_dense(torch.randn(8, 128), quantize=name)
