"""The grouped product of CUTLASS that comes with PyTorch, on bfloat16 weights."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.peers.adapters import permuted
from benchmarks.peers.adapters.vllm_kernels import VllmKernels
from benchmarks.peers.cases import Case, Forward, to_bfloat16


def _multiply(matrices: Tensor, rows: Tensor, starts: Tensor) -> Tensor:
    ends = starts[1:].to(torch.int32)
    return torch._grouped_mm(rows, matrices.mT, ends)


def build(vllm: VllmKernels, case: Case) -> Forward:
    gate_up, down = (partial(_multiply, to_bfloat16(each)) for each in (case.gate_up, case.down))
    return permuted.around(vllm, case, gate_up, down)
