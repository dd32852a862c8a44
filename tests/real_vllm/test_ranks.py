"""vLLM's own worker processes, by tensor and by expert."""

import pytest

import moefuse
from tests.real_vllm.engine import (
    DENSE,
    check_same_as_load,
    check_same_as_stock,
    methods,
    quantized_model,
    served_copy,
    started,
)

each_split = pytest.mark.parametrize("by_expert", [False, True], ids=["tensor", "expert"])


def held(model):
    """How many experts this rank has of its first MoE layer, and how wide."""
    experts = next(each for each in model.modules() if isinstance(each, moefuse.Experts))
    return tuple(experts.dequantize()[1].shape[:2])


@pytest.mark.parametrize(
    ("source", "by_expert", "parts"),
    [
        ("awq_mixtral_g32_sharded", False, [(4, 128), (4, 128)]),
        ("awq_mixtral_g32_sharded", True, [(2, 256), (2, 256)]),
        # Shared experts, and three groups of 64. vLLM cuts the dense layer's five in half.
        ("awq_deepseek_v2_g64", False, [(8, 128), (8, 64)]),
        ("awq_deepseek_v2_g64", True, [(4, 192), (4, 192)]),
        ("gptq_mixtral_4b_actorder", False, [(4, 256), (4, 128)]),
        # Biases, and a loader that makes the cut itself.
        ("mxfp4_gpt_oss", False, [(8, 96), (8, 64)]),
    ],
)
def test_two_ranks(tmp_path, source, by_expert, parts):
    folder = served_copy(source, tmp_path)
    with started(folder, tensor_parallel_size=2, enable_expert_parallel=by_expert) as llm:
        assert llm.apply_model(held) == parts
        check_same_as_load(llm, folder)


@each_split
def test_more_ranks_than_groups_or_heads(tmp_path, by_expert):
    """Also an odd number of experts, and a packed head that vLLM pads."""
    sizes = {"num_key_value_heads": 1, "num_experts": 5, "moe_intermediate_size": 32}
    folder = quantized_model(tmp_path, "qwen3_moe", "int4", **sizes)
    with started(folder, tensor_parallel_size=2, enable_expert_parallel=by_expert) as llm:
        check_same_as_load(llm, folder)


@each_split
def test_what_quantize_writes_for_gpt_oss(tmp_path, by_expert):
    folder = quantized_model(tmp_path, "gpt_oss", "int4", head_dim=32)
    with started(folder, tensor_parallel_size=2, enable_expert_parallel=by_expert) as llm:
        check_same_as_load(llm, folder)


def test_mamba_with_one_group_for_both_ranks(tmp_path):
    """The model puts a loader of its own on in_proj, by which both ranks take that group."""
    folder = quantized_model(tmp_path, "granitemoehybrid", "int4", mamba_n_groups=1)
    with started(folder, tensor_parallel_size=2) as llm:
        assert [each["in_proj"] for each in llm.apply_model(methods)] == 2 * [DENSE]
        check_same_as_load(llm, folder)


def test_a_model_that_vllm_takes_from_transformers(tmp_path):
    """From vLLM 0.35 on, Qwen2-MoE is one. vLLM alters the classes, so this comes last."""
    folder = served_copy("gptq_qwen2_moe_4b", tmp_path)
    model = moefuse.load(folder, device="cpu", activation_dtype="float")
    with started(folder, tensor_parallel_size=2, model_impl="transformers") as llm:
        check_same_as_stock(llm, model)
