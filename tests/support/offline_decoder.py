"""Compiles the decode step's kernels for an absent GPU, as `offline_triton` does the products."""

import json
import sys

import torch
import triton

from moefuse.backends.attention import Heads, PagedBatch, PagedLayer, Rotary, attend
from moefuse.backends.gpu import attention, norm
from moefuse.spec import GQA, MLA
from tests.support.offline_triton import SHARED_BYTES, AbsentDriver


def exercise_attention(kind, dtype, rows=2, rotates=False):
    """A single token and, if there is a second row, a tile."""
    layer = PagedLayer.allocate(kind, 2, 1, torch.zeros(0, dtype=dtype))
    integers, (kv_heads, width, value_width) = torch.zeros(4, dtype=torch.int32), kind.cache
    if rotates:
        layer.rotary = Rotary(torch.zeros(16, 2, width), (layer.keys[0, 0],) * 2, 0.1)
    else:
        layer.sinks = torch.zeros(kind.heads)
    shapes = (kind.heads, width), (kv_heads, width), (kv_heads, value_width)
    new = Heads(*(torch.zeros(rows, *shape, dtype=dtype) for shape in shapes))
    attend(attention, layer, new, PagedBatch(integers, {None: integers}, integers, 1, integers, []))


def exercise():
    x = torch.zeros(1, 4096, dtype=torch.bfloat16)
    norm.normalize(x, None, 1e-5)
    norm.add_and_normalize(x, x, x[0], multiplier=1, epsilon=1e-5, router=x)
    exercise_attention(GQA(28, 4, 96, 96, scale=1), torch.float16, rotates=True)
    exercise_attention(GQA(16, 2, 512, 512, scale=1, softcap=30), torch.bfloat16)
    exercise_attention(MLA(20, 64, 512, scale=1), torch.bfloat16, rows=1)


def main(architecture):
    compiled = []

    def compile_only(kernel, grid, *arguments, **options):
        options |= {"launch_pdl": architecture >= 90, "enable_fp_fusion": True}
        binary = kernel.warmup(*arguments, architecture, grid=grid, **options)
        fits = binary.metadata.shared <= min(SHARED_BYTES.values())
        compiled.append(
            {
                "fits": fits,
                "shared": binary.metadata.shared,
                "tensor_cores": "mma" in binary.asm["ptx"],
            }
        )

    triton.runtime.driver.set_active(AbsentDriver(architecture))
    attention.decoding.launch = attention.prompts.launch = norm.launch = compile_only
    exercise()
    print(json.dumps(compiled))


if __name__ == "__main__":
    main(int(sys.argv[1]))
