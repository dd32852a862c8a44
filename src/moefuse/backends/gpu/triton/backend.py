"""Launches the Triton kernels: route, sort, gate and up, down, combine."""

import contextlib
import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from moefuse.backends.gpu.base import Chosen, GpuBackend, Unrouted
from moefuse.backends.gpu.layout import BLOCK_COLUMNS, TILE_M, geometry
from moefuse.backends.gpu.triton.dequantize import Matrix
from moefuse.backends.gpu.triton.gemm import gemm_kernel
from moefuse.backends.gpu.triton.plan import Target, plan_gemm, plan_sort
from moefuse.backends.gpu.triton.quantize import quantize_kernel
from moefuse.backends.gpu.triton.routing import Rule, route_kernel
from moefuse.backends.gpu.triton.slots import Choices, combine_kernel, reorder_kernel, sort_kernel
from moefuse.backends.interface import Bank, Packed
from moefuse.spec import Activation, Routing

_COLUMNS = 1024  # for each program that reorders or combines
_GROUPS = 16  # for each program that quantizes
_CODE_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
_DENSE = Choices(top_k=1, mapped=0, experts=1, padded_experts=1)


@dataclass(frozen=True)
class _Slots:
    """A chunk's slots, and how the GEMM finds each expert's."""

    count: int
    choices: Choices = _DENSE
    ids: Tensor | None = None  # None: a dense layer
    expert_map: Tensor | None = None
    spans: Tensor | None = None  # [E, (start, count)] in `sorted`; None: a tile for each slot
    sorted: Tensor | None = None


class _Rows(NamedTuple):
    """A GEMM's input or output."""

    values: Tensor
    scales: Tensor | None = None  # where the values have 8 bits


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return Target(architecture=0, multiprocessors=4, shared_bytes=1 << 20)
    card: Any = torch.cuda.get_device_properties(device)
    architecture = 10 * card.major + card.minor
    return Target(architecture, card.multi_processor_count, card.shared_memory_per_block_optin)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Run on the device of the first tensor among the arguments."""
    device = next(each.device for each in arguments if isinstance(each, Tensor))
    architecture = target_of(device).architecture
    with torch.cuda.device(device) if architecture else contextlib.nullcontext():
        kernel[grid](
            *arguments,
            architecture,
            launch_pdl=architecture >= 90,
            enable_fp_fusion=True,
            **options,
        )


class TritonBackend(GpuBackend):
    def __init__(self, name: str) -> None:
        interpreted = name == "triton-interpreter"
        if interpreted != triton.knobs.runtime.interpret:
            raise ValueError(
                f"the {name} backend needs TRITON_INTERPRET {'=1' if interpreted else 'unset'}"
            )
        self.name = name
        self.description = "Triton interpreter" if interpreted else "Triton"

    def activation_elements(self, device: torch.device) -> tuple[str, ...]:
        has_fp8 = target_of(device).architecture not in range(80, 89)
        return ("fp8", "int8", "float") if has_fp8 else ("int8", "float")

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        chosen = _route(Unrouted(logits, routing, bias, logits.shape[1]))
        return chosen.weights, chosen.ids

    def _slot_type(self, token_type: torch.dtype) -> torch.dtype:
        return torch.bfloat16 if token_type == torch.bfloat16 else torch.float32

    def _layer(
        self,
        x: Tensor,
        bank: Bank,
        choices: Chosen | Unrouted,
        expert_map: Tensor | None,
        out: Tensor,
    ) -> None:
        if isinstance(choices, Unrouted):
            choices = _route(choices)
        slots = _assign(choices.ids, expert_map, bank.down.count)
        # Never float16: hidden and y can pass 65504 while the result fits.
        hidden = _new_input(x, slots.count, bank.down)
        rows, ordered = _in_order(x, bank.gate_up, slots)
        _multiply(_as_input(rows, bank.gate_up), bank.gate_up, ordered, bank.activation, hidden)
        y = _multiply(hidden, bank.down, slots, None, self._slot_type(x.dtype))
        _combine(y, choices.weights, slots, out)

    def products(self, x: Tensor, weight: Packed, ids: Tensor, out: Tensor) -> None:
        slots = _assign(ids[:, None], None, len(weight.data))
        y = _multiply(_as_input(x, weight), weight, slots, None, out.dtype)
        _combine(y, x.new_ones(len(x)), slots, out)

    def _linear(self, x: Tensor, weight: Packed, out: Tensor) -> None:
        slots = _Slots(len(x))
        y = _multiply(_as_input(x, weight), weight, slots, None, _Rows(out))
        if y is not out:
            _combine(y, None, slots, out)


def _route(given: Unrouted) -> Chosen:
    (tokens, pitch), routing = given.logits.shape, given.routing
    weights = given.logits.new_empty((tokens, routing.top_k + given.shared), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    arguments = given.logits, given.bias, weights, ids, float(routing.routed_scale)
    rule = Rule.of(routing, given.experts, given.shared, pitch)
    launch(route_kernel, (tokens,), *arguments, rule, num_warps=1)
    return Chosen(weights, ids)


def _assign(ids: Tensor, expert_map: Tensor | None, experts: int) -> _Slots:
    count, mapped = ids.numel(), 0 if expert_map is None else len(expert_map)
    choices = Choices(ids.shape[1], mapped, experts, triton.next_power_of_2(experts))
    if (sort := plan_sort(count, experts)) is None:
        return _Slots(count, choices, ids, expert_map)
    spans, ordered = (ids.new_empty(size, dtype=torch.int32) for size in (2 * experts, count))
    block, warps = sort
    arguments = ids, expert_map, spans, ordered, count, choices, block
    launch(sort_kernel, (experts,), *arguments, num_warps=warps)
    return _Slots(count, choices, ids, expert_map, spans, ordered)


def _in_order(x: Tensor, weight: Packed, slots: _Slots) -> tuple[Tensor, _Slots]:
    """With column orders each slot gets its own row, as if it were a token with one choice."""
    if weight.order is None:
        return x, slots
    width = x.shape[1]
    rows, grid = x.new_empty((slots.count, width)), (slots.count, triton.cdiv(width, _COLUMNS))
    tensors = x, weight.order, slots.ids, slots.expert_map, rows
    launch(reorder_kernel, grid, *tensors, slots.choices, width, _COLUMNS)
    return rows, replace(slots, choices=replace(slots.choices, top_k=1))


def _code_type(weight: Packed) -> torch.dtype | None:
    """Optional 8-bit activations come only from the Hopper backend, and are left out here."""
    activations = weight.layout.activations
    return None if activations.optional else _CODE_TYPES.get(activations.element)


def _new_input(like: Tensor, rows: int, weight: Packed) -> _Rows:
    if (code_type := _code_type(weight)) is None:
        return _Rows(like.new_empty((rows, weight.layout.columns), dtype=torch.bfloat16))
    groups = rows, geometry(weight.layout).blocks
    codes = like.new_empty((*groups, BLOCK_COLUMNS), dtype=code_type)
    return _Rows(codes, like.new_empty(groups, dtype=torch.float32))


def _as_input(x: Tensor, weight: Packed) -> _Rows:
    if _code_type(weight) is None:
        return _Rows(x)
    rows = _new_input(x, len(x), weight)
    count = rows.values.numel() // BLOCK_COLUMNS
    launch(quantize_kernel, (triton.cdiv(count, _GROUPS),), x, *rows, count, x.shape[1], _GROUPS)
    return rows


def _multiply(
    x: _Rows,
    weight: Packed,
    slots: _Slots,
    activation: Activation | None,
    into: _Rows | torch.dtype,
) -> Tensor:
    """Fill `into` if it is no type and K is not split; else give [slots, splits, rows]."""
    sizes, experts = geometry(weight.layout), weight.count
    target = target_of(weight.data.device)
    may_split = activation is None and not weight.layout.batch_invariant
    plan = plan_gemm(
        sizes, slots.count, experts, target, may_split=may_split, quantizes=x.scales is not None
    )
    if isinstance(into, _Rows) and plan.splits == 1:
        y = into
    else:
        # The terms of a sum may cancel, so they keep full precision where that costs no time.
        dtype = into if isinstance(into, torch.dtype) and not plan.is_small else torch.float32
        y = _Rows(x.values.new_empty((slots.count, plan.splits, weight.layout.rows), dtype=dtype))
    m_programs = sizes.m_tiles * TILE_M // plan.tiles.m
    launch(
        gemm_kernel,
        (
            triton.cdiv(plan.n_tiles, plan.raster_group) * plan.raster_group * m_programs,
            plan.splits,
        ),
        *(*x, weight.data, weight.shared, weight.bias, *y),
        *(slots.ids, slots.expert_map, slots.spans, slots.sorted, slots.count, plan.raster_group),
        *(Matrix.of(weight.layout), len(weight.data), slots.choices, activation, plan.tiles),
        num_warps=plan.tiles.warps,
        num_stages=plan.tiles.stages,
    )
    return y.values


def _combine(y: Tensor, weights: Tensor | None, slots: _Slots, out: Tensor) -> None:
    tokens, width = out.shape
    grid = tokens, triton.cdiv(width, _COLUMNS)
    sizes = y.shape[1], slots.choices, width, _COLUMNS
    launch(combine_kernel, grid, y, weights, slots.ids, slots.expert_map, out, *sizes)
