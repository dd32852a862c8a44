"""Compiles the decode step's kernels for an absent GPU, as `offline_triton` does the products."""

import json
import sys

import torch
import triton

from moefuse.backends.gpu import decoder
from moefuse.backends.gpu.decoder import attention, norm
from moefuse.spec import Activation, Decoder
from tests.support.offline_triton import SHARED_BYTES, AbsentDriver


def attention_spec(queries, keys, width):
    options = {"activation": Activation(), "norm_epsilon": 0.1, "attention_scale": 2 * width**-0.5}
    return Decoder(queries * width, queries, keys, width, **options)


def exercise():
    x = torch.zeros(1, 4096, dtype=torch.bfloat16)
    decoder.add_and_normalize(None, x, x[0], multiplier=1, epsilon=1e-5)
    decoder.add_and_normalize(x, x, x[0], multiplier=1, epsilon=1e-5, router=x)
    for queries, keys, width, dtype in (32, 8, 128, torch.bfloat16), (28, 4, 96, torch.float16):
        attend = decoder.Attention(attention_spec(queries, keys, width), torch.zeros(16, 2, width))
        cache = torch.zeros(1, keys, 16, width, dtype=dtype)
        gains = (cache[0, 0, 0],) * 2 if keys == 4 else None
        attend(x.to(dtype), torch.tensor([0]), (cache, cache), gains=gains)
    integers = torch.zeros(4, dtype=torch.int32)
    batch = decoder.Batch(integers, integers, integers, 32, 1, integers)
    attend.of_batch(x.to(dtype), batch, (cache, cache), gains=gains)


def main(architecture):
    compiled = []

    def compile_only(kernel, grid, *arguments, **options):
        options |= {"launch_pdl": architecture >= 90, "enable_fp_fusion": True}
        binary = kernel.warmup(*arguments, architecture, grid=grid, **options)
        fits = binary.metadata.shared <= min(SHARED_BYTES.values())
        compiled.append({"fits": fits, "tensor_cores": "mma" in binary.asm["ptx"]})

    triton.runtime.driver.set_active(AbsentDriver(architecture))
    attention.launch = norm.launch = compile_only
    exercise()
    print(json.dumps(compiled))


if __name__ == "__main__":
    main(int(sys.argv[1]))
