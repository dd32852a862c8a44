"""vLLM's Marlin kernel for experts with int4 weights and zero points."""

from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.peers.adapters.activation import activate
from benchmarks.peers.adapters.nibbles import to_words
from benchmarks.peers.adapters.vllm_kernels import VllmKernels
from benchmarks.peers.cases import Case, Forward
from moefuse import QuantizedWeight

_TILE = 16
# vLLM's `ScalarType.id` of uint4: four mantissa bits, and the IEEE kind of NaN.
_UINT4 = (4 << 8) + (1 << 50)
# The operator's last arguments: no atomic adds, sums in float32, integer zero points, and then
# its own choice of tile depth, tile width and blocks on a multiprocessor.
_DEFAULTS = False, True, False, -1, -1, -1


class Packed(NamedTuple):
    codes: Tensor  # int32 [E, in / 16, 2 out]
    scales: Tensor  # [E, groups, out]
    zeros: Tensor  # int32 [E, groups, out / 8]


def pack(vllm: VllmKernels, weight: QuantizedWeight) -> Packed:
    experts, rows, columns = weight.codes.shape
    code_order = vllm.functions.get_weight_perm(4).to(weight.codes.device)
    scale_order, _ = vllm.functions.get_scale_perms()

    def shuffled(values: Tensor, order: Tensor | list[int]) -> Tensor:
        return values.reshape(-1, len(order))[:, order].reshape(values.shape)

    codes = weight.codes.new_empty(experts, columns // _TILE, 2 * rows, dtype=torch.int32)
    for packed, matrix in zip(codes, weight.codes, strict=True):
        # Inputs lead, both among the tiles and inside each.
        tiles = matrix.view(rows // _TILE, _TILE, columns // _TILE, _TILE).permute(2, 0, 3, 1)
        packed.copy_(to_words(shuffled(tiles.flatten(1), code_order)))
    # The kernel unpacks the two halves of a word together, so even columns fill the lower one.
    zeros = shuffled(shuffled(weight.zeros.mT, scale_order), [0, 2, 4, 6, 1, 3, 5, 7])
    return Packed(codes, shuffled(weight.scales.mT, scale_order).contiguous(), to_words(zeros))


def _block_size(slots: int, experts: int) -> int:
    """vLLM's rule: the smallest block that an average expert fills to less than 90%."""
    for block in 8, 16, 32, 48:
        if slots / experts / block < 0.9:
            return block
    return 64


def build(vllm: VllmKernels, case: Case) -> Forward:
    shape = case.shape
    gate_up, down = pack(vllm, case.gate_up), pack(vllm, case.down)
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    workspace = down.codes.new_zeros(4 * multiprocessors)

    def forward(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids = vllm.route(logits, shape.routing, case.bias)
        block = _block_size(ids.numel(), shape.experts)
        blocks = vllm.align(ids, block, shape.experts)

        def multiply(inputs: Tensor, packed: Packed, top_k: int, *, weighted: bool) -> Tensor:
            width = packed.scales.shape[-1]
            outputs = inputs.new_empty(ids.numel(), width)
            # The gaps are for a bias, the inputs' scales and a global scale.
            matrix = packed.codes, None, packed.scales, None, None, packed.zeros
            routing = *blocks, weights, block, top_k, weighted
            sizes = len(inputs), width, inputs.shape[1]
            return vllm.operators.moe_wna16_marlin_gemm(
                inputs, outputs, *matrix, workspace, *routing, _UINT4, *sizes, *_DEFAULTS
            )

        hidden = activate(multiply(x, gate_up, shape.routing.top_k, weighted=False))
        return vllm.sum_slots(multiply(hidden, down, 1, weighted=True), x)

    return forward
