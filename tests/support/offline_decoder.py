"""Compiles the decode step's kernels for an absent GPU, as `offline_triton` does the products."""

import json
import sys

import torch
import triton

from moefuse.backends.attention import Heads, PagedBatch, PagedLayer, Rotary, Run, attend
from moefuse.backends.decoder import DeltaNetWeights, Norm
from moefuse.backends.gpu import attention, delta_net, mlp, norm
from moefuse.backends.gpu.triton.plan import Target
from moefuse.spec import GQA, MLA, Activation, GatedDeltaNet
from tests.support.offline_triton import SHARED_BYTES, AbsentDriver


def exercise_attention(kind, dtype, rows=2, rotates=False):
    """A single token and, if there is a second row, a tile."""
    layer = PagedLayer.allocate(kind, 2, torch.zeros(0, dtype=dtype))
    integers, (kv_heads, width, value_width) = torch.zeros(4, dtype=torch.int32), kind.cache
    if rotates:
        layer.rotary = Rotary(torch.zeros(rows, 16, 2), True, (layer.keys[0, 0],) * 3, 0.1, 1, True)
        layer.gates = layer.values
    else:
        layer.sinks = torch.zeros(kind.heads)
    shapes = (kind.heads, width), (kv_heads, width), (kv_heads, value_width)
    new = Heads(*(torch.zeros(rows, *shape, dtype=dtype) for shape in shapes))
    attend(attention, layer, new, PagedBatch(integers, {None: integers}, integers, 1, integers, []))


def exercise_delta_net(kind, x):
    """A single token, and a prompt."""
    weights, integers = (
        DeltaNetWeights([], x, x, x, Norm(x[0, :32], 1e-6), None),
        torch.zeros(4).int(),
    )
    given = weights.split(kind, [x.new_zeros(2, 384), x.new_zeros(2, 8)])
    runs = [Run(slice(row, row + 1), 1, None, {}) for row in range(2)]
    batch = PagedBatch(integers, {}, integers, 1, integers, runs)
    delta_net.delta_net(kind, weights, given, x.float(), (integers, integers), batch)


def exercise():
    x = torch.zeros(1, 4096, dtype=torch.bfloat16)
    norm.normalize(x, Norm(None, 1e-5))
    rule = Norm(x[0], 1e-5)
    update = norm.Update(norm.Term(x, rule), norm.Term(x, None, (x, x)), rule, 1, x)
    norm.add_and_normalize(x, update, [rule] * 2, norm.Router(x, x))
    mlp.activate(Activation("gelu_tanh"), x, x)
    exercise_attention(GQA(28, 4, 96, 96, scale=1), torch.float16, rotates=True)
    exercise_attention(GQA(16, 2, 512, 512, scale=1, softcap=30), torch.bfloat16)
    exercise_attention(latent := MLA(20, 64, 512, scale=1), torch.bfloat16, rows=1)
    queries = x[:, :3840].view(1, 20, 192)
    attention.by_head(queries, x.new_zeros(20, 128, 512), x)
    cache, heads = (PagedLayer.allocate(each, 1, x) for each in (latent, latent.expanded(192, 256)))
    attention.expand(cache, x.int(), x.new_zeros(20, 448, 512), heads)
    exercise_delta_net(GatedDeltaNet(2, 4, 32, 32, taps=4), x)


def main(architecture):
    compiled = []

    def compile_only(kernel, grid, *arguments, **options):
        options |= {"launch_pdl": architecture >= 90, "enable_fp_fusion": True}
        binary = kernel.warmup(*arguments, architecture, grid=grid, **options)
        fits = binary.metadata.shared <= SHARED_BYTES[architecture]
        compiled.append(
            {
                "name": binary.name,
                "fits": fits,
                "shared": binary.metadata.shared,
                "tensor_cores": "mma" in binary.asm["ptx"],
            }
        )

    triton.runtime.driver.set_active(AbsentDriver(architecture))
    parts = attention.decoding, attention.prompts, attention.latent
    for module in *parts, delta_net, mlp, norm:
        module.launch = compile_only
    attention.prompts.target_of = lambda device: Target(
        architecture, 16, SHARED_BYTES[architecture]
    )
    exercise()
    print(json.dumps(compiled))


if __name__ == "__main__":
    main(int(sys.argv[1]))
