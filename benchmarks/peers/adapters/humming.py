"""Humming's int4 products: "indexed" gathers its own rows, and "grouped" takes them sorted."""

import json

import torch
from torch import Tensor

from benchmarks.peers.adapters import permuted
from benchmarks.peers.adapters.activation import activate
from benchmarks.peers.adapters.nibbles import to_words
from benchmarks.peers.adapters.vllm_kernels import VllmKernels
from benchmarks.peers.cases import Case, Forward
from moefuse import QuantizedWeight


class _Product:
    def __init__(self, weight: QuantizedWeight, case: Case, kind: str) -> None:
        # Importable only once the fetched folder is on the path.
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        experts, rows, columns = weight.codes.shape
        storage = {"dtype": "uint4", "group_size": weight.group_size, "has_zero_point": True}
        with weight.codes.device:
            layer = HummingLayer(
                rows, columns, storage, num_experts=experts, torch_dtype=torch.bfloat16
            )
        # Codes are packed along the inputs, but zero points along the outputs.
        codes, zeros = to_words(weight.codes), to_words(weight.zeros.mT).mT
        layer.load_from_tensors(
            {"weight": codes, "weight_scale": weight.scales, "zero_point": zeros}
        )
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
        self._settings = {
            "compute_config": json.dumps({"gemm_type": kind}),
            "tuning_config": json.dumps(self._table),
        }

    def block_size(self, slots: int) -> int:
        tiles = next(tiles for above, most, tiles in self._table if above < slots <= most)
        return tiles["block_shape"][0]

    def indexed(self, inputs: Tensor, top_k: int, blocks: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        slots, experts, count = blocks
        routing = {"sorted_ids": slots, "expert_ids": experts, "num_tokens_padded": count}
        return self._multiply(inputs, len(inputs) * top_k, top_k=top_k, **routing)

    def grouped(self, rows: Tensor, starts: Tensor) -> Tensor:
        return self._multiply(rows, len(rows), expert_layout=starts)

    def _multiply(self, inputs: Tensor, slots: int, **routing: Tensor | int) -> Tensor:
        outputs = inputs.new_empty(slots, self._width)
        return self._layer(inputs, outputs, valid_shape_m=slots, **routing, **self._settings)


def build_indexed(vllm: VllmKernels, case: Case) -> Forward:
    shape = case.shape
    gate_up, down = (_Product(each, case, "indexed") for each in (case.gate_up, case.down))

    def forward(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids = vllm.route(logits, shape.routing, case.bias)
        first, second = gate_up.block_size(ids.numel()), down.block_size(ids.numel())
        # Products with the same block size share one sort.
        blocks = {size: vllm.align(ids, size, shape.experts) for size in {first, second}}
        hidden = activate(gate_up.indexed(x, shape.routing.top_k, blocks[first]))
        results = down.indexed(hidden, 1, blocks[second])
        return vllm.functions.moe_fused_mul_sum(results.view(*ids.shape, shape.hidden), weights)

    return forward


def build_grouped(vllm: VllmKernels, case: Case) -> Forward:
    gate_up, down = (
        _Product(each, case, "grouped_contiguous") for each in (case.gate_up, case.down)
    )
    return permuted.around(vllm, case, gate_up.grouped, down.grouped)
