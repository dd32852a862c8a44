"""A kind of layer on a device: its compiled kernels, and the launches that make one call."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from moefuse.backends.gpu.hopper import arguments, driver, plan, sources
from moefuse.backends.gpu.hopper.plan import Shape, round_up
from moefuse.backends.interface import Bank, Packed

_PLANS_KEPT = 512


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _matrix(weight: Packed, shape: Shape) -> tuple[Any, ...]:
    expert_bytes = shape.strips * shape.pieces * shape.piece_bytes
    return weight.data.data_ptr(), address(weight.bias), expert_bytes, shape.rows, shape.pieces


def _is_vectorized(rows: Tensor) -> bool:
    """Whether kernels can move these rows 16 bytes at a time."""
    return rows.shape[1] % 8 == 0 and rows.data_ptr() % 16 == 0


def _vector_input(x: Tensor) -> Tensor:
    if _is_vectorized(x):
        return x
    padded = x.new_zeros((x.shape[0], round_up(x.shape[1], 8)))
    padded[:, : x.shape[1]] = x
    return padded


def _vector_output(out: Tensor) -> Tensor:
    return out if _is_vectorized(out) else out.new_empty((len(out), round_up(out.shape[1], 8)))


class RouteLauncher:
    def __init__(self, rule: sources.Rule, device: driver.Device) -> None:
        self._device, self._routing = device, rule.routing
        self._kernel = device.load({"route": sources.route(rule)})["route"]

    def __call__(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        tokens = logits.shape[0]
        weights = logits.new_empty((tokens, self._routing.top_k), dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        pointers = logits.data_ptr(), address(bias), weights.data_ptr(), ids.data_ptr()
        values = arguments.RouteArguments(*pointers, self._routing.routed_scale, tokens)
        self._device.run((self._kernel, plan.plan_route(tokens), values))
        return weights, ids


class LayerLauncher:
    """Compiles the kernels for every token count at once, so that none stalls a later call."""

    def __init__(self, layer: sources.Layer, experts: int, device: driver.Device) -> None:
        self._device, self._experts, self._top_k = device, experts, layer.top_k
        self._shapes = Shape.of(layer.gate_up.layout), Shape.of(layer.down.layout)
        self._routes = isinstance(layer.choices, sources.Rule)
        self._kernels = device.load(sources.layer_kernels(layer))
        self._narrow_tokens = plan.narrow_tokens(self._shapes, layer.top_k, experts)
        self._narrow_plans = functools.lru_cache(_PLANS_KEPT)(self._plan_narrow)
        self._wide_plans = functools.lru_cache(_PLANS_KEPT)(self._plan_wide)

    def __call__(self, x: Tensor, bank: Bank, choices: tuple[Any, ...], out: Tensor) -> None:
        """`choices` holds the fields of `arguments.Choices`."""
        x = _vector_input(x)
        if x.shape[0] <= self._narrow_tokens:
            self._run_narrow(x, bank, choices, out)
            return
        result = _vector_output(out)
        self._run_wide(x, bank, choices, result)
        if result is not out:
            out.copy_(result[:, : out.shape[1]])

    def _plan_narrow(self, tokens: int) -> tuple[int, plan.Narrow, plan.Narrow]:
        visits, card = min(self._experts, tokens * self._top_k), self._device.card
        first = plan.plan_narrow(self._shapes[0], tokens, visits, card, leads=True)
        return visits, first, plan.plan_narrow(self._shapes[1], tokens, 1, card, leads=False)

    def _run_narrow(self, x: Tensor, bank: Bank, choices: tuple[Any, ...], out: Tensor) -> None:
        (tokens, columns), width = x.shape, round_up(self._shapes[0].rows, 8)
        visits, first, second = self._narrow_plans(tokens)
        scratch = x.new_empty(visits * tokens * width)
        hidden = scratch.data_ptr()
        gate_up = arguments.NarrowArguments(
            choices, _matrix(bank.gate_up, self._shapes[0]), x.data_ptr(), hidden,
            columns, width, first.stages,
        )  # fmt: skip
        down = arguments.NarrowArguments(
            choices, _matrix(bank.down, self._shapes[1]), hidden, out.data_ptr(),
            width, self._shapes[1].rows, second.stages,
        )  # fmt: skip
        self._device.run(
            (self._kernels["gate_up"], first.launch, gate_up),
            (self._kernels["down"], second.launch, down),
        )

    def _plan_wide(self, tokens: int) -> tuple[Any, ...]:
        wide = plan.plan_wide(self._shapes, tokens, self._top_k, self._experts, self._device.card)
        first, down = self._shapes
        slots, pitch = tokens * self._top_k, round_up(down.rows, 8)
        sizes = [  # counters, spans, sorted tokens, positions, weights, ids, hidden, y
            4 * (2 + wide.tiles),
            16 * wide.tiles,
            4 * wide.padded_slots,
            *[4 * slots] * 3,
            2 * wide.padded_slots * down.pieces * down.depth,
            2 * wide.padded_slots * pitch,
        ]
        *offsets, total = itertools.accumulate((round_up(size, 256) for size in sizes), initial=0)
        fused = self._routes and plan.routes_in_dispatch(tokens, self._top_k)
        dispatch = plan.plan_dispatch(tokens, self._top_k, self._experts, fused)
        return wide, offsets, total, fused, dispatch, plan.plan_combine(tokens, pitch // 8)

    def _run_wide(self, x: Tensor, bank: Bank, choices: tuple[Any, ...], out: Tensor) -> None:
        (tokens, columns), (first, down), kernels = x.shape, self._shapes, self._kernels
        wide, offsets, total, fused, dispatch_launch, combine_launch = self._wide_plans(tokens)
        scratch = x.new_empty(total, dtype=torch.uint8)
        base = scratch.data_ptr()
        *tables, positions, weights, ids, hidden, y = [base + offset for offset in offsets]
        schedule, steps = (*tables, wide.widest), []
        if not self._routes:
            weights = choices[1]
        elif not fused:
            logits, bias, *rest = choices
            route = arguments.RouteArguments(logits, bias, weights, ids, rest[1], tokens)
            steps.append((kernels["route"], plan.plan_route(tokens), route))
            choices = ids, weights, *rest
        dispatch = arguments.DispatchArguments(choices, schedule, positions, weights)
        phases = (
            (_matrix(bank.gate_up, first), *wide.cuts[0]),
            (_matrix(bank.down, down), *wide.cuts[1]),
        )
        products = arguments.WideArguments(
            phases, schedule, x.data_ptr(), hidden, y,
            tokens, columns, down.pieces * down.depth, columns,
            wide.stages, wide.input_bytes, wide.warm_strips, wide.warm_bytes,
            wide.spares_cache,
        )  # fmt: skip
        combine = arguments.CombineArguments(
            y, positions, weights, out.data_ptr(), columns // 8, tokens
        )
        self._device.run(
            *steps,
            (kernels["route_dispatch" if fused else "dispatch"], dispatch_launch, dispatch),
            (kernels["wide"], wide.launch, products),
            (kernels["combine"], combine_launch, combine),
        )


class DenseLauncher:
    def __init__(self, product: sources.Product, device: driver.Device) -> None:
        self._device, self._shape = device, Shape.of(product.layout)
        self._kernels = device.load(sources.dense_kernels(product))
        self._plans = functools.lru_cache(_PLANS_KEPT)(self._plan)

    def _plan(self, tokens: int) -> plan.Narrow | plan.Wide:
        if tokens <= plan.narrow_tokens((self._shape,), 1, 1):
            return plan.plan_narrow(self._shape, tokens, 1, self._device.card, leads=True)
        return plan.plan_wide((self._shape,), tokens, 1, 1, self._device.card)

    def __call__(self, x: Tensor, weight: Packed, out: Tensor) -> None:
        x, matrix = _vector_input(x), _matrix(weight, self._shape)
        tokens, columns = x.shape
        chosen = self._plans(tokens)
        if isinstance(chosen, plan.Narrow):
            narrow = arguments.NarrowArguments(
                arguments.Choices(tokens=tokens), matrix, x.data_ptr(), out.data_ptr(),
                columns, self._shape.rows, chosen.stages,
            )  # fmt: skip
            self._device.run((self._kernels["dense"], chosen.launch, narrow))
            return
        result = _vector_output(out)
        wide = arguments.WideArguments(
            ((matrix, *chosen.cuts[0]),), arguments.Schedule(widest=chosen.widest),
            x.data_ptr(), None, result.data_ptr(), tokens, columns, 0, result.shape[1],
            chosen.stages, chosen.input_bytes, chosen.warm_strips, chosen.warm_bytes, chosen.spares_cache,
        )  # fmt: skip
        self._device.run((self._kernels["wide"], chosen.launch, wide))
        if result is not out:
            out.copy_(result[:, : out.shape[1]])
