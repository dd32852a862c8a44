"""Compiles the Triton kernels for a GPU that need not exist, and prints what came out as JSON.

It runs in a process of its own, because Triton either interprets or compiles, never both.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import moefuse
from moefuse import Activation, Routing, backends
from moefuse.backends.gpu.triton import backend, plan
from moefuse.layers import join_shared
from tests.support.cases import ACT_ORDER, FP8, INT4, NVFP4, Kind, Layer, random_weight

SHARED_BYTES = {80: 166912, 89: 101376, 90: 232448, 100: 232448}


class AbsentDriver:
    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def exercise(architecture):
    routing = Routing(2, scoring="sigmoid", groups=4, top_groups=2, group_score="top2_sum")
    gpt_oss = {"activation": Activation("gpt_oss", 7, 1.702), "biased": True}
    w8a8 = FP8 if architecture >= 89 else Kind("int8", 128, True)
    for kind, dtype, tokens, options in [
        (INT4, torch.bfloat16, 1, {}),
        (INT4, torch.bfloat16, 1000, {}),
        (Kind("int4", 32), torch.float16, 40, gpt_oss),
        (Kind("int8", 64, True, torch.float32), torch.bfloat16, 100, {"gated": False}),
        (NVFP4, torch.bfloat16, 40, {"down_kind": FP8}),
        (Kind("bfloat16"), torch.bfloat16, 1000, {}),
        (ACT_ORDER, torch.float16, 40, {}),
        (w8a8, torch.bfloat16, 1000, {"activation_dtype": w8a8.element}),
        (INT4, torch.bfloat16, 40, {"activation_dtype": w8a8.element}),
    ]:
        experts = Layer(kind, (8, 1024, 200), "cpu", **options).experts
        layer = moefuse.FusedMoE(routing, experts, bias=torch.zeros(8))
        layer(torch.zeros(tokens, 1024, dtype=dtype), torch.zeros(tokens, 8))
    linear = moefuse.Linear.from_quantized(random_weight(INT4, (64, 2048), "cpu")[0])
    linear(torch.zeros(1, 2048, dtype=torch.bfloat16))
    square = moefuse.Linear.from_quantized(random_weight(INT4, (256, 256), "cpu")[0])
    moe = moefuse.FusedMoE(Routing(2), Layer(INT4, (8, 256, 256), "cpu").experts)
    with_shared = join_shared(moe, [square] * 3, Activation())
    with_shared(torch.zeros(1, 256, dtype=torch.bfloat16), torch.zeros(1, 16))


def main(architecture):
    compiled = {}

    def compile_only(kernel, grid, *arguments, **options):
        options |= {"launch_pdl": architecture >= 90, "enable_fp_fusion": True}
        binary = kernel.warmup(*arguments, architecture, grid=grid, **options)
        compiled[binary.hash] = {
            "name": binary.name,
            "cubin_bytes": len(binary.asm["cubin"]),
            "fits": binary.metadata.shared <= SHARED_BYTES[architecture],
            "tensor_cores": "mma" in binary.asm["ptx"],
        }

    triton.runtime.driver.set_active(AbsentDriver(architecture))
    backend.launch = compile_only
    backend.target_of = lambda device: plan.Target(architecture, 16, SHARED_BYTES[architecture])
    backends.select = lambda device: backends.named("triton")
    exercise(architecture)
    print(json.dumps(list(compiled.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]))
