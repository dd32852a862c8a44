"""A config as its makers spell it gives the logits of the same model in transformers' spelling."""

import pytest
import torch
from transformers import AutoConfig

import moefuse
from tests.support.checkpoint_files import change_config, change_tensors
from tests.support.models import relative_error, save_random_model, tiny_config

pytestmark = pytest.mark.usefixtures("cpu_kernels")

IDS = torch.arange(3, 93, 3)[None]
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_MIMO = _EXPERTS | {"n_routed_experts": 4, "head_dim": 32, "v_head_dim": 32}
_GEMMA = _EXPERTS | {"num_experts": 4, "top_k_experts": 2, "enable_moe_block": True}
_GEMMA |= {"head_dim": 32, "global_head_dim": 64, "hidden_size_per_layer_input": 0}


def rope(theta, share):
    return {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": share}


# A family, its settings as transformers spells them, and what a published file has instead.
SPELLINGS = {
    "kimi-k2": ("deepseek_v3", {}, {"model_type": "kimi_k2"}),
    "deepseek-v4-fp8": ("deepseek_v4", {}, {"model_type": "deepseek_ref"}),
    "qwen4": (
        "qwen4_exp_text",
        {"indexer_budget": 8, "indexer_compress_ratio": 4},
        {"model_type": "qwen4_moe_text", "indexer_budget": 8}
        | {"layer_types": ["linear_attention", "indexed_attention"]},
    ),
    "whole-number": ("deepseek_v3", {"routed_scaling_factor": 2.0}, {"routed_scaling_factor": 2}),
    "whole-numbers-in-a-list": (
        "nemotron_h",
        {"time_step_limit": [0.0, 1e9]},
        {"time_step_limit": [0, 10**9]},
    ),
    "epsilon": ("qwen3_moe", {"rms_norm_eps": 0.1}, {"layernorm_epsilon": 0.1}),
    "minimax-m2": (
        "minimax_m2",
        {"rope_parameters": rope(100.0, 0.5)},
        {"rope_theta": 100, "rotary_dim": 16},
    ),
    "mimo-v2": (
        "mimo_v2_flash",
        _MIMO
        | {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
        | {"mlp_layer_types": ["sparse", "dense"]}
        | {
            "rope_parameters": {
                "full_attention": rope(500.0, 0.5),
                "sliding_attention": rope(50.0, 0.5),
            }
        },
        _MIMO
        | {"sliding_window": 6, "sliding_window_size": 6, "hybrid_layer_pattern": [1, 0]}
        | {"moe_layer_freq": [1, 0], "scoring_func": "sigmoid"}
        | {"rope_theta": 500, "swa_rope_theta": 50, "partial_rotary_factor": 0.5},
    ),
}


def assert_same_logits(folder, stock, **options):
    model = moefuse.load(folder, device="cpu", **options)
    assert relative_error(model(IDS).logits, stock(IDS).logits) < 1e-5
    return model


@pytest.mark.parametrize(("family", "usual", "published"), SPELLINGS.values(), ids=SPELLINGS)
def test_a_published_spelling_is_followed(tmp_path, family, usual, published):
    def respell(config):
        for key in usual:
            del config[key]
        config.update(published)

    stock = save_random_model(tmp_path, family, **usual)
    change_config(tmp_path, respell)
    assert_same_logits(tmp_path, stock)


def test_nemotron_does_not_clamp_its_time_steps_as_in_training(tmp_path):
    stock = save_random_model(tmp_path, "nemotron_h")
    change_config(tmp_path, lambda config: config.update(time_step_min=5.0))
    assert_same_logits(tmp_path, stock)


def test_what_training_left_behind_does_not_reach_decoding(tmp_path):
    stock = save_random_model(tmp_path, "qwen3_moe")
    change_config(tmp_path, lambda it: it.update(use_cache=False, output_router_logits=True))
    config = assert_same_logits(tmp_path, stock).config
    assert (config.use_cache, config.output_router_logits) == (True, False)


@pytest.mark.parametrize(
    "fields",
    [
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"quant_method": None},
        {"quant_method": "awq", "bits": 4, "group_size": 128},
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"bits": 8}},
    ],
    ids=["merged", "emptied", "decoded", "cache-only"],
)
def test_float_weights_load_whatever_a_quantizer_left_in_the_config(tmp_path, fields):
    stock = save_random_model(tmp_path, "qwen3_moe")
    expected = moefuse.load(tmp_path, device="cpu", quantize="int8")(IDS).logits
    change_config(tmp_path, lambda config: config.update(quantization_config=fields))
    scale = {"model.layers.0.self_attn.v_scale": torch.ones(1)}
    change_tensors(tmp_path, lambda tensors: tensors.update(scale))
    assert_same_logits(tmp_path, stock)
    assert torch.equal(moefuse.load(tmp_path, device="cpu", quantize="int8")(IDS).logits, expected)


def test_gemmas_experts_load_from_under_moe(tmp_path):
    def one_by_one(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            layer, _, stack = name.partition(".experts.")
            kinds = stack.removesuffix("_proj").split("_")
            for number, matrix in enumerate(tensors.pop(name)):
                for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                    tensors[f"{layer}.moe.experts.{number}.{kind}_proj.weight"] = part.clone()

    stock = save_random_model(tmp_path, "gemma4_text", **_GEMMA)
    change_tensors(tmp_path, one_by_one)
    assert_same_logits(tmp_path, stock)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("minimax_m2", "scoring_func", "softmax"),
        ("minimax_m2", "swiglu_limit", 5.0),
        ("minimax_m2", "routed_scaling_factor", 2.5),
        ("deepseek_v2", "norm_topk_prob", True),
        ("glm_moe_dsa", "indexer_rope_interleave", False),
        ("mimo_v2_flash", "scoring_func", "sqrtsoftplus"),
        ("mixtral", "swiglu_alpha", 1.7),
        ("mixtral", "attn_logit_softcapping", 30.0),
        ("qwen3_moe", "rotary_dim", 32),
        ("qwen3_moe", "partial_rotary_factor", 0.5),
        ("llama", "logits_scaling", 8.0),
    ],
)
def test_a_setting_that_transformers_would_ignore_is_refused(tmp_path, family, key, value):
    tiny_config(family).save_pretrained(tmp_path)
    change_config(tmp_path, lambda config: config.update({key: value}))
    with pytest.raises(moefuse.CheckpointError, match=f"sets {key} to .* as if it were"):
        moefuse.load(tmp_path, device="cpu")


def test_an_ignored_setting_that_asks_for_what_happens_anyway_is_accepted(tmp_path):
    stock = save_random_model(tmp_path, "qwen3_moe")
    idle = {"rotary_dim": 64, "partial_rotary_factor": 1, "scoring_func": "softmax"}
    idle |= {"routed_scaling_factor": 1, "swiglu_limit": 0, "clip_qkv": None, "layer_norm_eps": 1}
    change_config(tmp_path, lambda config: config.update(idle))
    assert_same_logits(tmp_path, stock)


def test_quantize_writes_the_model_type_that_transformers_knows(tmp_path, command):
    save_random_model(source := tmp_path / "source", "deepseek_v3")
    leftover = {"quant_method": "awq", "bits": 4, "group_size": 128}
    change_config(source, lambda it: it.update(model_type="kimi_k2", quantization_config=leftover))
    assert command("quantize", source, tmp_path / "out", "--device", "cpu")[0] == 0
    assert AutoConfig.from_pretrained(tmp_path / "out").model_type == "deepseek_v3"
