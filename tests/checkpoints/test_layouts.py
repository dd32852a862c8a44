"""Each layout on disk gives the values that its writer meant, or an error that names the tensor."""

import re
from functools import partial

import pytest
import torch

import moefuse
from moefuse import backends, formats
from tests.support import stored_formats as stored
from tests.support.layout_cases import (
    FLOAT4,
    INT4,
    LAYOUTS,
    SHAPE,
    V2,
    constant,
)
from tests.support.stored_formats import (
    AWQ,
    FP8,
    GPTQ,
    MODELOPT,
    compressed,
    named,
    open_weights,
    words,
)


def read(folder, parts, scheme, shape=SHAPE):
    weights = open_weights(folder, named("m", parts), scheme)
    weight = weights.matrix("m", shape, torch.device("cpu"))
    weights.check_all_read([])
    return weight


def values_of(folder, parts, scheme, shape=SHAPE):
    return formats.dequantize(read(folder, parts, scheme, shape))


@pytest.fixture(params=["core", "pytorch"])
def unpacker(request, monkeypatch):
    """A GPU unpacks with PyTorch."""
    if request.param == "pytorch":
        monkeypatch.setattr(backends, "unpacker", lambda device: None)


@pytest.mark.parametrize(("write", "scheme", "element"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_its_values_and_stays_packed(tmp_path, unpacker, write, scheme, element):
    parts, values = write(*SHAPE)
    weight = read(tmp_path, parts, scheme)
    assert formats.format_of(weight).element == element
    torch.testing.assert_close(formats.dequantize(weight), values, rtol=2e-7, atol=0)


def test_a_zero_point_of_zero_does_not_wrap(tmp_path):
    parts = constant(3, [0], [0.5], stored.awq_words)
    assert values_of(tmp_path, parts, AWQ, (8, 32)).unique().tolist() == [1.5]


@pytest.mark.parametrize("junk", [7, 8, None])
def test_symmetric_gptq_ignores_its_stored_zero_points(tmp_path, junk):
    parts = constant(11, [junk or 0], [1.0])
    if junk is None:
        del parts["qzeros"]
    assert values_of(tmp_path, parts, GPTQ | {"sym": True}, (8, 32)).unique().tolist() == [3]


def test_each_group_has_its_own_zero_point(tmp_path):
    values = values_of(tmp_path, constant(7, [0, 5, 10, 15], [1.0] * 4), GPTQ | V2, (8, 128))
    assert values[0].tolist() == [7] * 32 + [2] * 32 + [-3] * 32 + [-8] * 32


@pytest.mark.parametrize(
    ("writer", "word"), [("gptqmodel:7.7.0", 0x4444443F), ("gptqmodel:8.0.0", 0x4444444F)]
)
def test_a_v1_zero_point_of_zero_is_read_as_its_writer_stored_it(tmp_path, writer, word):
    parts = constant(5, [0], [1.0]) | {"qzeros": torch.tensor([[word]], dtype=torch.int32)}
    values = values_of(tmp_path, parts, GPTQ | {"meta": {"quantizer": [writer]}}, (8, 32))
    assert values[:, 0].tolist() == [5, 0, 0, 0, 0, 0, 0, 0]


def test_compressed_tensors_divides_by_the_global_scale_and_modelopt_multiplies(tmp_path):
    ones = torch.full((8, 8), 0x22, dtype=torch.uint8)
    scale = {"weight_scale": torch.ones(8, 1).to(torch.float8_e4m3fn)}
    divided = scale | {"weight_packed": ones, "weight_global_scale": torch.tensor([448.0])}
    multiplied = scale | {"weight": ones, "weight_scale_2": torch.tensor(448.0)}
    assert values_of(tmp_path, divided, compressed(FLOAT4), (8, 16))[0, 0] == 1 / 448
    assert values_of(tmp_path, multiplied, MODELOPT, (8, 16))[0, 0] == 448


def test_a_shuffled_g_idx_is_obeyed_whatever_the_config_says(tmp_path, unpacker, cpu_kernels):
    parts = {
        "qweight": words(torch.full((8, 256), 9)).T,
        "scales": torch.tensor([[1.0], [10.0]]).half().expand(-1, 8),
        "g_idx": torch.arange(256, dtype=torch.int32) % 2,
    }
    scheme = GPTQ | {"sym": True, "group_size": 128, "desc_act": False}
    weight = read(tmp_path, parts, scheme, (8, 256))
    linear = moefuse.Linear.from_quantized(weight, activation_dtype="float")
    assert linear(torch.eye(256))[:, 0].tolist() == [1, 10] * 128


def test_a_g_idx_that_its_writer_never_filled_in_means_no_reordering(tmp_path):
    parts, values = stored.packed(*SHAPE)
    parts["weight_g_idx"] = torch.full((320,), -1, dtype=torch.int32)
    assert torch.equal(values_of(tmp_path, parts, compressed(INT4 | {"actorder": "group"})), values)


def first_is(value):
    def change(tensor):
        changed = (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).clone()
        changed[(0,) * changed.ndim] = value
        return changed.view(tensor.dtype)

    return change


def halved(axis):
    return lambda tensor: tensor.narrow(axis, 0, tensor.shape[axis] // 2)


MISSING = None
DAMAGE = [
    ("gptq-act-order", "g_idx", MISSING, "is missing"),
    ("gptq-act-order", "g_idx", first_is(3), "must lie in 0..2"),
    ("gptq-act-order", "g_idx", torch.zeros_like, "128 inputs to each group"),
    ("gptq-4-bits-symmetric-v1", "qweight", MISSING, "is missing"),
    ("gptq-4-bits-symmetric-v1", "qweight", halved(0), "must have the shape"),
    ("gptq-4-bits-symmetric-v1", "scales", first_is(torch.nan), "finite"),
    ("compressed-act-order", "weight_g_idx", MISSING, "is missing"),
    ("compressed-act-order", "weight_g_idx", first_is(-1), "must lie in"),
    ("compressed-4-bits-symmetric", "weight_packed", halved(1), "must have the shape"),
    ("compressed-4-bits-symmetric", "weight_scale", halved(1), "fits no scheme"),
    ("compressed-4-bits-zeros", "weight_zero_point", MISSING, "is missing"),
    ("fp8-blocks", "weight_scale_inv", MISSING, "is missing"),
    ("fp8-blocks", "weight_scale_inv", torch.t, "must have the shape [2, 3]"),
    ("fp8-blocks", "weight_scale_inv", first_is(torch.inf), "finite"),
    ("fp8-blocks", "weight", first_is(0x7F), "NaN"),
    ("fp8-blocks", "weight", lambda it: it.float().to(torch.float8_e5m2), "F8_E5M2"),
    ("fp8-exponents", "scale", first_is(0xFF), "finite"),
    ("compressed-mxfp4", "weight_scale", first_is(0xFF), "finite"),
    ("compressed-nvfp4", "weight_scale", first_is(0x7F), "finite"),
    ("compressed-nvfp4", "weight_global_scale", MISSING, "is missing"),
    ("compressed-nvfp4", "weight_global_scale", first_is(0), "finite"),
    ("compressed-nvfp4", "weight_global_scale", first_is(torch.inf), "finite"),
    ("modelopt-nvfp4", "weight_scale_2", MISSING, "is missing"),
    ("modelopt-nvfp4", "weight_scale_2", first_is(torch.nan), "finite"),
]


@pytest.mark.parametrize(("layout", "part", "change", "message"), DAMAGE)
def test_a_damaged_tensor_is_named(tmp_path, layout, part, change, message):
    write, scheme, _ = LAYOUTS[layout]
    parts, _ = write(*SHAPE)
    original = parts.pop(part)
    if change is not MISSING:
        parts[part] = change(original)
    with pytest.raises(moefuse.CheckpointError, match=rf"^m\.{part} .*{re.escape(message)}"):
        read(tmp_path, parts, scheme)


@pytest.mark.parametrize(
    ("write", "scheme", "extra"),
    [
        (stored.floats, FP8, "weight_scale_inv"),
        (stored.fp8, FP8, "weight_zero_point"),
        (partial(stored.nvfp4, modelopt=True), MODELOPT, "pre_quant_scale"),
    ],
)
def test_a_scale_that_would_go_unused_is_named(tmp_path, write, scheme, extra):
    with pytest.raises(moefuse.CheckpointError, match=f"no use for m.{extra}"):
        read(tmp_path, write(*SHAPE)[0] | {extra: torch.ones(2, 3)}, scheme)


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ({"quant_method": "quark"}, "quark"),
        (MODELOPT | {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (GPTQ | {"bits": 3, "meta": {"quantizer": ["gptqmodel:2.2.0"]}}, "3-bit GPTQ"),
        (
            compressed(
                INT4,
                transform_config={"config_groups": {"R4": {"apply": [{"location": "input"}]}}},
            ),
            "transform at run time",
        ),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, scheme, name):
    with pytest.raises(moefuse.CheckpointError, match=f"{name}.*not supported"):
        read(tmp_path, stored.gptq(*SHAPE)[0], scheme)


def five_bit_weight(folder, signed):
    parts = {"weight_packed": words(signed + 16, 5)}
    parts["weight_scale"] = torch.full((len(signed), signed.shape[1] // 32), 0.5)
    scheme = compressed({"num_bits": 5, "group_size": 32, "symmetric": True})
    weights = open_weights(folder, named("up", parts), scheme)
    return weights.matrix("up", tuple(signed.shape), torch.device("cpu"))


def test_four_bit_codes_less_a_zero_point_are_read_from_five_bits(tmp_path):
    signed = torch.randint(16, (16, 96)) - torch.arange(16)[:, None]
    signed[0, :32], signed[15, :32], signed[7, :32] = 15, -15, 0
    weight = five_bit_weight(tmp_path, signed)
    assert weight.element == "int4"
    assert torch.equal(formats.dequantize(weight), signed / 2)


@pytest.mark.parametrize("ends", [(-8, 8), (-16, -16)])
def test_five_bit_codes_that_need_five_bits_are_refused(tmp_path, ends):
    with pytest.raises(moefuse.CheckpointError, match=r"up\.weight_packed holds 5-bit codes"):
        five_bit_weight(tmp_path, torch.tensor(ends).repeat(4, 32))
