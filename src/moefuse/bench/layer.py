"""Times one MoE layer, from router logits to output, with cold weights and fresh routing."""

import copy
import functools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moefuse import backends, formats, layers, ops
from moefuse.bench import timing
from moefuse.bench.layer_check import Checker
from moefuse.bench.machine import Machine
from moefuse.formats import Weight
from moefuse.formats.random import random_named
from moefuse.spec import LayerShape, drops_groups

# The calls cycle through this many bytes of weights, several times any processor's last cache.
COLD_BYTES = 600e6
# Of the worst token, from the unrounded result. Usual are 0.005, 0.015 and 0.06.
LARGEST_ERRORS = {"float": 0.02, "int8": 0.04, "fp8": 0.12}
_LARGEST_ROUTING_ERROR = 1e-4
# In a narrow layer, rounding alone takes the odd token further. The limit is then so many times
# the worst of the reference, with the same 8 bits.
_ROUNDING_MARGIN = 1.5
_MOST_CALLS = 32
_SURELY_FITS = 1e9  # bytes


@dataclass(frozen=True)
class Workload:
    """`mode` is "fused" (`FusedMoE`), "apart" (routing, then `fused_experts`) or "routing"."""

    tokens: int
    mode: str
    skew: float  # the spread of the experts' mean logits


@dataclass(frozen=True)
class Storage:
    quantize: str | None
    dtype: torch.dtype
    activations: formats.ActivationFormat | None
    batch_invariant: bool = False


class WrongResult(Exception):
    __module__ = "moefuse"


class LayerBench:
    """One shape with random weights, or, without `storage`, its routing alone."""

    def __init__(self, shape: LayerShape, storage: Storage | None, device: torch.device) -> None:
        ops.check_routing(shape.routing, shape.experts)
        torch.manual_seed(0)
        self._shape, self._storage, self._device = shape, storage, device
        self._popularity = torch.randn(shape.experts, device=device)
        bias = 0.01 * torch.randn(shape.experts, device=device)
        self._bias = bias if shape.has_selection_bias else None
        self._copies: list[layers.FusedMoE] = []
        weights = None if storage is None else self._make_layers(storage)
        self._checker = Checker(shape, self._bias, weights)

    def measure(self, workload: Workload, machine: Machine) -> dict[str, Any]:
        """One row of results. Raises WrongResult, and times nothing, if the output is wrong."""
        shape, tokens = self._shape, workload.tokens
        # Few tokens touch few experts, and how many varies from call to call.
        count = max(len(self._copies), min(_MOST_CALLS, max(4, 2048 // tokens)))
        logits = torch.randn(count, tokens, shape.experts, device=self._device)
        logits += workload.skew * self._popularity
        if self._storage is None:
            series, floor = self._routing_series(logits, machine)
            errors = (
                self._checker.routing_error(logits[at], *series.results[at]) for at in (0, -1)
            )
            error, limit = max(errors), _LARGEST_ROUTING_ERROR
        else:
            series, floor, x = self._layer_series(logits, workload.mode, machine)
            ends = (torch.cat([each[0], each[-1]]) for each in (x, logits, series.results))
            error, limit = self._error_and_limit(*ends)
        if not error < limit:
            raise WrongResult(
                f"a token's relative error is {error:.2g} for {workload} on {shape}; "
                "please report this"
            )
        microseconds = timing.percentiles(series.microseconds())
        return {
            "backend": backends.select(self._device).description,
            "microseconds": microseconds,
            "floor_microseconds": floor * 1e6,
            "share_of_floor": floor * 1e6 / microseconds["p50"],
            "error": error,
        }

    def _make_layers(self, storage: Storage) -> tuple[Weight, Weight]:
        shape, device = self._shape, self._device
        gate_up, down = (
            random_named((shape.experts, *sizes), storage.quantize, storage.dtype, device)
            for sizes in ((2, shape.width, shape.hidden), (1, shape.hidden, shape.width))
        )

        def read(run: slice) -> tuple[Weight, Weight, Weight]:
            def part(weight: Weight, index: int) -> Weight:
                return formats.map_tensors(weight, lambda tensor: tensor[run, index])

            return part(gate_up, 0), part(gate_up, 1), part(down, 0)

        experts = layers.pack_experts(
            read, shape.experts, device, shape.activation, activations=storage.activations
        )._set_batch_invariant(storage.batch_invariant)
        self._expert_bytes = (_least_bytes(gate_up) + _least_bytes(down)) / shape.experts
        wanted = math.ceil(COLD_BYTES / (self._expert_bytes * shape.experts))
        first = layers.FusedMoE(shape.routing, experts, bias=self._bias)
        others = min(max(wanted, 2), _MOST_CALLS) - 1
        self._copies = [first, *(copy.deepcopy(first) for _ in range(others))]
        return gate_up, down

    def _routing_series(self, logits: Tensor, machine: Machine) -> tuple[Any, float]:
        calls = [functools.partial(self._route, each) for each in logits]
        return timing.series(calls, self._device), machine.floor_seconds(logits[0].nbytes, 0)

    def _layer_series(
        self, logits: Tensor, mode: str, machine: Machine
    ) -> tuple[Any, float, Tensor]:
        """With its floor and its input."""
        assert self._storage is not None
        shape, (count, tokens, _) = self._shape, logits.shape
        x = torch.randn(count, tokens, shape.hidden, dtype=self._storage.dtype, device=self._device)
        run = layers.FusedMoE.__call__ if mode == "fused" else self._route_then_run
        calls = [
            functools.partial(run, self._copies[at % len(self._copies)], x[at], logits[at])
            for at in range(count)
        ]
        series = timing.series(calls, self._device)
        ids = self._checker.route(logits.flatten(0, 1))[1].view(count, -1)
        touched = statistics.mean(len(set(call)) for call in ids.tolist())
        operations = 6 * tokens * shape.routing.top_k * shape.hidden * shape.width
        floor = machine.floor_seconds(touched * self._expert_bytes + 2 * x[0].nbytes, operations)
        return series, floor, x

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        routing = self._shape.routing
        plain = routing.scoring == "softmax" and routing.routed_scale == 1
        if plain and self._bias is None and not drops_groups(routing):
            return ops.fused_topk(logits, routing.top_k, renormalize=routing.renormalize)
        return ops.grouped_topk(
            logits,
            routing.top_k,
            groups=routing.groups,
            top_groups=routing.top_groups or routing.groups,
            scoring=routing.scoring,
            group_score=routing.group_score or "max",
            renormalize=routing.renormalize,
            bias=self._bias,
            routed_scale=routing.routed_scale,
            epsilon=routing.epsilon,
        )

    def _route_then_run(self, layer: layers.FusedMoE, x: Tensor, logits: Tensor) -> Tensor:
        return layers.fused_experts(x, layer.experts, *self._route(logits))

    def _error_and_limit(self, x: Tensor, logits: Tensor, y: Tensor) -> tuple[float, float]:
        activations = self._copies[0].experts._packed()[0].down.layout.activations
        error, limit = self._checker.layer_error(x, logits, y), LARGEST_ERRORS[activations.element]
        if error >= limit and activations.is_quantized:
            rounding = self._checker.rounding_error(x, logits, activations)
            limit = max(limit, _ROUNDING_MARGIN * rounding)
        return error, limit


def _least_bytes(weight: Weight) -> float:
    """As a checkpoint stores it, with zero points as narrow as codes and no padding."""
    if isinstance(weight, Tensor):
        return weight.nbytes
    integers = weight.codes.numel() + (0 if weight.zeros is None else weight.zeros.numel())
    return integers * formats.format_of(weight).bits / 8 + weight.scales.nbytes


def _check_memory(shape: LayerShape, storage: Storage, tokens: int, device: torch.device) -> None:
    """Counts the weights as they are made, two packed copies, and the values of four calls."""
    size = storage.dtype.itemsize
    made, packed = (size, size) if storage.quantize is None else (1, 0.5)
    values = 3 * shape.experts * shape.hidden * shape.width
    needed = int(values * (made + 2 * packed)) + 4 * 2 * tokens * shape.hidden * size
    if needed > _SURELY_FITS:
        from moefuse.runtime import memory

        if shortage := memory.shortage(needed, device):
            raise memory.NotEnoughMemory(shortage.describe("timing this layer"))


def sweep(
    shape: LayerShape,
    storages: Sequence[Storage],
    workloads: Sequence[Workload],
    machine: Machine,
    device: torch.device,
) -> Iterator[dict[str, Any]]:
    """A row for each workload with each storage; routing needs no weights, and runs once."""
    for storage in (None, *storages):
        suited = [each for each in workloads if (each.mode == "routing") == (storage is None)]
        if not suited:
            continue
        if storage is not None:
            _check_memory(shape, storage, max(each.tokens for each in suited), device)
        bench = LayerBench(shape, storage, device)
        dtype = str(storage.dtype if storage else torch.float32).removeprefix("torch.")
        for workload in suited:
            yield {
                "weights": storage and (storage.quantize or dtype),
                "dtype": dtype,
                **vars(workload),
                **bench.measure(workload, machine),
            }
        del bench  # before the next one's weights are made
