"""gpt-oss, Qwen3-Next and a few more of vLLM's models build their head without the config."""

import inspect
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from moefuse.vllm_plugin import NAME
from moefuse.vllm_plugin.support import unsupported

_LAYER = ParallelLMHead.__name__


def give_config_to_the_next() -> None:
    """Through vLLM's table of replaced layers. Once, since a draft model's head may follow."""
    if op_registry_oot.setdefault(_LAYER, _NextHead) is not _NextHead:
        raise unsupported(
            f"a quantized head while another plugin replaces {_LAYER}",
            "leave that plugin out of VLLM_PLUGINS",
        )


class _NextHead(ParallelLMHead):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        del op_registry_oot[_LAYER]
        self.__class__ = ParallelLMHead  # vLLM tells layers apart by their exact classes
        given = inspect.signature(ParallelLMHead.__init__).bind(self, *arguments, **options)
        engine = get_current_vllm_config()  # another one, if ours failed before its head
        if given.arguments.get("quant_config") is None and engine.model_config.quantization == NAME:
            given.arguments["quant_config"] = engine.quant_config
        ParallelLMHead.__init__(*given.args, **given.kwargs)
