"""What the plugin refuses, before any weight is read."""

import itertools
from typing import Any

from moefuse.checkpoints.spellings import GATED

# These map the files. Another loader's tensors would all be in memory until they are packed.
_LOAD_FORMATS = ("auto", "hf", "safetensors")


def unsupported(what: str, way_out: str = "leave the flag out") -> ValueError:
    return ValueError(f"--quantization moefuse does not support {what}; {way_out}")


def check_features(config: Any) -> None:
    """`config` is a VllmConfig."""
    parallel, load, offload = config.parallel_config, config.load_config, config.offload_config
    if parallel.data_parallel_size > 1:
        raise unsupported(
            "data parallelism", "use --tensor-parallel-size, or start a server for each copy"
        )
    if parallel.enable_eplb:
        raise unsupported("expert load balancing", "leave out --enable-eplb")
    if parallel.prefill_context_parallel_size > 1:
        raise unsupported("prefill context parallelism", "use --tensor-parallel-size")
    if load.load_format not in _LOAD_FORMATS:
        raise unsupported(f"--load-format {load.load_format}", "leave that option out")
    if load.safetensors_load_strategy == "eager":
        raise unsupported("--safetensors-load-strategy eager", "use prefetch")
    if load.model_loader_extra_config.get("enable_multithread_load"):
        raise unsupported("enable_multithread_load", "use --safetensors-load-strategy prefetch")
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise unsupported("offloading weights to the CPU", "use more GPUs")
    if config.model_config.quantization_config is not None:
        raise unsupported("--quantization-config", "write a checkpoint with `moefuse quantize`")


def check_lora(lora: Any, experts: str) -> None:
    """`lora` is a LoRAConfig or None, and `experts` the name of a layer's experts."""
    if lora is None:
        return
    # An adapter may name the experts' projections in place of the experts.
    names = {experts, experts.rpartition(".")[2], *itertools.chain(*GATED)}
    if lora.target_modules is None or names.intersection(lora.target_modules):
        raise unsupported(
            "LoRA on experts",
            "keep it to attention, as in --lora-target-modules qkv_proj o_proj, or merge it",
        )
