"""Humming's products: "indexed" gathers its own rows, and "grouped" takes them sorted."""

import json
from typing import Any

import torch
from torch import Tensor

from benchmarks.peers.adapters import permuted
from benchmarks.peers.adapters.activation import activate
from benchmarks.peers.adapters.nibbles import to_words
from benchmarks.peers.adapters.vllm_kernels import VllmKernels
from benchmarks.peers.cases import Case, Forward, Scaled
from moefuse import QuantizedWeight

Settings = dict[str, Any]  # as Humming spells them; for its inputs, none means 16 bits
_SWIGLU = {"activation_type": "binary_split", "activation_impl": "(a / (1.f + expf(-a))) * b"}


def _stored(weight: QuantizedWeight) -> tuple[Settings, dict[str, Tensor]]:
    size = weight.group_size
    if weight.zeros is None:
        blocks = {"group_size": size, "group_size_n": size} if size else {}
        codes, scales = weight.codes.view(torch.int32), weight.scales[:, :: size or 1]
        return {"dtype": "float8e4m3", **blocks}, {"weight": codes, "weight_scale": scales}
    # Codes are packed along the inputs, but zero points along the outputs.
    codes, zeros = to_words(weight.codes), to_words(weight.zeros.mT).mT
    tensors = {"weight": codes, "weight_scale": weight.scales, "zero_point": zeros}
    return {"dtype": "uint4", "group_size": size, "has_zero_point": True}, tensors


class _Product:
    def __init__(self, weight: QuantizedWeight, inputs: Settings, case: Case, kind: str) -> None:
        # Importable only once the fetched folder is on the path.
        from humming.forward import may_process_input
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        (experts, rows, columns), (storage, tensors) = weight.codes.shape, _stored(weight)
        with weight.codes.device:
            layer = HummingLayer(
                rows,
                columns,
                storage,
                dict(inputs),
                num_experts=experts,
                torch_dtype=torch.bfloat16,
            )
        layer.load_from_tensors(tensors)
        layer.transform()
        # Each entry gives the tiles for a range of slot counts and costs a compilation, so the
        # ranges that no call reaches are dropped. The first one always stays.
        reached = [tokens * case.shape.routing.top_k for tokens in case.tokens]
        self._table = [
            (above, most, tiles)
            for above, most, tiles in get_heuristics_config(layer.humming_config, gemm_type=kind)
            if above < 1 or any(above < slots <= most for slots in reached)
        ]
        self._layer, self._width = layer, rows
        self._process = may_process_input if inputs else None
        self._settings = {
            "compute_config": json.dumps({"gemm_type": kind}),
            "tuning_config": json.dumps(self._table),
        }

    def block_size(self, slots: int) -> int:
        tiles = next(tiles for above, most, tiles in self._table if above < slots <= most)
        return tiles["block_shape"][0]

    def input(self, x: Tensor, **options: Any) -> Scaled:
        if self._process is None:
            return x, None
        codes, by_group, by_token = self._process(self._layer.humming_config, x, **options)
        return codes, by_token if by_group is None else by_group

    def hidden(self, gate_up: Tensor) -> Scaled:
        """In 8 bits, one kernel activates and quantizes."""
        return self.input(gate_up, **_SWIGLU) if self._process else (activate(gate_up), None)

    def indexed(self, inputs: Scaled, top_k: int, blocks: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        slots, experts, count = blocks
        routing = {"sorted_ids": slots, "expert_ids": experts, "num_tokens_padded": count}
        return self._multiply(inputs, len(inputs[0]) * top_k, top_k=top_k, **routing)

    def grouped(self, rows: Scaled, starts: Tensor) -> Tensor:
        return self._multiply(rows, len(rows[0]), expert_layout=starts)

    def _multiply(self, inputs: Scaled, slots: int, **routing: Tensor | int) -> Tensor:
        rows, scales = inputs
        outputs = rows.new_empty(slots, self._width, dtype=torch.bfloat16)
        return self._layer(rows, outputs, scales, valid_shape_m=slots, **routing, **self._settings)


def build_indexed(vllm: VllmKernels, inputs: Settings, case: Case) -> Forward:
    shape = case.shape
    gate_up, down = (_Product(each, inputs, case, "indexed") for each in (case.gate_up, case.down))

    def forward(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids = vllm.route(logits, shape.routing, case.bias)
        first, second = gate_up.block_size(ids.numel()), down.block_size(ids.numel())
        # Products with the same block size share one sort.
        blocks = {size: vllm.align(ids, size, shape.experts) for size in {first, second}}
        hidden = down.hidden(gate_up.indexed(gate_up.input(x), shape.routing.top_k, blocks[first]))
        results = down.indexed(hidden, 1, blocks[second])
        return vllm.functions.moe_fused_mul_sum(results.view(*ids.shape, shape.hidden), weights)

    return forward


def build_grouped(vllm: VllmKernels, inputs: Settings, case: Case) -> Forward:
    gate_up, down = (
        _Product(each, inputs, case, "grouped_contiguous") for each in (case.gate_up, case.down)
    )
    if not inputs:
        return permuted.around(
            vllm,
            case,
            lambda rows, starts: gate_up.grouped((rows, None), starts),
            lambda rows, starts: down.grouped((rows, None), starts),
        )
    sort = permuted.sorter(vllm, case)

    def forward(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids = vllm.route(logits, case.shape.routing, case.bias)
        starts, row_of_slot = sort(ids)
        # Quantizing writes each slot's row in its sorted place.
        rows = gate_up.input(
            x, layout="scatter", scatter_idx=row_of_slot, num_valid_tokens=starts[-1:]
        )
        results = down.grouped(down.hidden(gate_up.grouped(rows, starts)), starts)
        return permuted.sum_slots(vllm, results, weights, row_of_slot, starts)

    return forward
