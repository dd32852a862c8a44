"""Finds the launcher for a call's weights and types."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from moefuse import backends
from moefuse.backends.gpu.base import Chosen, GpuBackend, Unrouted
from moefuse.backends.gpu.hopper import driver, sources
from moefuse.backends.gpu.hopper.launchers import (
    DenseLauncher,
    LayerLauncher,
    RouteLauncher,
    address,
)
from moefuse.backends.interface import Bank, Packed
from moefuse.formats import ActivationFormat, Format
from moefuse.spec import Routing


def _dtype(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.dtype


def _aligned(values: Any) -> Any:
    """The router reads logits and its bias 16 bytes at a time."""
    return values.clone() if values is not None and values.data_ptr() % 16 else values


# These take a record's fields as a tuple, which is much quicker to build and to hash on each call.


@functools.cache
def _route_launcher(rule: tuple[Any, ...], index: int) -> RouteLauncher:
    return RouteLauncher(sources.Rule(*rule), driver.device(index))


@functools.cache
def _dense_launcher(gemm: tuple[Any, ...], index: int) -> DenseLauncher:
    return DenseLauncher(sources.Gemm(*gemm), driver.device(index))


@functools.cache
def _layer_launcher(layer: sources.Layer, experts: int, index: int) -> LayerLauncher:
    return LayerLauncher(layer, experts, driver.device(index))


def _find_launcher(bank: Bank, call: tuple[Any, ...]) -> LayerLauncher:
    token_type, map_type, kind, *fields = call
    gate_up, down = (
        sources.Gemm(weight.layout, token_type, _dtype(weight.bias))
        for weight in (bank.gate_up, bank.down)
    )
    reordered = bank.gate_up.order is not None
    layer = sources.Layer(gate_up, down, bank.activation, kind(*fields), map_type, reordered)
    if gate_up.layout.activations != down.layout.activations:  # optional, and suits only one
        layer = layer.with_floats()
    return _layer_launcher(layer, bank.down.count, bank.down.data.get_device())


class HopperBackend(GpuBackend):
    name = "hopper"
    description = "CUDA for Hopper"

    def __init__(self) -> None:
        # A bank is found by its identity, which saves describing it again on each call.
        self._known: weakref.WeakKeyDictionary[Bank, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def activation_elements(self, device: torch.device) -> tuple[str, ...]:
        return "fp8", "int8", "float"

    def choose_activations(
        self, format: Format, wanted: ActivationFormat | None
    ) -> ActivationFormat:
        # 4-bit weights are faster with 16-bit activations at every token count.
        if wanted and wanted.optional and wanted.element == format.element and wanted.suits(format):
            return wanted
        return super().choose_activations(format, wanted)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        rule = routing, logits.shape[1], logits.dtype, bias is not None
        return _route_launcher(rule, logits.get_device())(_aligned(logits), _aligned(bias))

    def experts(
        self,
        x: Tensor,
        bank: Bank,
        weights: Tensor,
        ids: Tensor,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        # Only a float16 layer that mixes formats needs float32 results, which Triton can write.
        run = super().experts if out.dtype == x.dtype else backends.named("triton").experts
        run(x, bank, weights, ids, expert_map, out)

    def _layer(
        self,
        x: Tensor,
        bank: Bank,
        choices: Chosen | Unrouted,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        kind: tuple[Any, ...]
        if isinstance(choices, Unrouted):
            source, weights = _aligned(choices.logits), _aligned(choices.bias)
            (tokens, pitch), scale = source.shape, choices.routing.routed_scale
            kind = sources.Rule, choices.routing, choices.experts, source.dtype, weights is not None
            kind += choices.shared, pitch - choices.experts
        else:
            source, weights = choices.ids, choices.weights
            (tokens, top_k), scale = source.shape, 1
            kind = sources.Given, top_k, source.dtype, weights.dtype
        call = x.dtype, _dtype(expert_map), *kind
        try:
            launcher = self._known[bank][call]
        except KeyError:
            launcher = self._known.setdefault(bank, {})[call] = _find_launcher(bank, call)
        mapped = 0 if expert_map is None else expert_map.shape[0]
        pointers = source.data_ptr(), address(weights), address(expert_map)
        launcher(x, out, (*pointers, scale, mapped, launcher.experts, tokens), bank)

    def products(self, x: Tensor, weight: Packed, ids: Tensor, out: Tensor) -> None:
        # Only a gate that is unlike its up needs this, and the Triton kernels read the same layout.
        backends.named("triton").products(x, weight, ids, out)

    def _linear(self, x: Tensor, weight: Packed, out: Tensor) -> None:
        gemm = weight.layout, x.dtype, _dtype(weight.bias)
        _dense_launcher(gemm, x.get_device())(x, out, weight)
