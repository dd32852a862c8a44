"""Whose method runs each layer: ours for experts, and for dense ones that vLLM cannot run."""

import dataclasses
import importlib.metadata
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

from moefuse import backends
from moefuse.checkpoints.layouts import FLOAT_TYPES
from moefuse.layers.placement import choose_device, choose_dtype
from moefuse.spec import check_choice
from moefuse.vllm_plugin import head, log, stock, support
from moefuse.vllm_plugin.experts import MoefuseExpertsMethod, one_by_one
from moefuse.vllm_plugin.linear import DequantizingLinearMethod, MoefuseLinearMethod
from moefuse.vllm_plugin.stored import Source, Stored, read_stored

# GPTQModel spells Mixtral's blocks as transformers 5 does, which vLLM's Mixtral does not know.
_RENAMINGS = {"mixtral": {".mlp.": ".block_sparse_moe."}}


class Choice:
    def __init__(self, source: Source, model_type: str, why_not_stock: str | None) -> None:
        """`why_not_stock` is given if vLLM has no config of its own for the checkpoint."""
        self._source, self._why_not_stock = source, why_not_stock
        self._renamings = _RENAMINGS.get(model_type, {})
        self._loads_only_stacks = model_type == "gpt_oss"
        self._experts = 0
        self._stored: Stored | None = None
        self._mappers: list[Any] = []  # those that the stored names have yet to go through

    def rename(self, mapper: Any) -> None:
        """`mapper` gives vLLM's names for those in the checkpoint."""
        self._mappers.append(mapper)

    def weight_mapper(self, mapper: Any) -> Any:
        """From vLLM's own, which drops every g_idx."""
        kept = {old: new for old, new in mapper.orig_to_new_suffix.items() if old != ".g_idx"}
        ours = WeightsMapper(orig_to_new_substr=self._renamings)
        if self._loads_only_stacks:
            ours |= one_by_one(self._experts)
        return dataclasses.replace(mapper, orig_to_new_suffix=kept) | ours

    def method(
        self, layer: nn.Module, prefix: str, fused: Mapping[str, Sequence[str]], own: Any
    ) -> Any:
        """`fused` has the stored modules behind each of vLLM's fused ones, such as qkv_proj.

        `own` is the config as it would answer without the flag.
        """
        engine = get_current_vllm_config()
        if isinstance(layer, RoutedExperts):
            support.check_lora(engine.lora_config, prefix)
            device, self._experts = _device(engine), layer.global_num_experts
            return MoefuseExpertsMethod(layer, self._read(engine).quantization, device, engine)
        if isinstance(layer, (LinearBase, ParallelLMHead)):
            parent, dot, name = prefix.rpartition(".")
            modules = [f"{parent}{dot}{each}" for each in fused.get(name, [name])]
            return self._dense_method(layer, prefix, modules, own)
        return None if self._why_not_stock else own.get_quant_method(layer, prefix)

    def _read(self, engine: Any) -> Stored:
        """Only while it builds a model does vLLM say where the files are to come from."""
        if self._stored is None:
            self._stored = read_stored(self._source, engine.load_config)
            asked = self._stored.quantization
            if _option(engine, "moefuse_activation_dtype", "auto", "float") == "float" and asked:
                self._stored.quantization = dataclasses.replace(asked, activations=None)
            if self._stored.types.get("lm_head.weight") not in (None, *FLOAT_TYPES):
                head.give_config_to_the_next()
        for mapper in self._mappers:
            self._stored.types |= mapper.apply_dict(self._stored.types)
        self._mappers.clear()
        return self._stored

    def _dense_method(self, layer: nn.Module, prefix: str, modules: list[str], own: Any) -> Any:
        """The tensors decide, where they can be found by name: skip lists are often incomplete."""
        engine, is_head = get_current_vllm_config(), isinstance(layer, ParallelLMHead)
        device, stored = _device(engine), self._read(engine)
        types = {stored.types.get(f"{module}.weight") for module in modules}
        quantized = {each and each not in FLOAT_TYPES for each in types}
        if stored.quantization is None or quantized == {False} or (is_head and types == {None}):
            return None if is_head else UnquantizedLinearMethod()
        kind, is_read = prefix.rpartition(".")[2], _is_read_directly(prefix)

        def ours(reason: str | None = None) -> MoefuseLinearMethod:
            if is_read:
                log().info_once("moefuse dequantizes %s, whose weight vLLM reads itself", kind)
                return DequantizingLinearMethod(modules, stored.quantization, device)
            if reason is not None:
                log().info_once("moefuse runs %s, for which vLLM has no method: %s", kind, reason)
            return MoefuseLinearMethod(modules, stored.quantization, device)

        # vLLM can read FP8 where its own method keeps it, and needs no kernel of its own for that.
        is_ours = types != {"F8_E4M3"} if is_read else _takes_all_dense_layers(engine, device)
        if is_ours:
            return ours()
        if self._why_not_stock:
            return ours(self._why_not_stock)
        if quantized == {True, False}:
            return ours("only some of its matrices are quantized")
        dtype = engine.model_config.dtype
        return stock.linear_method(own, layer, prefix, dtype, True in quantized, ours)


def _is_read_directly(prefix: str) -> bool:
    """Whether vLLM takes the layer's `weight` as it is, and would make nothing of a packed one.

    Nothing on a layer says so. `bf16_linear` builds the indexer's of DeepSeek-V3.2 and GLM-5, and
    would throw ours away for one that has no place for the scales.
    """
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return prefix.endswith(".wo_a") or "bf16_linear" in callers


def _option(engine: Any, name: str, default: str, other: str) -> str:
    options = engine.additional_config if isinstance(engine.additional_config, dict) else {}
    check_choice(name, chosen := options.get(name, default), tuple(sorted((default, other))))
    return chosen


def _takes_all_dense_layers(engine: Any, device: torch.device) -> bool:
    """On a CPU, vLLM's methods accept layers and then call kernels that only some CPUs have."""
    choices = ("all", "fallback") if device.type == "cpu" else ("fallback", "all")
    return _option(engine, "moefuse_dense", *choices) == "all"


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
