"""Which activations a checkpoint asks for, and which it gets."""

import warnings

import pytest
import torch

import moefuse
from moefuse.checkpoints import config
from moefuse.loading.loader import describe_kernels
from tests.support import stored_formats as stored
from tests.support.engines import greedy_answer
from tests.support.layout_cases import FLOAT8, INT4, INT8_ROWS
from tests.support.models import relative_error
from tests.support.stored_experts import IDS, quantize_model, where


def groups(*pairs, **others):
    listed = {str(n): {"weights": w, "input_activations": a} for n, (w, a) in enumerate(pairs)}
    return {"quant_method": "compressed-tensors", "config_groups": listed, **others}


@pytest.mark.parametrize(
    ("fields", "element", "more"),
    [
        (stored.FP8, "fp8", False),
        (stored.AWQ, None, False),
        (groups((FLOAT8, FLOAT8)), "fp8", False),
        (groups((FLOAT8, None)), None, False),
        (groups((FLOAT8, FLOAT8), (FLOAT8, None)), None, True),
        (groups((FLOAT8, FLOAT8), (INT4, None)), "fp8", False),
        (groups((FLOAT8, FLOAT8), kv_cache_scheme=FLOAT8), "fp8", True),
        (groups((INT8_ROWS, INT8_ROWS)), "int8", False),
        (groups((INT4, FLOAT8)), None, True),
        (groups((INT4, FLOAT8), (FLOAT8, FLOAT8)), "fp8", True),
        (groups((INT4, FLOAT8), (INT8_ROWS, INT8_ROWS)), "int8", True),
        (stored.MODELOPT, None, True),
        (stored.MODELOPT | {"quant_algo": "FP8"}, "fp8", False),
        (stored.MODELOPT | {"quant_algo": "fp8_pb_wo"}, None, False),
    ],
)
def test_what_a_config_asks_for(fields, element, more):
    quantization = config.parse(fields)
    asked = quantization.activations
    assert (asked and asked.element, quantization.quantizes_more) == (element, more)
    assert asked is None or asked.optional


@pytest.fixture
def fp8_model(tmp_path):
    return tmp_path, quantize_model(tmp_path, "qwen3_moe", stored.FP8, where(("_proj", stored.fp8)))


def test_fp8_on_the_reference_is_used_only_when_named(fp8_model, force_backend):
    force_backend("reference")
    folder, logits = fp8_model
    with pytest.warns(UserWarning, match="asks for quantized activations.* float32 activations"):
        floats = moefuse.load(folder, device="cpu")
    assert relative_error(floats(IDS).logits, logits) < 1e-4
    with warnings.catch_warnings(action="error", category=UserWarning):
        rounded = moefuse.load(folder, device="cpu", activation_dtype="fp8")
        moefuse.load(folder, device="cpu", activation_dtype="float")
    assert "fp8 activations" in describe_kernels(rounded)
    errors = (rounded(IDS).logits - logits).norm(dim=-1) / logits.norm(dim=-1)
    assert 0.01 < errors.median() < 0.12


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:the checkpoint asks for quantized activations")
@pytest.mark.parametrize(
    ("options", "shown", "limit"),
    [
        ({}, "bfloat16 or fp8", 0.03),  # so few tokens keep 16 bits
        ({"activation_dtype": "float"}, "bfloat16", 0.03),
        ({"activation_dtype": "fp8"}, "fp8", 0.12),
        ({"batch_invariant": True}, "fp8", 0.12),
    ],
    ids=str,
)
def test_an_fp8_checkpoint_on_hopper(fp8_model, force_backend, options, shown, limit):
    force_backend("hopper")
    folder, logits = fp8_model
    model = moefuse.load(folder, device="cuda", dtype=torch.bfloat16, **options)
    assert f"Hopper, {shown} activations" in describe_kernels(model)
    errors = (model(IDS.cuda()).logits.cpu() - logits).norm(dim=-1) / logits.norm(dim=-1)
    assert errors.median() < limit
    with warnings.catch_warnings(action="error", category=UserWarning):  # as a lesser runner gives
        assert len(greedy_answer(model, IDS[0, :8].tolist(), 4)) == 4


@pytest.mark.gpu
def test_a_model_in_fp8_moves_to_a_cpu_and_back(fp8_model):
    folder, logits = fp8_model
    model = moefuse.load(folder, device="cuda", dtype=torch.bfloat16, activation_dtype="fp8")
    before = model(IDS.cuda()).logits
    with pytest.warns(UserWarning, match="float activations on cpu.*'fp8' is not offered"):
        model.cpu()
    assert ((model(IDS).logits - logits).norm(dim=-1) / logits.norm(dim=-1)).median() < 0.03
    assert torch.equal(model.cuda()(IDS.cuda()).logits, before)
