"""DeepGEMM's grouped product on FP8 blocks, between vLLM's Triton kernels that move its rows."""

import torch
from torch import Tensor

from benchmarks.peers.adapters.activation import quantize
from benchmarks.peers.adapters.vllm_kernels import DEEP_GEMM_ROWS, VllmKernels
from benchmarks.peers.cases import GROUP_SIZE, Case, Forward, Scaled, fp8_tensors


def build(vllm: VllmKernels, case: Case) -> Forward:
    # Importable only once the fetched folder is on the path.
    from deep_gemm import m_grouped_fp8_gemm_nt_contiguous

    shape, functions = case.shape, vllm.functions
    gate_up, down = fp8_tensors(case.gate_up), fp8_tensors(case.down)

    def multiply(rows: Scaled, matrices: Scaled, ends: Tensor) -> Tensor:
        y = ends.new_empty(len(rows[0]), matrices[0].shape[1], dtype=torch.bfloat16)
        m_grouped_fp8_gemm_nt_contiguous(
            rows, matrices, y, ends, disable_ue8m0_cast=True, use_psum_layout=True
        )
        return y

    def forward(x: Tensor, logits: Tensor) -> Tensor:
        weights, ids = vllm.route(logits, shape.routing, case.bias)
        codes, scales, ends, row_of_slot, _ = functions.deepgemm_moe_permute(
            *quantize(x, GROUP_SIZE, gated=False),
            ids,
            shape.experts,
            None,
            None,
            use_psum_layout=True,
        )
        hidden = functions.silu_mul_per_token_group_quant_fp8_colmajor(
            multiply((codes, scales), gate_up, ends),
            use_ue8m0=False,
            expert_ends=ends,
            expert_alignment=DEEP_GEMM_ROWS,
        )
        y = torch.empty_like(x)
        functions.ep_gather(multiply(hidden, down, ends), ids, weights, row_of_slot, None, y)
        return y

    return forward
