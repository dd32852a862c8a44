"""Today's families, laid out as they are published, give what `moefuse.load` gives."""

import shutil

import pytest
import torch
import vllm
from transformers import AutoConfig, AutoModelForImageTextToText
from vllm.platforms import current_platform

from tests.real_vllm.engine import (
    AUTO_ROUND,
    DENSE,
    FUSED,
    UNFUSED,
    check_close_to_load,
    check_same_as_load,
    methods,
    quantized,
    served_copy,
    started,
)
from tests.support import stored_formats
from tests.support.checkpoint_files import change_config, change_tensors
from tests.support.models import save_random_model

pytestmark = pytest.mark.filterwarnings("ignore:only the language model is loaded")
each_scheme = pytest.mark.parametrize("scheme", [None, "int4"])
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
QWEN3_5 = {
    "num_experts": 8,
    "head_dim": 64,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": _ROPE | {"mrope_interleaved": True, "mrope_section": [3, 3, 2]},
}
GEMMA_4 = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "final_logit_softcapping": 30.0,
}
VISION = {
    "qwen3_5_moe": {"depth": 1, "num_heads": 2, "out_hidden_size": 128},
    "gemma4": {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2},
}


def save_multimodal_model(folder, family, text_family, **changes):
    text = save_random_model(folder.with_name("text"), text_family, **changes)
    vision = VISION[family] | {"hidden_size": 32, "intermediate_size": 32}
    config = AutoConfig.for_model(family, text_config=text.config.to_dict(), vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.bfloat16().save_pretrained(folder)


def check(folder, scheme, experts, **options):
    folder = folder if scheme is None else quantized(folder, folder.with_name(scheme), scheme)
    with started(folder, **options) as llm:
        found = llm.apply_model(methods)[0]
        assert found["routed_experts"] == experts
        assert scheme is None or found["qkv_proj"] == DENSE
        check_same_as_load(llm, folder)


@pytest.fixture
def qwen3_5(tmp_path, monkeypatch):
    current_platform.import_kernels()
    lent = torch.ops._C.chunk_gated_delta_rule_cpu
    count = len(lent.default._schema.arguments)

    def delta_rule(*arguments):
        """An official release passes options, all unset, that the CPU build's operator lacks."""
        assert all(each is None for each in arguments[count:])
        return lent(*arguments[:count])

    monkeypatch.setattr(torch.ops._C, "chunk_gated_delta_rule_cpu", delta_rule)
    save_multimodal_model(tmp_path / "floats", "qwen3_5_moe", "qwen3_5_moe_text", **QWEN3_5)
    return tmp_path / "floats"


def check_qwen3_5(folder, floats, packed):
    """On a CPU, vLLM's delta net does not take float32."""
    with started(folder, dtype="bfloat16", language_model_only=True) as llm:
        found = llm.apply_model(methods)[0]
        assert found["routed_experts"] == FUSED
        assert all(found[kind] == DENSE for kind in packed)
        check_close_to_load(llm, folder, floats)


def test_qwen3_5(qwen3_5):
    check_qwen3_5(qwen3_5, qwen3_5, [])


def test_qwen3_5_in_int4(qwen3_5, tmp_path):
    folder = quantized(qwen3_5, tmp_path / "int4", "int4")
    check_qwen3_5(folder, qwen3_5, ["in_proj_qkvz", "qkv_proj", "lm_head"])


@pytest.mark.skipif(vllm.__version_tuple__[:2] < (0, 35), reason="no such router loads there")
@pytest.mark.filterwarnings("ignore:.*has no packed form")
def test_qwen3_5_with_a_router_from_auto_round(qwen3_5, tmp_path):
    """vLLM lets this router be quantized only if the config has that quantizer's name."""

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("mlp.gate.weight")]:
            parts, _ = stored_formats.gptq(*tensors.pop(name).shape, symmetric=True)
            tensors.update(stored_formats.named(name.removesuffix(".weight"), parts))

    change_tensors(folder := shutil.copytree(qwen3_5, tmp_path / "rounded"), pack)
    change_config(folder, lambda config: config.update(quantization_config=AUTO_ROUND))
    check_qwen3_5(folder, qwen3_5, ["gate"])


@each_scheme
def test_gemma_4(tmp_path, scheme):
    save_multimodal_model(tmp_path / "floats", "gemma4", "gemma4_text", **GEMMA_4)
    check(tmp_path / "floats", scheme, UNFUSED, language_model_only=True)


@each_scheme
def test_glm_4(tmp_path, scheme):
    settings = {"head_dim": 32, "attention_bias": True, "use_qk_norm": True}
    save_random_model(tmp_path / "floats", "glm4_moe", **settings)
    check(tmp_path / "floats", scheme, FUSED)


def test_gpt_oss(tmp_path):
    check(served_copy("mxfp4_gpt_oss", tmp_path), None, FUSED)
