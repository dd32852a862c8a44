"""Whether a release of vLLM has what the plugin uses. Its layers are private, and change often."""

import dis
import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

from moefuse.dependencies import _release
from moefuse.vllm_plugin import log
from moefuse.vllm_plugin.support import unsupported

OLDEST, NEWEST_TESTED = "0.32", "0.36"

_LAYERS = "vllm.model_executor.layers"
_MOE, _HEADS = f"{_LAYERS}.fused_moe", f"{_LAYERS}.vocab_parallel_embedding"
# What we read of vLLM's objects. The tests hold this to the plugin's source.
MEMBERS = {
    "vllm.envs": "VLLM_BATCH_INVARIANT VLLM_MOE_SKIP_PADDING VLLM_USE_MODELSCOPE",
    "vllm.config:VllmConfig": (
        "additional_config aux_output_config compilation_config device_config load_config "
        "lora_config model_config offload_config parallel_config quant_config"
    ),
    "vllm.config:AuxOutputConfig": "enable_return_routed_experts",
    "vllm.config:CompilationConfig": "max_cudagraph_capture_size static_forward_context",
    "vllm.config:DeviceConfig": "device",
    "vllm.config:LoadConfig": (
        "download_dir load_format model_loader_extra_config safetensors_load_strategy"
    ),
    "vllm.config:LoRAConfig": "target_modules",
    "vllm.config:ModelConfig": "dtype quantization quantization_config",
    "vllm.config:OffloadConfig": "prefetch uva",
    "vllm.config:ParallelConfig": "data_parallel_size enable_eplb prefill_context_parallel_size",
    "vllm.config:PrefetchOffloadConfig": "offload_group_size",
    "vllm.config:UVAOffloadConfig": "cpu_offload_gb",
    "vllm.forward_context:ForwardContext": "is_padding",
    "vllm.platforms.interface:Platform": "get_device_capability verify_quantization",
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader": "_prepare_weights",
    "vllm.model_executor.models.utils:WeightsMapper": (
        "apply_dict orig_to_new_regex orig_to_new_stacked orig_to_new_suffix"
    ),
    f"{_LAYERS}.quantization.base_config:QuantizationConfig": (
        "apply_vllm_mapper get_checkpoint_weight_mapper get_min_capability get_name "
        "get_quant_method get_supported_act_dtypes maybe_update_config packed_modules_mapping"
    ),
    f"{_LAYERS}.linear:QKVParallelLinear": (
        "num_kv_head_replicas output_size prefix tp_rank tp_size"
    ),
    f"{_HEADS}:ParallelLMHead": "org_vocab_size shard_indices",
    f"{_HEADS}:VocabParallelEmbeddingShardIndices": "org_vocab_end_index org_vocab_start_index",
    f"{_MOE}:FusedMoEConfig": (
        "has_bias has_hash_routing hidden_dim intermediate_size is_act_and_mul num_experts "
        "num_local_experts tp_rank tp_size"
    ),
    f"{_MOE}:FusedMoERouter": "bias_vl select_experts",
    f"{_MOE}:MoERunner": "router",
    f"{_MOE}.routed_experts:ExpertMapManager": "expert_map",
    f"{_MOE}.routed_experts:RoutedExperts": (
        "activation apply_router_weight_on_input custom_routing_function e_score_correction_bias "
        "expert_map expert_map_manager global_num_experts hidden_size layer_name moe_config "
        "num_expert_group params_dtype renormalize routed_scaling_factor scoring_func "
        "swiglu_alpha swiglu_beta swiglu_limit top_k topk_group use_grouped_topk"
    ),
}
SUBCLASSES = {
    "config:MoefuseConfig": f"{_LAYERS}.quantization.base_config:QuantizationConfig",
    "experts:MoefuseExpertsMethod": f"{_MOE}.fused_moe_method_base:FusedMoEMethodBase",
    "linear:MoefuseLinearMethod": f"{_LAYERS}.linear:LinearMethodBase",
}


def check(version: str) -> None:
    """A build from source may have no number."""
    release = _release(version)
    if release and release < _release(OLDEST):
        raise unsupported(f"vLLM {version}", f"install {OLDEST} or later")
    if problems := list(_problems()):
        raise unsupported(
            f"vLLM {version}, in which {', and '.join(problems)}",
            f"install a release from {OLDEST} to {NEWEST_TESTED}, or a newer moefuse",
        )
    if not release or release > _release(NEWEST_TESTED):
        log().warning_once(
            "moefuse is untested with vLLM %s, though it has all that moefuse uses. "
            "The newest tested release is %s.",
            version,
            NEWEST_TESTED,
        )


def _problems() -> Iterator[str]:
    try:
        importlib.import_module("moefuse.vllm_plugin.choice")  # and so all that we import
        owners = {path: pkgutil.resolve_name(path) for path in (*MEMBERS, *SUBCLASSES.values())}
    except (ImportError, AttributeError) as error:
        yield f"an import fails ({error})"
        return
    for path, names in MEMBERS.items():
        for name in sorted(set(names.split()) - _members(owners[path])):
            yield f"{owners[path].__name__} has no {name}"
    for ours, theirs in SUBCLASSES.items():
        yield from _mismatches(pkgutil.resolve_name(f"moefuse.vllm_plugin.{ours}"), owners[theirs])


def _members(owner: Any) -> set[str]:
    """Also those that only its instances have: its fields, and what its methods assign."""
    found = set(dir(owner))
    for each in getattr(owner, "__mro__", ()):
        found.update(inspect.get_annotations(each))
        for method in filter(inspect.isfunction, vars(each).values()):
            steps = dis.get_instructions(inspect.unwrap(method))
            found.update(step.argval for step in steps if step.opname == "STORE_ATTR")
    return found


def _mismatches(ours: type, base: type) -> Iterator[str]:
    for name in sorted(getattr(ours, "__abstractmethods__", ())):
        yield f"{base.__name__} needs a method {name}"
    for name, theirs in inspect.getmembers(base, inspect.isroutine):
        if not name.startswith("_") and (unknown := _not_taken(theirs, getattr(ours, name))):
            yield f"{base.__name__}.{name} is given {' and '.join(unknown)}"


def _not_taken(theirs: Any, ours: Any) -> list[str]:
    """The parameters that a caller has to give to their method, and that ours lacks."""
    taken = inspect.signature(ours).parameters
    has_keywords = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    return [
        name
        for name, each in inspect.signature(theirs).parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if name not in taken and not has_keywords
    ]
