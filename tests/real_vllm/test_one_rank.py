"""A real vLLM with the plugin gives what `moefuse.load` gives."""

import functools
import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from vllm.forward_context import set_forward_context
from vllm.lora.request import LoRARequest
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

import moefuse
from moefuse import CheckpointError
from tests.real_vllm.engine import (
    DEEPSEEK_ROUTING,
    DENSE,
    FUSED,
    UNFUSED,
    answers,
    centred,
    check_same_as_load,
    check_same_as_stock,
    error_from_the_quantizer,
    methods,
    prompts,
    quantized_model,
    served_copy,
    started,
)
from tests.support import stored_formats
from tests.support.checkpoint_files import (
    all_checkpoints,
    change_config,
    change_tensors,
    float32_limit,
)
from tests.support.models import relative_error, save_random_model

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint asks for quantized activations")
AS_ON_A_GPU = {"dtype": "bfloat16", "additional_config": {"moefuse_dense": "fallback"}}


def methods_of(llm):
    return llm.apply_model(methods)[0]


@pytest.mark.parametrize("source", all_checkpoints(), ids=lambda path: path.name)
def test_quantized_checkpoints(tmp_path, source):
    with started(folder := served_copy(source, tmp_path)) as llm:
        assert methods_of(llm)["routed_experts"] == FUSED
        assert error_from_the_quantizer(llm, source) < float32_limit(source)
        check_same_as_load(llm, folder)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss", "glm4_moe"])
def test_unquantized_families(tmp_path, family):
    stock = save_random_model(tmp_path, family, head_dim=32)
    with started(tmp_path) as llm:
        assert methods_of(llm)["routed_experts"] == FUSED
        check_same_as_stock(llm, stock)


def test_vllm_routes_by_a_rule_that_is_not_ours(tmp_path):
    """Against vLLM alone, whose Phi differs from that of transformers."""
    biases = {"attention_bias": True, "lm_head_bias": True}
    save_random_model(tmp_path, "phimoe", num_local_experts=4, **biases)
    change_config(tmp_path, lambda config: config.update(architectures=["PhiMoEForCausalLM"]))
    with started(tmp_path) as llm:
        assert methods_of(llm)["routed_experts"] == UNFUSED
        _, ours = answers(llm, prompts())
    with started(tmp_path, quantization=None) as llm:
        assert relative_error(ours, answers(llm, prompts())[1]) < 1e-4


@pytest.mark.filterwarnings("ignore:.*has no packed form")
def test_a_quantized_router_and_floats_among_quantized_matrices(tmp_path):
    def mix(tensors):
        for module in ("mlp.gate", "mlp.experts.1.down_proj", "self_attn.k_proj"):
            module = f"model.layers.0.{module}"
            if (router := tensors.pop(f"{module}.weight", None)) is not None:
                parts, _ = stored_formats.packed(*router.shape, 128, symmetric=False)
                tensors.update(stored_formats.named(module, parts))
                continue
            shape = tensors[f"{module}.weight_shape"].tolist()
            for name in [name for name in tensors if name.startswith(f"{module}.")]:
                del tensors[name]
            tensors[f"{module}.weight"] = (torch.randn(shape) / 16).bfloat16()

    change_tensors(folder := served_copy("ct_qwen3_moe_w4a16_asym", tmp_path), mix)
    with started(folder) as llm:
        assert methods_of(llm)["gate"] >= DENSE
        check_same_as_load(llm, folder)


def test_lora_on_packed_attention(tmp_path):
    folder, module = served_copy("awq_mixtral_g32_sharded", tmp_path), "layers.0.self_attn.o_proj"
    down, up = torch.randn(8, 128) / 12, torch.randn(128, 8) / 3
    names = (f"base_model.model.model.{module}.lora_{half}.weight" for half in "AB")
    save_file(dict(zip(names, (down, up), strict=True)), tmp_path / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    model = moefuse.load(folder, device="cpu", activation_dtype="float")
    model.model.get_submodule(module).register_forward_hook(
        lambda layer, inputs, output: output + inputs[0] @ down.T @ up.T
    )
    with started(folder, enable_lora=True, lora_target_modules=["o_proj"]) as llm:
        llm.generate = functools.partial(
            llm.generate, lora_request=LoRARequest("a", 1, str(tmp_path))
        )
        check_same_as_stock(llm, model)


@pytest.mark.parametrize(
    ("family", "mark"), [("qwen3_moe", '"num_bits": 5'), ("granitemoe", "transformers_weights")]
)
def test_what_quantize_does_for_transformers_sake(tmp_path, family, mark):
    folder = quantized_model(tmp_path, family, "int4")
    assert mark in (folder / "config.json").read_text()
    with started(folder) as llm:
        check_same_as_load(llm, folder)


@pytest.mark.parametrize("scheme", ["int4", "int8-g32-sym"])
def test_what_quantize_writes_for_gpt_oss(tmp_path, scheme):
    """vLLM's model reads only stacks of experts, and builds its head without the config."""
    folder = quantized_model(tmp_path, "gpt_oss", scheme, head_dim=32)
    with started(folder) as llm:
        assert (methods_of(llm)["lm_head"] == DENSE) == (scheme == "int4")
        assert llm.apply_model(lambda model: type(model.lm_head)) == [ParallelLMHead]
        check_same_as_load(llm, folder)
    assert not op_registry_oot


def test_another_plugins_head_is_not_displaced(tmp_path, monkeypatch):
    monkeypatch.setitem(op_registry_oot, "ParallelLMHead", ParallelLMHead)
    folder = quantized_model(tmp_path, "gpt_oss", "int4", head_dim=32)
    with pytest.raises(ValueError, match="another plugin replaces ParallelLMHead"), started(folder):
        pass


def test_packed_latent_attention_and_head(tmp_path):
    """vLLM recovers one of latent attention's matrices by running it on the identity."""
    sizes = {
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
    }
    folder = quantized_model(tmp_path, "deepseek_v3", "int4", **sizes | DEEPSEEK_ROUTING)
    with started(folder) as llm:
        found = methods_of(llm)
        assert found["kv_b_proj"] == found["fused_qkv_a_proj"] == found["lm_head"] == DENSE
        check_same_as_load(llm, folder)


def test_dense_layers_stay_with_vllm_where_it_has_a_method(tmp_path):
    save_random_model(tmp_path, "qwen3_moe")

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            values = tensors[name].float()
            scales = tensors[f"{name}_scale"] = values.abs().amax(1, keepdim=True) / 448
            tensors[name] = (values / scales).to(torch.float8_e4m3fn)

    change_tensors(tmp_path, pack)
    eight = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {"targets": ["Linear"], "weights": eight | {"strategy": "channel"}}
    group["input_activations"] = eight | {"strategy": "token", "dynamic": True}
    # No skip list, though the routers and the head are floats.
    scheme = stored_formats.compressed() | {"format": "float-quantized"}
    scheme["config_groups"] = {"group_0": group}
    change_config(tmp_path, lambda config: config.update(quantization_config=scheme))
    with started(tmp_path, **AS_ON_A_GPU) as llm:
        found = methods_of(llm)
        assert found["qkv_proj"] == found["down_proj"] == {"CompressedTensorsLinearMethod"}
        assert found["gate"] == {"UnquantizedLinearMethod"}
        assert found["routed_experts"] == FUSED
        first = answers(llm, prompts(), 1)[1][:, 0]
    # vLLM rounds each dense layer's input to FP8, by 3% on average, and there are six of them.
    ours = moefuse.load(tmp_path, device="cpu")(prompts()).logits[:, -1]
    assert relative_error(first, centred(ours)) < 0.15


@pytest.mark.parametrize(
    "source",
    ["gptq_mixtral_4b_actorder", "modelopt_qwen3_moe_nvfp4"],
    ids=["config-refused", "no-kernel"],
)
def test_dense_layers_fall_to_us_where_it_has_none(tmp_path, source):
    with started(served_copy(source, tmp_path), **AS_ON_A_GPU) as llm:
        assert methods_of(llm)["qkv_proj"] == DENSE
        assert error_from_the_quantizer(llm, source) < 0.03


def test_a_shuffled_order_is_never_ignored(tmp_path):
    folder = served_copy("gptq_mixtral_4b_actorder", tmp_path)
    change_config(folder, lambda config: config["quantization_config"].update(desc_act=False))
    with pytest.raises(ValueError, match=r"shuffled .*g_idx"), started(folder, **AS_ON_A_GPU):
        pass


def test_without_the_flag_nothing_is_ours(tmp_path):
    save_random_model(tmp_path, "mixtral")
    with started(tmp_path, quantization=None, dtype="bfloat16") as llm:
        assert not any("Moefuse" in name for each in methods_of(llm).values() for name in each)
        assert llm.llm_engine.vllm_config.quant_config is None
        assert not llm.llm_engine.vllm_config.additional_config


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("mlp.experts.3.up_proj.scales", r"layers\.0\.mlp\.experts\.3\.w3\.scales is missing"),
        ("mlp.experts.2.", r"layers\.0\.mlp\.experts\.2\.w1\.weight is missing"),
        ("self_attn.k_proj.", r"layers\.0\.self_attn\.k_proj is missing"),
    ],
)
def test_a_missing_tensor_is_named(tmp_path, name, message):
    def drop(tensors):
        for each in [each for each in tensors if each.startswith(f"model.layers.0.{name}")]:
            del tensors[each]

    change_tensors(folder := served_copy("gptq_qwen2_moe_4b", tmp_path), drop)
    with pytest.raises(CheckpointError, match=message), started(folder):
        pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_lora": True}, "LoRA on experts"),
        ({"load_format": "dummy"}, "--load-format dummy"),
        ({"cpu_offload_gb": 1}, "offloading"),
        ({"additional_config": {"moefuse_dense": True}}, "'all', 'fallback'"),
        ({"additional_config": {"moefuse_activation_dtype": "fp4"}}, "'auto', 'float'"),
    ],
)
def test_refusals(tmp_path, options, message):
    folder = served_copy("awq_mixtral_g32_sharded", tmp_path)
    with pytest.raises(ValueError, match=message), started(folder, **options):
        pass


def test_batch_invariance_reaches_our_layers(tmp_path, monkeypatch):
    def layouts(model):
        modules = list(model.modules())
        dense = [each._packed() for each in modules if isinstance(each, moefuse.Linear)]
        routed = [each._packed()[0].down for each in modules if isinstance(each, moefuse.Experts)]
        return [{each.layout.batch_invariant for each in kind} for kind in (dense, routed)]

    # For the plugin alone: vLLM's own invariant kernels need a GPU.
    envs = SimpleNamespace(VLLM_BATCH_INVARIANT=True)
    for module in "experts", "linear":
        monkeypatch.setattr(f"moefuse.vllm_plugin.{module}.envs", envs)
    with started(served_copy("awq_mixtral_g32_sharded", tmp_path)) as llm:
        assert llm.apply_model(layouts) == [[{True}, {True}]]
        assert error_from_the_quantizer(llm, "awq_mixtral_g32_sharded") < 1e-3


def test_rows_that_pad_a_batch_reach_no_expert(tmp_path):
    def outputs(model):
        layer = next(each for each in model.modules() if isinstance(each, RoutedExperts))
        x, logits = torch.randn(5, layer.hidden_size), torch.randn(5, layer.global_num_experts)
        weights, ids = model.model.layers[1].mlp.experts.router.select_experts(x, logits)
        with set_forward_context(None, config, is_padding=torch.arange(8) >= 3):
            return layer.forward_monolithic(x, logits), layer.moefuse.part(x, weights, ids)

    with started(served_copy("ct_deepseek_v3_w4a16_g32", tmp_path)) as llm:
        config = llm.llm_engine.vllm_config
        config.compilation_config.max_cudagraph_capture_size = 4
        ((too_long_for_a_graph, all_routed),) = llm.apply_model(outputs)
        config.compilation_config.max_cudagraph_capture_size = 5
        ((masked, as_vllm_routes),) = llm.apply_model(outputs)
    assert relative_error(too_long_for_a_graph, all_routed) < 1e-5
    assert relative_error(masked[:3], as_vllm_routes[:3]) < 1e-5
    assert as_vllm_routes[3:].all() and not masked[3:].any()
