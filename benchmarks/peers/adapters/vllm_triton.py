"""vLLM's own Triton kernel, on bfloat16 weights."""

import torch
import triton.language as tl
from torch import Tensor

from benchmarks.peers.adapters.activation import activate
from benchmarks.peers.adapters.vllm_kernels import VllmKernels
from benchmarks.peers.cases import Case, Forward, to_bfloat16

_UNQUANTIZED = {
    "A_scale": None,
    "B_scale": None,
    "use_fp8_w8a8": False,
    "use_int8_w8a8": False,
    "use_int8_w8a16": False,
    "use_int4_w4a16": False,
    "per_channel_quant": False,
}


def build(vllm: VllmKernels, case: Case) -> Forward:
    shape = case.shape
    gate_up, down = to_bfloat16(case.gate_up), to_bfloat16(case.down)
    # Blocks past this count exit early. Without a sort there are none, so it need only be large.
    unlimited = down.new_full((1,), 1 << 30, dtype=torch.int32)

    def forward(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids = vllm.route(logits, shape.routing, case.bias)
        tiles = vllm.triton_tiles(shape, len(x))
        if 4 * ids.numel() > shape.experts:
            slots, experts, count = vllm.align(ids, tiles["BLOCK_SIZE_M"], shape.experts)
        else:  # so few slots seldom share an expert, and vLLM gives each a block of its own
            slots, experts, count = None, ids.view(-1), unlimited

        def multiply(inputs: Tensor, matrices: Tensor, top_k: int, *, weighted: bool) -> Tensor:
            outputs = inputs.new_empty(*ids.shape, matrices.shape[1])
            vllm.functions.invoke_fused_moe_triton_kernel(
                inputs,
                matrices,
                outputs,
                topk_weights=weights,
                sorted_token_ids=slots,
                expert_ids=experts,
                num_tokens_post_padded=count,
                mul_routed_weight=weighted,
                top_k=top_k,
                config=tiles,
                compute_type=tl.bfloat16,
                **_UNQUANTIZED,
            )
            return outputs.view(ids.numel(), -1)

        hidden = activate(multiply(x, gate_up, shape.routing.top_k, weighted=False))
        return vllm.sum_slots(multiply(hidden, down, 1, weighted=True), x)

    return forward
