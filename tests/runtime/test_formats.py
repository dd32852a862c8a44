"""Each kind of fused layer, from each kind of checkpoint, on each GPU backend."""

import itertools

import pytest

import moefuse
from moefuse.hf import planning
from tests.support import stored_formats as stored
from tests.support.engines import SMALL, answer, assert_as_stock, mixed_requests
from tests.support.stored_experts import quantized_twin, shuffled, where

FP4 = stored.compressed({"type": "float", "num_bits": 4})
FORMATS = {
    "awq": (stored.AWQ, stored.awq),
    "act-order": (stored.GPTQ | {"desc_act": True}, shuffled),
    "int8": (stored.compressed({"num_bits": 8}), stored.int8),
    "fp8": (stored.FP8, stored.fp8),
    "mxfp4": (FP4, stored.mxfp4),
    "nvfp4": (FP4, stored.nvfp4),
}
FAMILIES = "qwen3_5_moe_text", "gpt_oss", "glm4_moe_lite", "gemma4_text"
# Triton compiles for every size of matrix, so there each format meets one family.
CASES = [
    *itertools.product(["hopper"], FORMATS, FAMILIES),
    *zip(itertools.repeat("triton"), FORMATS, itertools.cycle(FAMILIES)),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "format", "family"), CASES)
def test_answers_are_those_of_the_float_twin(tmp_path, force_backend, backend, format, family):
    force_backend(backend)
    scheme, write = FORMATS[format]
    # As in published checkpoints, the delta net's two narrow projections stay floats.
    writers = where(("in_proj_a", None), ("in_proj_b", None), ("_bias", None), ("_proj", write))
    # As wide as the others, a shared expert runs among them.
    shared = {"shared_expert_intermediate_size": 64} if family == "qwen3_5_moe_text" else {}
    stock = quantized_twin(tmp_path, family, scheme, writers, **shared)
    model = moefuse.load(tmp_path, dtype="float16", activation_dtype="float")
    engine, requests = planning.serving_engine(model, SMALL), mixed_requests([90, 30, 1], 8)
    assert "fused" in engine.description
    assert_as_stock(stock, requests, answer(engine, requests))
