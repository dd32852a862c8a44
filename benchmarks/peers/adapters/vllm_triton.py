"""vLLM's own Triton kernel, on bfloat16 weights, or on FP8 ones with FP8 activations."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from benchmarks.peers.adapters.activation import activate, quantize
from benchmarks.peers.adapters.vllm_kernels import VllmKernels
from benchmarks.peers.cases import Case, Forward, Scaled, fp8_tensors, to_bfloat16


def build_bf16(vllm: VllmKernels, case: Case) -> Forward:
    return _build(vllm, case, (to_bfloat16(case.gate_up), None), (to_bfloat16(case.down), None))


def build_fp8(vllm: VllmKernels, case: Case) -> Forward:
    return _build(vllm, case, fp8_tensors(case.gate_up), fp8_tensors(case.down))


def _build(vllm: VllmKernels, case: Case, gate_up: Scaled, down: Scaled) -> Forward:
    shape, is_fp8, group_size = case.shape, down[1] is not None, case.down.group_size
    block = [group_size, group_size] if is_fp8 and group_size else None
    formats: dict[str, Any] = {
        **dict.fromkeys(("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"), False),
        "use_fp8_w8a8": is_fp8,
        "per_channel_quant": is_fp8 and not block,
        "block_shape": block,
    }
    # Blocks past this count exit early. Without a sort there are none, so it need only be large.
    unlimited = down[0].new_full((1,), 1 << 30, dtype=torch.int32)

    def forward(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids = vllm.route(logits, shape.routing, case.bias)
        tiles = vllm.triton_tiles(shape, len(x), "fp8_w8a8" if is_fp8 else None, block)
        if 4 * ids.numel() > shape.experts:
            slots, experts, count = vllm.align(ids, tiles["BLOCK_SIZE_M"], shape.experts)
        else:  # so few slots seldom share an expert, and vLLM gives each a block of its own
            slots, experts, count = None, ids.view(-1), unlimited

        def multiply(inputs: Scaled, matrices: Scaled, top_k: int, *, weighted: bool) -> Tensor:
            outputs = x.new_empty(*ids.shape, matrices[0].shape[1])
            vllm.functions.invoke_fused_moe_triton_kernel(
                inputs[0],
                matrices[0],
                outputs,
                A_scale=inputs[1],
                B_scale=matrices[1],
                topk_weights=weights,
                sorted_token_ids=slots,
                expert_ids=experts,
                num_tokens_post_padded=count,
                mul_routed_weight=weighted,
                top_k=top_k,
                config=tiles,
                compute_type=tl.bfloat16,
                **formats,
            )
            return outputs.view(ids.numel(), -1)

        inputs = quantize(x, group_size, gated=False) if is_fp8 else (x, None)
        both = multiply(inputs, gate_up, shape.routing.top_k, weighted=False)
        hidden = quantize(both, group_size, gated=True) if is_fp8 else (activate(both), None)
        return vllm.sum_slots(multiply(hidden, down, 1, weighted=True), x)

    return forward
