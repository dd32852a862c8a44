"""Every packed layout gives back what it was given, and rounding to codes is as good as defined."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import moefuse
from moefuse import backends, formats
from moefuse.backends import Layout
from moefuse.backends.gpu import layout as gpu_layout
from tests.support.cases import Layer, random_weight
from tests.support.strategies import floats, kinds, seeds, sizes, strides

stacks = st.tuples(st.integers(1, 3), st.integers(1, 2), sizes(150), sizes(600))


def stack_of(kind, shape):
    """[experts, parts, rows, columns], with its groups in order."""
    experts, parts, *matrix = shape
    weight = formats.sort_columns(random_weight(kind, (experts * parts, *matrix), "cpu")[0])[0]
    return formats.map_tensors(weight, lambda tensor: tensor.unflatten(0, (experts, parts)))


def assert_same_bits(first, second):
    assert formats.format_of(first) == formats.format_of(second)
    if isinstance(first, torch.Tensor):
        pairs = [(first, second)]
    else:
        names = "codes", "scales", "zeros", "global_scale"
        pairs = [(getattr(first, name), getattr(second, name)) for name in names]
    for one, other in (pair for pair in pairs if pair[0] is not None):
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[one.element_size()]
        assert torch.equal(one.view(bits), other.view(bits))


@pytest.mark.usefixtures("cpu_kernels")
@given(seeds, kinds, stacks, strides, st.booleans())
def test_the_cpu_layout_round_trips(seed, kind, shape, place, narrow):
    torch.manual_seed(seed)
    backend, weight = backends.named("portable"), stack_of(kind, shape)
    takes_six_bits = narrow and kind.element == "int8" and not kind.zeros
    if takes_six_bits:
        weight.codes.remainder_(64).add_(96)
    weight = formats.map_tensors(weight, place)
    layout = backend.narrowest(weight, Layout(backend.name, formats.format_of(weight), *shape[1:]))
    assert layout.stored_bits == 6 or not takes_six_bits
    assert_same_bits(backend.unpack(backend.pack(weight, layout), layout), weight)


@given(seeds, kinds, stacks, strides)
def test_the_gpu_layout_round_trips(seed, kind, shape, place):
    assume(kind.element != "float32")
    torch.manual_seed(seed)
    weight = formats.map_tensors(stack_of(kind, shape), place)
    layout = Layout("triton", formats.format_of(weight), *shape[1:])
    data = gpu_layout.pack(weight, layout)
    assert data.shape == (shape[0], gpu_layout.geometry(layout).expert_bytes)
    assert_same_bits(gpu_layout.unpack(data, layout), weight)


@pytest.mark.usefixtures("cpu_kernels")
@given(seeds, kinds, st.tuples(st.integers(1, 4), sizes(300), sizes(300)))
def test_experts_hold_the_values_that_they_were_given(seed, kind, shape):
    torch.manual_seed(seed)
    layer = Layer(kind, shape, "cpu")
    given_values = layer.gate, layer.up, layer.down
    for held, exact in zip(layer.experts.dequantize(), given_values, strict=True):
        torch.testing.assert_close(held.double(), exact, rtol=2**-23, atol=0)


schemes = st.from_regex(r"int[48]-(g32|g64|g128|row)(-sym)?", fullmatch=True)


@given(seeds, schemes, st.tuples(st.just(1), sizes(20), sizes(300)), floats, strides)
def test_quantizing_is_no_worse_than_an_even_grid(cpu_target, seed, scheme, shape, dtype, place):
    torch.manual_seed(seed)
    up = place(torch.randn(shape).to(dtype))
    _, held, _ = moefuse.Experts.from_dense(None, up, up.mT, quantize=scheme).dequantize()
    top = 15 if scheme.startswith("int4") else 255
    size = shape[2] if "row" in scheme else int(scheme.split("-")[1][1:])
    for values, rounded in zip(up.double().split(size, 2), held.split(size, 2), strict=True):
        # A grid that spans the largest value on both sides; its step is rounded up to 8 bits.
        steps = values.abs().amax(2) / (top // 2) * (1 + 2**-7) + 2**-24
        assert ((rounded - values).square().mean(2).sqrt() <= steps / 2).all()
