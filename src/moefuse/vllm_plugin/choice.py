"""Whose method runs each layer: ours for experts, and for dense ones that vLLM cannot run."""

import importlib.metadata
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

from moefuse import backends
from moefuse.checkpoints import Checkpoint, config, layouts
from moefuse.checkpoints.errors import one_line
from moefuse.checkpoints.quantization import Quantization
from moefuse.layers.placement import choose_device, choose_dtype
from moefuse.spec import check_choice
from moefuse.vllm_plugin import log, stock, support
from moefuse.vllm_plugin.experts import MoefuseExpertsMethod
from moefuse.vllm_plugin.linear import MoefuseLinearMethod

# vLLM rewrites a config's quant_method to the name of its own class.
_WRITERS = {"gpt_oss_mxfp4": "mxfp4", "deepseek_v4_fp8": "fp8", "modelopt_mixed": "modelopt"}
# GPTQModel spells Mixtral's blocks as transformers 5 does, which vLLM's Mixtral does not know.
_RENAMINGS = {"mixtral": {".mlp.": ".block_sparse_moe."}}
_EXPERT = re.compile(r"\.experts\.\d+\.")


class Choice:
    def __init__(
        self, model: str, revision: str | None, hf_config: Any, fields: dict[str, Any] | None
    ) -> None:
        """`fields` are the quantization config as vLLM has it, which a user may have overridden."""
        checkpoint = Checkpoint(model, None if Path(model).is_dir() else revision)
        if checkpoint.adapter is not None:
            raise ValueError(
                f"{model} has a PEFT adapter beside its weights, which vLLM would not apply; "
                "move it to a folder of its own, and name that in --lora-modules"
            )
        self._quantization = _quantization(checkpoint, fields)
        self._renamings = _RENAMINGS.get(hf_config.model_type, {})
        self._is_quantized = {} if self._quantization is None else _dense_modules(checkpoint)
        self.stock, self._why_not_stock = None, "it does not find the quantization config"
        if fields is not None:
            try:
                self.stock = stock.make_config(fields, model, revision, hf_config)
            except Exception as error:  # vLLM has no one way of saying no
                self._why_not_stock = one_line(error)

    def rename(self, mapper: Any) -> None:
        """`mapper` gives vLLM's names for those in the checkpoint."""
        self._is_quantized |= mapper.apply_dict(self._is_quantized)
        if self.stock is not None:
            self.stock.apply_vllm_mapper(mapper)

    def weight_mapper(self) -> Any:
        """In place of vLLM's own, which drops every g_idx."""
        return WeightsMapper(orig_to_new_substr=self._renamings)

    def method(self, layer: nn.Module, prefix: str, fused: Mapping[str, Sequence[str]]) -> Any:
        """`fused` has the stored modules behind each of vLLM's fused ones, such as qkv_proj."""
        if self.stock is not None:
            self.stock.packed_modules_mapping = fused
        if isinstance(layer, RoutedExperts):
            engine = get_current_vllm_config()
            support.check_lora(engine.lora_config, prefix)
            return MoefuseExpertsMethod(layer, self._quantization, _device(engine), engine)
        if isinstance(layer, (LinearBase, ParallelLMHead)):
            parent, dot, name = prefix.rpartition(".")
            modules = [f"{parent}{dot}{each}" for each in fused.get(name, [name])]
            return self._dense_method(layer, prefix, modules)
        return None if self.stock is None else self.stock.get_quant_method(layer, prefix)

    def _dense_method(self, layer: nn.Module, prefix: str, modules: list[str]) -> Any:
        """The tensors decide, where they can be found by name: skip lists are often incomplete."""
        engine, is_head = get_current_vllm_config(), isinstance(layer, ParallelLMHead)
        device = _device(engine)
        stored = {self._is_quantized.get(f"{module}.weight") for module in modules}
        if self._quantization is None or stored == {False} or (is_head and stored == {None}):
            return None if is_head else UnquantizedLinearMethod()
        ours = MoefuseLinearMethod(modules, self._quantization, device)
        if _takes_all_dense_layers(engine, device):
            return ours

        def instead(reason: str) -> MoefuseLinearMethod:
            kind = prefix.rpartition(".")[2]
            log().info_once("moefuse runs %s, for which vLLM has no method: %s", kind, reason)
            return ours

        if self.stock is None:
            return instead(self._why_not_stock)
        if stored == {True, False}:
            return instead("only some of its matrices are quantized")
        dtype, quantized = engine.model_config.dtype, True in stored
        return stock.linear_method(self.stock, layer, prefix, dtype, quantized, instead)


def _quantization(checkpoint: Checkpoint, fields: dict[str, Any] | None) -> Quantization | None:
    if fields is None:
        return checkpoint.quantization
    method = fields.get("quant_method", "")
    given = {"quantization_config": fields | {"quant_method": _WRITERS.get(method, method)}}
    return config.parse(config.find_fields(checkpoint.folder, given) or {})


def _dense_modules(checkpoint: Checkpoint) -> dict[str, bool]:
    """Whether each is quantized, under the name of its weight, which is what vLLM can rename."""
    index, found = checkpoint.index(str), {}
    for name in index:
        module, _, part = name.rpartition(".")
        if part in layouts.CODE_PARTS and not _EXPERT.search(name):
            found[f"{module}.weight"] = index[name].dtype not in layouts.FLOAT_TYPES
    return found


def _takes_all_dense_layers(engine: Any, device: torch.device) -> bool:
    """On a CPU, vLLM's methods accept layers and then call kernels that only some CPUs have."""
    options = engine.additional_config if isinstance(engine.additional_config, dict) else {}
    chosen = options.get("moefuse_dense", "all" if device.type == "cpu" else "fallback")
    check_choice("moefuse_dense", chosen, ("all", "fallback"))
    return chosen == "all"


def _device(engine: Any) -> torch.device:
    """This rank's, once it is known that our kernels can run as the engine is set up."""
    support.check_features(engine)
    device = choose_device(engine.device_config.device)
    choose_dtype(engine.model_config.dtype, device)
    backend = backends.select(device)
    if isinstance(engine.additional_config, dict):
        # A compiled graph names the packed layout, and this is in the key of vLLM's cache of them.
        version = importlib.metadata.version("moefuse")
        engine.additional_config["_moefuse_kernels"] = f"{version} {backend.name}"
    log().info_once("moefuse runs on %s", backend.description)
    return device
