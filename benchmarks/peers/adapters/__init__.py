"""Each contender as a function from a case to its forward pass.

A peer launches the kernels that vLLM 0.33 launches for it, in the same order and with the same
arguments. The exceptions are in activation.py.
"""

from functools import partial

from benchmarks.peers.adapters import cutlass, deep_gemm, humming, marlin, ours, plain, vllm_triton
from benchmarks.peers.adapters.vllm_kernels import VllmKernels
from benchmarks.peers.cases import GROUP_SIZE, Builder, Router
from benchmarks.peers.rows import ACTIVATIONS, OURS, OURS_IN_8_BITS, OURS_IN_16_BITS
from moefuse.formats import ActivationFormat


def layer_builders(weights: str, vllm: VllmKernels) -> dict[str, Builder]:
    if weights == "int4":
        return {
            "marlin": partial(marlin.build, vllm),
            **_humming_builders(vllm, {}),
            OURS: ours.build_quantized,
        }
    if weights == "bf16":
        return {
            "vllm_triton_bf16": partial(vllm_triton.build_bf16, vllm),
            "cutlass_bf16": partial(cutlass.build, vllm),
            OURS: ours.build_bf16,
        }
    element = ACTIVATIONS[weights]
    by_token = {"dtype": "float8e4m3" if element == "fp8" else element}
    by_group = by_token | {"group_size": GROUP_SIZE}
    peers = _humming_builders(vllm, by_token if weights == "fp8-channel" else by_group)
    if weights == "fp8":
        peers["deep_gemm"] = partial(deep_gemm.build, vllm)
    if element == "fp8":
        peers["vllm_triton_fp8"] = partial(vllm_triton.build_fp8, vllm)
        peers[OURS_IN_16_BITS] = ours.build_quantized  # as OURS is for int4
    else:  # with one scale for a token, it rounds the weights' scales to integers
        peers |= _humming_builders(vllm, by_token, "_rounded")
    return peers | {
        OURS_IN_8_BITS: partial(ours.build_quantized, activations=ActivationFormat(element)),
        OURS: partial(ours.build_quantized, activations=ActivationFormat(element, optional=True)),
    }


def _humming_builders(
    vllm: VllmKernels, inputs: humming.Settings, suffix: str = ""
) -> dict[str, Builder]:
    return {
        f"humming_indexed{suffix}": partial(humming.build_indexed, vllm, inputs),
        f"humming_grouped{suffix}": partial(humming.build_grouped, vllm, inputs),
    }


def routers(vllm: VllmKernels) -> dict[str, Router]:
    return {"vllm_grouped_topk": vllm.route, "pytorch": plain.route, OURS: ours.route}
