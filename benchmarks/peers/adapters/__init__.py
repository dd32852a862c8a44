"""Each contender as a function from a case to its forward pass.

A peer launches the kernels that vLLM 0.33 launches for it, in the same order and with the same
arguments. The exceptions are the activation and quantizing: see activation.py.
"""

from functools import partial

from benchmarks.peers.adapters import cutlass, humming, marlin, ours, plain, vllm_triton
from benchmarks.peers.adapters.vllm_kernels import VllmKernels
from benchmarks.peers.cases import Builder, Router
from benchmarks.peers.rows import OURS


def layer_builders(weights: str, vllm: VllmKernels) -> dict[str, Builder]:
    if weights == "int4":
        return {
            "marlin": partial(marlin.build, vllm),
            "humming_indexed": partial(humming.build_indexed, vllm),
            "humming_grouped": partial(humming.build_grouped, vllm),
            OURS: ours.build_int4,
        }
    if weights.startswith("fp8"):
        return {"vllm_triton_fp8": partial(vllm_triton.build_fp8, vllm), OURS: ours.build_fp8}
    return {
        "vllm_triton_bf16": partial(vllm_triton.build_bf16, vllm),
        "cutlass_bf16": partial(cutlass.build, vllm),
        OURS: ours.build_bf16,
    }


def routers(vllm: VllmKernels) -> dict[str, Router]:
    return {"vllm_grouped_topk": vllm.route, "pytorch": plain.route, OURS: ours.route}
