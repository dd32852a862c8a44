"""A kind of layer on a device: its compiled kernels, and the launches that make one call.

All that depends only on the token count is worked out once, and kept in a closure.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from moefuse.backends.gpu.hopper import driver, plan, sources
from moefuse.backends.gpu.hopper.arguments import (
    COMBINE,
    DISPATCH,
    GROUPED,
    QUANTIZE,
    REORDER,
    ROUTE,
    SMALL_BATCH,
)
from moefuse.backends.gpu.hopper.plan import Shape, round_up
from moefuse.backends.interface import Bank, Packed

Choices = tuple[Any, ...]  # the fields of Choices in device/choices.cuh
_Call = Callable[[Tensor, Tensor, Choices, Bank], None]
_DenseCall = Callable[[Tensor, Tensor, Packed], None]
_COUNTS_KEPT = 1024


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def head_tensors(tensors: Iterable[Tensor | None]) -> list[int]:
    """The fields of a HeadTensor in device/head_tensor.cuh for each of these, which are 16-bit."""
    fields: list[int] = []
    for each in tensors:
        fields += address(each), *((0, 0) if each is None else (2 * n for n in each.stride()[:2]))
    return fields


def _pointers(weight: Packed) -> tuple[int, ...]:
    """With `_sizes`, the fields of Matrix in device/gemm.cuh."""
    data = weight.data
    return data.data_ptr(), address(weight.bias), address(weight.shared), data.shape[0]


def _sizes(shape: Shape) -> tuple[int, int, int]:
    return shape.expert_bytes, shape.rows, shape.k_tiles


def _stage_fields(grouped: plan.Grouped) -> tuple[int, ...]:
    cache = grouped.warm_m_tiles, grouped.warm_bytes, grouped.spares_cache
    return grouped.stages, grouped.input_bytes, *cache, grouped.head_start, grouped.halved_items


def _chooses_by_batch(gemm: sources.Gemm) -> bool:
    return gemm.layout.activations.optional and not gemm.layout.batch_invariant


class _Input:
    """What the grouped GEMM gathers: x itself, or its codes and scales in scratch memory."""

    def __init__(self, shape: Shape, rows: int, columns: int, card: plan.Card) -> None:
        self.columns = shape.k_tiles * shape.tile_k if shape.quantizes else columns
        self.scratch_bytes = shape.quantizes * rows * shape.k_tiles * plan.QUANTIZED_TOKEN_BYTES
        self._launch = plan.plan_quantize(rows, shape.k_tiles, card)
        self._code_bytes, self._sizes = rows * self.columns, (rows, columns // 8, shape.k_tiles)

    def quantize(self, kernel: Any, x: int, codes: int) -> tuple[Any, int, int]:
        """The step that does it, and the addresses of the codes and of the scales."""
        scales = codes + self._code_bytes
        return (kernel, self._launch, QUANTIZE.pack(x, codes, scales, *self._sizes)), codes, scales


def _run_on_vectors(run: Callable[..., None], x: Tensor, out: Tensor, *rest: Any) -> None:
    """Kernels move rows 16 bytes at a time. Rows that do not allow it go through a copy."""
    (tokens, columns), rows = x.shape, out.shape[1]
    if columns % 8 or x.data_ptr() % 16:
        x, ragged = x.new_zeros((tokens, round_up(columns, 8))), x
        x[:, :columns] = ragged
    if rows % 8 or out.data_ptr() % 16:
        padded = out.new_empty((tokens, round_up(rows, 8)))
        run(x, padded, *rest)
        out.copy_(padded[:, :rows])
    else:
        run(x, out, *rest)


class RouteLauncher:
    def __init__(self, rule: sources.Rule, device: driver.Device) -> None:
        self._device, self._routing = device, rule.routing
        self._kernel = device.load({"route": sources.route(rule)})["route"]

    def __call__(self, logits: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        tokens = logits.shape[0]
        weights = logits.new_empty((tokens, self._routing.top_k), dtype=torch.float32)
        ids = torch.empty_like(weights, dtype=torch.int32)
        pointers = logits.data_ptr(), address(bias), weights.data_ptr(), ids.data_ptr()
        values = ROUTE.pack(*pointers, self._routing.routed_scale, tokens)
        self._device.run((self._kernel, plan.plan_route(tokens), values))
        return weights, ids


class LayerLauncher:
    """Compiles the kernels for every token count at once, so that none stalls a later call."""

    def __init__(self, layer: sources.Layer, experts: int, device: driver.Device) -> None:
        self.experts, self._top_k, self._device = experts, layer.top_k, device
        self._shapes = layer.shapes
        self._columns = round_up(layer.down.layout.rows, 8)
        self._routes = isinstance(layer.choices, sources.Rule)
        self._reordered = layer.reordered
        self._kernels = device.load(sources.layer_kernels(layer))
        self._floats = None
        if _chooses_by_batch(layer.gate_up):
            self._floats = LayerLauncher(layer.with_floats(), experts, device)
        self._call_for = functools.lru_cache(_COUNTS_KEPT)(self._prepare)

    def __call__(self, x: Tensor, out: Tensor, choices: Choices, bank: Bank) -> None:
        mapped, experts, tokens = choices[-3:]
        routed = mapped or (experts if bank.members is None else len(bank.members))
        _run_on_vectors(self._call_for(tokens, routed), x, out, choices, bank)

    def _prepare(self, tokens: int, routed: int) -> _Call:
        """The tokens choose among `routed` experts, of which this bank may have only some."""
        if self._floats and not plan.quantizing_pays(self._shapes, tokens, self._top_k, routed):
            return self._floats._prepare(tokens, routed)
        most = plan.small_batch_tokens(self._shapes, self._top_k, self.experts)
        small_batch = tokens <= most and not self._floats
        return self._small_batch(tokens) if small_batch else self._grouped(tokens)

    def _reorder(self, name: str, x: Tensor, bank: Bank, choices: Choices, rows: int) -> Any:
        """The step that writes x to `rows`, once for each slot and in its expert's order."""
        launch, places = plan.plan_reorder(
            choices[-1], self._top_k, self._columns, self._device.card
        )
        pointers = address(bank.gate_up.order), x.data_ptr(), rows
        return (
            self._kernels[name],
            launch,
            REORDER.pack(*choices, *pointers, self._shapes[1].rows, places),
        )

    def _small_batch(self, tokens: int) -> _Call:
        active, card = min(self.experts, tokens * self._top_k), self._device.card
        first = plan.plan_small_batch(self._shapes[0], tokens, active, card, leads=True)
        second = plan.plan_small_batch(self._shapes[1], tokens, 1, card, leads=False)
        width, kernels = round_up(self._shapes[0].rows, 8), self._kernels
        first_sizes = *_sizes(self._shapes[0]), self._columns, width, first.stages
        second_sizes = *_sizes(self._shapes[1]), width, self._columns, second.stages
        hidden_bytes = active * tokens * width * self._shapes[1].hidden_value_bytes
        scratch_values = hidden_bytes // 2 + active * tokens * self._reordered * self._columns

        def call(x: Tensor, out: Tensor, choices: Choices, bank: Bank) -> None:
            scratch = x.new_empty(scratch_values)
            hidden, rows, before = scratch.data_ptr(), x.data_ptr(), []
            if self._reordered:
                rows = hidden + hidden_bytes
                before.append(self._reorder("reorder_active", x, bank, choices, rows))
            gate_up = rows, hidden, *_pointers(bank.gate_up), *first_sizes
            down = hidden, out.data_ptr(), *_pointers(bank.down), *second_sizes
            self._device.run(
                *before,
                (kernels["gate_up"], first.launch, SMALL_BATCH.pack(*choices, *gate_up)),
                (kernels["down"], second.launch, SMALL_BATCH.pack(*choices, *down)),
            )

        return call

    def _scratch_offsets(self, grouped: plan.Grouped, slots: int, hidden_rows: int) -> list[int]:
        """Of counters, spans, sorted tokens, positions, weights, ids, hidden, y and the end."""
        schedule = 4 * (2 + grouped.tiles), 16 * grouped.tiles, 4 * grouped.padded_slots
        tables = *schedule, *[4 * slots] * 3
        rows = (2 * grouped.padded_slots * length for length in (hidden_rows, self._columns))
        return list(
            itertools.accumulate((round_up(size, 256) for size in (*tables, *rows)), initial=0)
        )

    def _grouped(self, tokens: int) -> _Call:
        top_k, columns, kernels = self._top_k, self._columns, self._kernels
        grouped = plan.plan_grouped(self._shapes, tokens, top_k, self.experts, self._device.card)
        hidden_rows = self._shapes[1].k_tiles * self._shapes[1].tile_k
        *offsets, total = self._scratch_offsets(grouped, tokens * top_k, hidden_rows)
        input_rows, tile_rule = tokens * top_k if self._reordered else tokens, grouped.tile_rule
        input = _Input(self._shapes[0], input_rows, columns, self._device.card)
        sizes = tokens, input.columns, hidden_rows, columns, *_stage_fields(grouped)
        first, second = (
            _sizes(shape) + partition
            for shape, partition in zip(self._shapes, grouped.partitions, strict=True)
        )
        fused = self._routes and plan.routes_in_dispatch(tokens, top_k)
        route = kernels.get("route"), plan.plan_route(tokens)
        prefix = "route_" if fused else ""
        dispatch = (
            kernels[f"{prefix}dispatch"],
            plan.plan_dispatch(tokens, top_k, self.experts, fused),
        )
        combine = kernels["combine"], plan.plan_combine(tokens, columns // 8)
        discards = plan.discards_slots(self._shapes, tokens * top_k, self.experts)
        gemm = kernels["paired" if grouped.paired else "grouped"], grouped.launch

        def call(x: Tensor, out: Tensor, choices: Choices, bank: Bank) -> None:
            scratch = x.new_empty((total + input.scratch_bytes) // 2)
            base = scratch.data_ptr()
            *tables, positions, weights, ids, hidden, y = [base + offset for offset in offsets]
            rows, scales, before = x.data_ptr(), 0, []
            if not self._routes:
                weights = choices[1]
            elif not fused:
                before.append((*route, ROUTE.pack(*choices[:2], weights, ids, choices[3], tokens)))
                choices = ids, weights, *choices[2:]
            if self._reordered:
                # Down would overwrite rows that gate and up still read, so y cannot lend its room.
                reordered = x.new_empty(tokens * top_k * columns)
                rows = reordered.data_ptr()
                before.append(self._reorder(f"{prefix}reorder", x, bank, choices, rows))
            if input.scratch_bytes:
                step, rows, scales = input.quantize(kernels["quantize"], rows, base + total)
                before.append(step)
            problems = *_pointers(bank.gate_up), *first, *_pointers(bank.down), *second
            gemms = GROUPED.pack(*tables, *tile_rule, rows, scales, hidden, y, *problems, *sizes)
            sums = COMBINE.pack(
                y, positions, weights, out.data_ptr(), columns // 8, tokens, discards
            )
            self._device.run(
                *before,
                (*dispatch, DISPATCH.pack(*choices, *tables, *tile_rule, positions, weights)),
                (*gemm, gemms),
                (*combine, sums),
            )

        return call


class DenseLauncher:
    def __init__(self, gemm: sources.Gemm, device: driver.Device) -> None:
        self._device, self._shape = device, gemm.shape
        self._columns = round_up(gemm.layout.columns, 8)
        self._pitch = round_up(self._shape.rows, 8)
        self._kernels = device.load(sources.dense_kernels(gemm))
        self._floats = (
            DenseLauncher(gemm.with_floats(), device) if _chooses_by_batch(gemm) else None
        )
        self._call_for = functools.lru_cache(_COUNTS_KEPT)(self._prepare)

    def __call__(self, x: Tensor, out: Tensor, weight: Packed) -> None:
        _run_on_vectors(self._call_for(x.shape[0]), x, out, weight)

    def _prepare(self, tokens: int) -> _DenseCall:
        if self._floats and not plan.quantizing_pays((self._shape,), tokens, 1, 1):
            return self._floats._prepare(tokens)
        small_batch = tokens <= plan.small_batch_tokens((self._shape,), 1, 1)
        return self._small_batch(tokens) if small_batch else self._grouped(tokens)

    def _small_batch(self, tokens: int) -> _DenseCall:
        chosen = plan.plan_small_batch(self._shape, tokens, 1, self._device.card, leads=True)
        choices = 0, 0, 0, 0, 0, 1, tokens
        sizes = *_sizes(self._shape), self._columns, self._pitch, chosen.stages

        def call(x: Tensor, out: Tensor, weight: Packed) -> None:
            pointers = x.data_ptr(), out.data_ptr(), *_pointers(weight)
            values = SMALL_BATCH.pack(*choices, *pointers, *sizes)
            self._device.run((self._kernels["dense"], chosen.launch, values))

        return call

    def _grouped(self, tokens: int) -> _DenseCall:
        shape, kernels = self._shape, self._kernels
        chosen = plan.plan_grouped((shape,), tokens, 1, 1, self._device.card)
        schedule, partition = (0, 0, 0, *chosen.tile_rule), _sizes(shape) + chosen.partitions[0]
        input = _Input(shape, tokens, self._columns, self._device.card)
        sizes = tokens, input.columns, 0, self._pitch, *_stage_fields(chosen)

        def call(x: Tensor, out: Tensor, weight: Packed) -> None:
            rows, scales, before = x.data_ptr(), 0, []
            if input.scratch_bytes:
                scratch = x.new_empty(input.scratch_bytes // 2)
                step, rows, scales = input.quantize(kernels["quantize"], rows, scratch.data_ptr())
                before.append(step)
            problem = *_pointers(weight), *partition
            pointers = rows, scales, 0, out.data_ptr()
            values = GROUPED.pack(*schedule, *pointers, *problem, *problem, *sizes)
            self._device.run(*before, (kernels["grouped"], chosen.launch, values))

        return call
