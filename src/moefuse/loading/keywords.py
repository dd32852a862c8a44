"""What to pass to `load` in place of the keywords that people know from `from_pretrained`."""

from collections.abc import Iterable

_QUANTIZE = "pass quantize='int4' or 'int8'; a quantized checkpoint needs nothing"
_SPLIT = "pass tensor_parallel_size, under torchrun"
_INSTEAD = {
    "device_map": f"pass device='cuda' or 'cpu', or nothing. For several GPUs, {_SPLIT}",
    "torch_dtype": "pass dtype",
    "use_auth_token": "pass token",
    "use_flash_attention_2": "leave it out, or pass attn_implementation",
    "trust_remote_code": "leave it out, as moefuse never runs a checkpoint's own code",
    "gguf_file": "moefuse reads safetensors checkpoints only",
    "force_download": "run `hf download --force-download` first",
    "proxies": "set HTTPS_PROXY",
    "config": "change config.json in a copy of the folder",
    "generation_config": "pass it to `generate`, or set model.generation_config",
    "variant": "name the weights file as transformers_weights in config.json",
    **dict.fromkeys(("load_in_4bit", "load_in_8bit", "quantization_config"), _QUANTIZE),
    **dict.fromkeys(("tp_plan", "tp_size", "device_mesh", "distributed_config"), _SPLIT),
    **dict.fromkeys(("adapter_name", "adapter_kwargs"), "pass adapter, a folder or a hub id"),
    **dict.fromkeys(
        ("max_memory", "offload_folder", "offload_state_dict", "offload_buffers"),
        "experts that do not fit the GPU stay in host memory; pass gpu_memory to set a lower limit",
    ),
    **dict.fromkeys(
        ("low_cpu_mem_usage", "use_safetensors", "weights_only", "resume_download"),
        "leave it out, as moefuse always loads that way",
    ),
    **dict.fromkeys(
        ("experts_implementation", "use_kernels"), "leave it out, as moefuse has its own kernels"
    ),
}


def refuse(keywords: Iterable[str]) -> None:
    problems = [
        f"{name!r}: {_INSTEAD[name]}" if name in _INSTEAD else repr(name) for name in keywords
    ]
    if problems:
        raise TypeError(f"moefuse.load takes no {'. Nor '.join(problems)}")
