"""Finds the launcher for a call's kind of layer."""

import functools
from typing import Any

from torch import Tensor

from moefuse.backends.gpu.base import Chosen, GpuBackend, Unrouted
from moefuse.backends.gpu.hopper import driver, sources
from moefuse.backends.gpu.hopper.launchers import (
    DenseLauncher,
    LayerLauncher,
    RouteLauncher,
    address,
)
from moefuse.backends.interface import Bank, Packed
from moefuse.spec import Activation, Routing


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
def _dense_launcher(product: tuple[Any, ...], index: int) -> DenseLauncher:
    return DenseLauncher(sources.Product(*product), driver.device(index))


@functools.cache
def _layer_launcher(
    products: tuple[tuple[Any, ...], tuple[Any, ...]],
    activation: Activation,
    choices: tuple[Any, ...],
    map_type: Any,
    experts: int,
    index: int,
) -> LayerLauncher:
    gate_up, down = (sources.Product(*fields) for fields in products)
    kind, *fields = choices
    layer = sources.Layer(gate_up, down, activation, kind(*fields), map_type)
    return LayerLauncher(layer, experts, driver.device(index))


def _product(weight: Packed, x: Tensor) -> tuple[Any, ...]:
    return weight.layout, x.dtype, _dtype(weight.bias)


class HopperBackend(GpuBackend):
    name = "hopper"
    description = "CUDA for Hopper"

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        rule = routing, logits.shape[1], logits.dtype, bias is not None
        return _route_launcher(rule, logits.get_device())(_aligned(logits), _aligned(bias))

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
            scale = choices.routing.routed_scale
            kind = sources.Rule, choices.routing, source.shape[1], source.dtype, weights is not None
        else:
            source, weights, scale = choices.ids, choices.weights, 1
            kind = sources.Given, source.shape[1], source.dtype, weights.dtype
        products, experts = (_product(bank.gate_up, x), _product(bank.down, x)), bank.down.data.shape[0]
        launcher = _layer_launcher(
            products, bank.activation, kind, _dtype(expert_map), experts, x.get_device()
        )
        mapped = 0 if expert_map is None else expert_map.shape[0]
        pointers = source.data_ptr(), address(weights), address(expert_map)
        launcher(x, bank, (*pointers, scale, mapped, experts, x.shape[0]), out)

    def _linear(self, x: Tensor, weight: Packed, out: Tensor) -> None:
        _dense_launcher(_product(weight, x), x.get_device())(x, weight, out)
