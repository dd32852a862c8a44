"""Paged attention in Triton and in PyTorch, against one token at a time in float64."""

import importlib
import json
import os
import subprocess
import sys

import pytest
import torch

from moefuse.backends.attention import PAGE, Heads, PagedLayer, Rotary, attend
from moefuse.runtime.cache import CacheSizes
from moefuse.runtime.requests import Request
from moefuse.runtime.runners.inputs import InputBuffer
from moefuse.runtime.sequence import Chunk, PageTable, Sequence
from moefuse.spec import GQA, MLA
from tests.support.cases import ON_GPU, gpu_if_any, worst_row_error
from tests.support.processes import slow

pytest.importorskip("triton")
pytestmark = gpu_if_any

DEVICE = torch.device("cuda" if ON_GPU else "cpu")
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 2e-2}
HALF, BRAIN = TOLERANCES
EPSILON = 0.1


def gqa(heads, kv_heads, width, value_width=None, **rule):
    return GQA(heads, kv_heads, width, value_width or width, scale=2 * width**-0.5, **rule)


def random(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def singles(*positions):
    return [(position, position + 1) for position in positions]


def scattered(kind, runs, dtype):
    """A cache of NaN but for what each run may see, the batch, and each sequence's slots."""
    longest = max(end for _, end in runs)
    each = -(-longest // PAGE)
    layer = PagedLayer.allocate(kind, len(runs) * each + 1, random(0, dtype=dtype))
    tables, chunks = torch.randperm(len(runs) * each).view(len(runs), -1) + 1, []
    slots = (tables[..., None] * PAGE + torch.arange(PAGE)).flatten(1).to(DEVICE)
    for cache in layer.keys, layer.values:
        cache.fill_(torch.nan)
    for own, pages, (start, end) in zip(slots, tables.tolist(), runs, strict=True):
        oldest = max(0, start + 1 - (kind.window or end))
        for cache in layer.keys, layer.values:
            cache[:, own[oldest:start]] = torch.randn_like(cache[:, oldest:start])
        table = PageTable(oldest // PAGE, pages[oldest // PAGE : -(-end // PAGE)])
        sequence = Sequence(Request(0, [], 1), [0] * end)
        chunks.append(Chunk(sequence, start, end, {kind.window: table}))
    sizes = CacheSizes(longest, len(runs), 2048, {kind.window: 0}, 0, False)
    return layer, InputBuffer(sizes, DEVICE, False).inputs(chunks).batch, slots


def normalized(heads, gain):
    if gain is None:
        return heads
    return heads / (heads.square().mean(-1, keepdim=True) + EPSILON).sqrt() * gain.double()


def rotated(heads, angles, interleaved):
    own, rest = heads.tensor_split([2 * len(angles)], -1)
    shape, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    turned = torch.complex(*own.unflatten(-1, shape).unbind(axis)) * torch.exp(1j * angles.double())
    return torch.cat([torch.stack([turned.real, turned.imag], axis).flatten(-2), rest], -1)


def expected_output(kind, queries, keys, values, sinks):
    if isinstance(kind, MLA):
        keys = torch.cat([keys, values], 2)
    keys, values = (each.repeat_interleave(kind.heads // len(each), 0) for each in (keys, values))
    scores = (keys @ queries[..., None])[..., 0] * kind.scale
    if kind.softcap:
        scores = kind.softcap * torch.tanh(scores / kind.softcap)
    mass = scores.exp().sum(1) + (0 if sinks is None else sinks.double().exp())
    return (scores.exp()[:, None] @ values)[:, 0] / mass[:, None]


def check(
    kernels, kind, runs, dtype, *, sinks=False, rotary=0, interleaved=False, normed="", gated=False
):
    layer, batch, slots = scattered(kind, runs, dtype)
    (kv_heads, width, value_width), longest = kind.cache, max(end for _, end in runs)
    tokens = [(at, position) for at, run in enumerate(runs) for position in range(*run)]
    query_width = width + value_width * isinstance(kind, MLA)
    shapes = (kind.heads, query_width), (kv_heads, width), (kv_heads, value_width)
    new = Heads(
        *(random(heads, len(tokens), w, dtype=dtype).transpose(0, 1) for heads, w in shapes)
    )
    angles = 7 * torch.rand(len(tokens), int(width * rotary) // 2, device=DEVICE)
    widths = {"q": width, "k": width, "v": value_width}
    gains = tuple(
        1 + random(n, dtype=torch.float32 if name == "q" else dtype) / 4 if name in normed else None
        for name, n in widths.items()
    )
    if rotary:
        table = torch.stack([angles.cos(), angles.sin()], 2)
        layer.rotary = Rotary(table, interleaved, gains, EPSILON, 0, "v" in normed)
    if gated:
        layer.gates = random(len(tokens), 2 * kind.heads, value_width, dtype=dtype)[:, 1::2]
    given = [each.double() for each in new]
    layer.sinks = 3 + random(kind.heads, dtype=dtype) if sinks else None
    filled = layer.keys[0, :, 0].isfinite().sum()
    out = attend(
        importlib.import_module(f"moefuse.backends.{kernels}.attention"), layer, new, batch
    )

    assert layer.keys[0, :, 0].isfinite().sum() == filled + len(tokens)
    for row, (at, position) in enumerate(tokens):
        queries, key, value = map(normalized, (each[row] for each in given), gains)
        if rotary:
            queries, key = (rotated(each, angles[row], interleaved) for each in (queries, key))
        seen = slots[at, max(0, position + 1 - (kind.window or longest)) : position + 1]
        keys, values = layer.keys[:, seen].double(), layer.values[:, seen].double()
        assert worst_row_error(keys[:, -1], key) < TOLERANCES[dtype]
        assert worst_row_error(values[:, -1], value) <= TOLERANCES[dtype] * ("v" in normed)
        expected = expected_output(kind, queries, keys, values, layer.sinks)
        if gated:
            expected *= layer.gates[row].double().sigmoid()
        assert worst_row_error(out[row], expected) < TOLERANCES[dtype]


MIXED = [*singles(1, 140), (0, 3), (59, 67)]
PLAIN = {
    "grouped": (gqa(4, 2, 32), MIXED, BRAIN, {}),
    "whole blocks in a window": (gqa(1, 1, 16, window=300), [(250, 390)], HALF, {}),
    "window": (gqa(3, 1, 80, window=9), [*singles(70), (40, 106)], HALF, {}),
    "window of one": (gqa(2, 1, 32, window=1), singles(7), HALF, {}),
    "sinks": (gqa(4, 2, 16, window=40), MIXED, HALF, {"sinks": True}),
    "soft cap, narrow values": (gqa(2, 1, 48, 16, softcap=1.5), MIXED, HALF, {}),
    "latent": (MLA(20, 16, 256, scale=0.1), singles(1, 100), HALF, {}),
    "wide heads": (gqa(1, 1, 512), [*singles(20), (3, 40)], HALF, {}),
    "several blocks in a split": (gqa(32, 32, 16), singles(300), HALF, {}),
}
LATENT = {"rotary": 1, "interleaved": True, "normed": "v"}
ROTATING = {
    "rotary": (gqa(4, 2, 32), MIXED, BRAIN, {"rotary": 1}),
    "head norms": (gqa(7, 1, 80, window=50), MIXED, HALF, {"rotary": 0.25, "normed": "qk"}),
    "gates": (gqa(4, 2, 32), MIXED, HALF, {"rotary": 0.5, "interleaved": True, "gated": True}),
    "normed latent": (MLA(5, 24, 48, scale=0.1), singles(1, 100), HALF, LATENT),
}
FEW, CROWD = singles(1, 639, 1024, 9000), [*singles(*range(1, 1500, 37)), (0, 300), (999, 1200)]
LARGE = {
    "Mixtral": (gqa(32, 8, 128), FEW + CROWD, BRAIN, {"rotary": 1}),
    "Qwen3": (gqa(32, 4, 128, window=4096), FEW, HALF, {"rotary": 1, "normed": "qk"}),
    "GLM-4.5": (gqa(96, 8, 128), FEW, BRAIN, {"rotary": 0.5}),
    "GLM, expanded": (gqa(20, 20, 256), CROWD[-2:], BRAIN, {}),
    "odd sizes": (gqa(35, 1, 96, 160, softcap=3), FEW, HALF, {"rotary": 0.5, "sinks": True}),
    "gpt-oss": (gqa(64, 8, 64, window=128), CROWD, BRAIN, {"sinks": True}),
    "Qwen3.5": (
        gqa(16, 2, 256),
        FEW + CROWD[-2:],
        BRAIN,
        {"rotary": 0.25, "normed": "qk", "gated": True},
    ),
    "Gemma 4, sliding": (gqa(16, 8, 256, window=1024), CROWD, BRAIN, {}),
    "Gemma 4, global": (gqa(16, 2, 512), FEW + CROWD[-2:], BRAIN, {"rotary": 1, "normed": "qkv"}),
    "DeepSeek, absorbed": (MLA(128, 64, 512, scale=0.07), FEW, BRAIN, {}),
    "GLM, absorbed": (MLA(20, 64, 512, scale=0.07), FEW + singles(40000), BRAIN, LATENT),
    "DeepSeek, expanded": (gqa(16, 16, 192, 128), CROWD[-2:], BRAIN, {}),
}


@pytest.mark.parametrize(
    "name", [*PLAIN, *ROTATING, *(pytest.param(name, marks=pytest.mark.gpu) for name in LARGE)]
)
@pytest.mark.parametrize("backend", ["hopper", "triton"] if ON_GPU else ["triton-interpreter"])
def test_the_gpus_kernels(force_backend, backend, name):
    force_backend(backend)
    *case, options = (PLAIN | ROTATING | LARGE)[name]
    check("gpu", *case, **options)


@pytest.mark.parametrize("name", PLAIN)
def test_the_reference(name):
    *case, options = PLAIN[name]
    check("reference", *case, **options)


@pytest.mark.gpu
def test_the_same_bits_in_every_launch(gpu_target):
    from moefuse.backends.gpu import attention

    layer, batch, _ = scattered(gqa(32, 8, 128), singles(2999), BRAIN)
    news = [Heads(*each.split([32, 8, 8], 1)) for each in random(2, 1, 48, 128, dtype=BRAIN)]
    results = torch.stack(
        [attend(attention, layer, new, batch) for _ in range(300) for new in news]
    )
    assert torch.equal(results[2:], results[:-2])


@pytest.mark.parametrize(
    "architecture", [*(pytest.param(each, marks=slow) for each in (80, 89)), 90]
)
def test_kernels_compile_for_a_gpu(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.offline_decoder", str(architecture)]
    compiled = json.loads(subprocess.check_output(command, env=environment))
    multiplying = {kernel["name"] for kernel in compiled if kernel["tensor_cores"]}
    assert multiplying == {
        f"_{name}_kernel" for name in ("split", "prefill", "by_head", "expand", "solve", "carry")
    }
    assert all(kernel["fits"] for kernel in compiled)
