"""`vllm serve MODEL --quantization moefuse`. No other part of moefuse imports vLLM."""

from typing import Any

NAME = "moefuse"


def register() -> None:
    """The entry point. vLLM calls it in every process, whether or not the user asked for us."""
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from moefuse.vllm_plugin.config import MoefuseConfig
    except ImportError as error:  # raised, it would stop those who do not use the flag too
        log().warning("--quantization %s does not work with this release: %s", NAME, error)
    else:
        register_quantization_config(NAME)(MoefuseConfig)


def log() -> Any:
    """vLLM shows only the loggers under its own name."""
    from vllm.logger import init_logger

    return init_logger(f"vllm.plugins.{NAME}")
