"""vLLM's own methods for dense layers, as it would choose them without the flag."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

from moefuse.checkpoints.errors import one_line
from moefuse.vllm_plugin.received import Slot
from moefuse.vllm_plugin.stored import Source
from moefuse.vllm_plugin.support import unsupported


def make_config(source: Source, hf_config: Any) -> tuple[Any, str | None]:
    """The config that vLLM would make on this machine, or else why it would make none."""
    if source.fields is None:
        return None, "it does not find the quantization config"
    try:
        claims = (
            get_quantization_config(name).override_quantization_method(
                source.fields, None, hf_config
            )
            for name in QUANTIZATION_METHODS
        )
        name = next(filter(None, claims), source.fields["quant_method"])
        current_platform.verify_quantization(name)
        config = get_quantization_config(name).from_config(copy.deepcopy(source.fields))
        capability = current_platform.get_device_capability()
        if capability is not None and capability.to_int() < config.get_min_capability():
            return None, f"{name} needs a newer GPU"
        config.maybe_update_config(source.model, hf_config=hf_config, revision=source.revision)
    except Exception as error:  # vLLM has no one way of saying no
        return None, _reason(error)
    return config, None


def linear_method(
    config: Any,
    layer: nn.Module,
    prefix: str,
    dtype: torch.dtype,
    quantized: bool,
    instead: Callable[[str], Any],
) -> Any:
    """vLLM's method if it takes the layer; otherwise the one that `instead` gives for the reason.

    `quantized` says that the layer's tensors are known to be.
    """
    if dtype not in config.get_supported_act_dtypes():
        return instead(f"{config.get_name()} does not take {dtype}")
    try:
        method = config.get_quant_method(layer, prefix)
    except Exception as error:  # vLLM has no one way of saying no
        return instead(_reason(error))
    if method is None or isinstance(method, (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)):
        return instead("its config calls it unquantized") if quantized else method

    def create_weights(layer: Any, *arguments: Any, **options: Any) -> None:
        """Only here does a method learn the layer's shape, and look for a kernel."""
        del method.create_weights
        before = vars(layer) | {"_parameters": dict(layer._parameters)}
        try:
            method.create_weights(layer, *arguments, **options)
        except Exception as error:
            vars(layer).clear()
            vars(layer).update(before, quant_method=instead(_reason(error)))
            layer.quant_method.create_weights(layer, *arguments, **options)
        else:
            layer.register_parameter("g_idx", Slot.calling(_in_order_only(prefix), torch.int32))

    # Not in a wrapper, because vLLM tells methods apart by their classes.
    method.create_weights = create_weights
    return method


def _reason(error: Exception) -> str:
    return one_line(error) or type(error).__name__


def _in_order_only(prefix: str) -> Callable[..., None]:
    def check(slot: Slot, groups: Tensor, *shard: Any) -> None:
        if (groups.diff() < 0).any():
            raise unsupported(
                f"the shuffled {prefix}.g_idx in one of vLLM's own layers, which would ignore it",
                "set desc_act to true in config.json",
            )

    return check
