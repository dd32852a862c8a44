"""The kernels of the GPU's decode step, against plain PyTorch in float64."""

import json
import os
import subprocess
import sys

import pytest
import torch

import moefuse
from moefuse.layers import join_linears
from tests.support.cases import INT4, ON_GPU, Kind, gpu_if_any, random_weight, worst_row_error

decoder = pytest.importorskip("moefuse.backends.gpu.decoder", exc_type=ImportError)
attention_spec = pytest.importorskip("tests.support.offline_decoder").attention_spec

pytestmark = gpu_if_any

DEVICE = "cuda" if ON_GPU else "cpu"
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1e-2}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=["float16", "bfloat16"])


def random(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def normalize(x, gain, epsilon):
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * gain.double()


@each_dtype
@pytest.mark.parametrize(("hidden", "experts"), [(4096, 8), (200, 3), (7168, None)])
def test_norm_adds_normalizes_and_routes(dtype, hidden, experts):
    (residual, update), gain = random(2, 3, hidden, dtype=dtype), random(1, hidden, dtype=dtype)
    router = random(experts, hidden, dtype=dtype) if experts else None
    total, normal, logits = decoder.add_and_normalize(
        residual, update, gain[0], multiplier=0.3, epsilon=0.5, router=router
    )
    expected_total = residual.double() + 0.3 * update.double()
    expected = normalize(expected_total, gain, 0.5)
    assert worst_row_error(total, expected_total) < TOLERANCES[dtype]
    assert worst_row_error(normal, expected) < TOLERANCES[dtype]
    if experts:
        assert worst_row_error(logits, expected @ router.double().T) < 1e-5


def test_norm_squares_large_float16_values_without_overflow():
    update, gain = 5000 * random(1, 256, dtype=torch.float16), random(256, dtype=torch.float16)
    _, normal, _ = decoder.add_and_normalize(None, update, gain, multiplier=1, epsilon=1e-6)
    assert worst_row_error(normal, normalize(update.double(), gain, 1e-6)) < 2e-3


def expected_attention(spec, projected, angles, cache, gains):
    """`cache` holds just the earlier tokens that the new one sees."""
    by_head = projected.double().view(-1, spec.head_width)
    queries, key, value = by_head.split([spec.query_heads, spec.key_heads, spec.key_heads])
    if gains:
        queries, key = map(normalize, (queries, key), gains, [spec.norm_epsilon] * 2)

    def turn(x):
        turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles.double())
        return torch.cat([turned.real, turned.imag], -1)

    group = spec.query_heads // spec.key_heads
    keys, values = (
        torch.cat([old[0].double(), new[:, None]], 1).repeat_interleave(group, 0)
        for old, new in zip(cache, (turn(key), value), strict=True)
    )
    weights = (turn(queries)[:, None] @ keys.mT * spec.attention_scale).softmax(-1)
    return (weights @ values)[:, 0], turn(key), value


@pytest.mark.parametrize(
    ("sizes", "positions", "normed", "window", "dtype"),
    [
        pytest.param((8, 2, 128), [0, 1, 64, 65, 200], False, None, torch.bfloat16, id="grouped"),
        pytest.param((3, 3, 64), [130], True, None, torch.float16, id="head-norms"),
        pytest.param((7, 1, 80), [70], True, None, torch.bfloat16, id="odd-sizes"),
        pytest.param((4, 1, 32), [5, 99, 100, 300], False, 100, torch.float16, id="window"),
        pytest.param((2, 1, 32), [7], False, 1, torch.float16, id="window-of-one"),
        pytest.param((32, 1, 16), [1300], False, None, torch.float16, id="several-blocks-a-split"),
        *(
            pytest.param(sizes, [0, 639, 1024, 9000], *rest, marks=pytest.mark.gpu, id=str(sizes))
            for sizes, *rest in [
                ((32, 8, 128), False, None, torch.bfloat16),
                ((64, 4, 128), True, 4096, torch.float16),
                ((16, 2, 256), True, None, torch.bfloat16),
            ]
        ),
    ],
)
def test_attention(sizes, positions, normed, window, dtype):
    spec = attention_spec(*sizes)
    capacity = max(positions) + 3
    angles = 7 * torch.rand(capacity, spec.head_width // 2, device=DEVICE)
    rotation = torch.stack([angles.cos(), angles.sin()], 1).repeat(1, 1, 2)
    attend = decoder.Attention(spec, rotation)
    gains = tuple(1 + random(2, spec.head_width, dtype=dtype) / 4) if normed else None
    for position in positions:
        seen = slice(max(0, position + 1 - (window or capacity)), position)
        cache = torch.full((2, 1, spec.key_heads, capacity, spec.head_width), torch.nan).to(
            DEVICE, dtype
        )
        cache[..., seen, :] = torch.randn_like(cache[..., seen, :])
        projected = random(
            1, (spec.query_heads + 2 * spec.key_heads) * spec.head_width, dtype=dtype
        )
        expected = expected_attention(spec, projected, angles[position], cache[..., seen, :], gains)
        before = cache.clone()
        at = torch.tensor([position], device=DEVICE)
        out = attend(projected, at, tuple(cache), gains=gains, window=window)
        results = out.view(spec.query_heads, -1), *cache[:, 0, :, position]
        for result, wanted in zip(results, expected, strict=True):
            assert worst_row_error(result, wanted) < TOLERANCES[dtype]
        before[..., position, :] = cache[..., position, :]
        torch.testing.assert_close(cache, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("sizes", "runs", "window", "dtype"),
    [
        ((4, 2, 32), [(0, 1), (140, 141), (0, 3), (59, 67)], None, torch.bfloat16),
        ((3, 1, 80), [(70, 71), (10, 76)], 9, torch.float16),
        *(
            pytest.param(sizes, [*singles, (0, 300), (999, 1200)], *rest, marks=pytest.mark.gpu)
            for singles in [[(37 * at, 37 * at + 1) for at in range(40)]]
            for sizes, *rest in [
                ((32, 8, 128), None, torch.bfloat16),
                ((16, 2, 256), 100, torch.float16),
            ]
        ),
    ],
)
def test_attention_of_a_batch_in_scattered_pages(sizes, runs, window, dtype):
    spec, page = attention_spec(*sizes), 32
    width, longest = spec.head_width, max(end for _, end in runs)
    angles = 7 * torch.rand(longest, width // 2, device=DEVICE)
    rotation = torch.stack([angles.cos(), angles.sin()], 1).repeat(1, 1, 2)
    gains = tuple(1 + random(2, width, dtype=dtype) / 4) if window else None
    tables = torch.randperm(len(runs) * (longest // page + 1), device=DEVICE).view(len(runs), -1)
    slots = (tables[..., None] * page + torch.arange(page, device=DEVICE)).flatten(1)
    cache = torch.full((2, 1, spec.key_heads, slots.numel(), width), torch.nan).to(DEVICE, dtype)
    for own, (start, _) in zip(slots, runs, strict=True):
        cache[..., own[:start], :] = random(2, 1, spec.key_heads, start, width, dtype=dtype)
    tokens = [(at, position) for at, run in enumerate(runs) for position in range(*run)]
    projected = random(len(tokens), (spec.query_heads + 2 * spec.key_heads) * width, dtype=dtype)

    counts = [end - start for start, end in runs if end - start > 1]
    singles = len(runs) - len(counts)
    sequences, positions = torch.tensor(tokens).T.int().contiguous().to(DEVICE)
    tiles = torch.tensor(decoder.prompt_tiles(singles, counts)).int().to(DEVICE)
    firsts = sequences * tables.shape[1]
    batch = decoder.Batch(positions, firsts, tables.flatten().int(), page, singles, tiles)
    attend = decoder.Attention(spec, rotation, len(runs))
    out = attend.of_batch(projected, batch, tuple(cache), gains=gains, window=window)

    for row, (at, position) in enumerate(tokens):
        seen = cache[..., slots[at, max(0, position + 1 - (window or longest)) : position], :]
        expected = expected_attention(spec, projected[row], angles[position], seen, gains)
        results = out[row].view(-1, width), *cache[:, 0, :, slots[at, position]]
        for result, wanted in zip(results, expected, strict=True):
            assert worst_row_error(result, wanted) < 2 * TOLERANCES[dtype]  # keys are rounded too
    assert cache[0, 0, 0, :, 0].isfinite().sum() == sum(end for _, end in runs)


@pytest.mark.gpu
def test_attention_gives_the_same_bits_whichever_program_finishes_last():
    spec = attention_spec(32, 8, 128)
    attend = decoder.Attention(spec, random(3000, 2, 128, dtype=torch.float32))
    cache = tuple(random(2, 1, 8, 3000, 128, dtype=torch.bfloat16))
    inputs, at = random(2, 1, 48 * 128, dtype=torch.bfloat16), torch.tensor([2999], device=DEVICE)
    results = torch.stack([attend(each, at, cache) for _ in range(300) for each in inputs])
    assert torch.equal(results[2:], results[:-2])


@pytest.fixture
def gpu_layout(force_backend):
    return force_backend("triton" if DEVICE == "cuda" else "triton-interpreter")


def packed_linears(kinds_and_rows):
    made = [random_weight(kind, (rows, 256), DEVICE) for kind, rows in kinds_and_rows]
    biases = [random(len(values), dtype=torch.float16) for _, values in made]
    parts = list(map(moefuse.Linear.from_quantized, (weight for weight, _ in made), biases))
    return parts, torch.cat([values for _, values in made]), torch.cat(biases)


def test_joined_linears_share_one_copy_of_their_weights(gpu_layout):
    parts, values, bias = packed_linears([(INT4, 256), (INT4, 128), (INT4, 128)])
    joined = join_linears(parts)
    x = random(1, 256, dtype=torch.float16)
    expected = x.double() @ values.T + bias
    assert worst_row_error(joined(x), expected) < 1e-2
    assert worst_row_error(torch.cat([part(x) for part in parts], 1), expected) < 1e-2
    buffers = [buffer for layer in (joined, *parts) for buffer in layer.buffers()]
    assert len({buffer.untyped_storage().data_ptr() for buffer in buffers}) == 1


@pytest.mark.parametrize("second", [(Kind("int4", 64), 128), (INT4, 72)], ids=["format", "padding"])
def test_unlike_linears_are_not_joined(gpu_layout, second):
    assert join_linears(packed_linears([(INT4, 128), second, (INT4, 128)])[0]) is None


@torch.no_grad()
def test_plain_linears_are_joined():
    parts, x = [torch.nn.Linear(16, rows) for rows in (8, 3)], torch.randn(2, 16)
    expected = torch.cat([part(x) for part in parts], 1)
    joined = join_linears(parts)
    torch.testing.assert_close(joined(x), expected)
    assert parts[1].weight.data_ptr() == joined.weight[8].data_ptr()


@pytest.mark.parametrize("architecture", [80, 90])
def test_kernels_compile_for_a_gpu(architecture):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.offline_decoder", str(architecture)]
    compiled = json.loads(subprocess.check_output(command, env=environment))
    uses_tensor_cores = [False, False, True, True, True, False, True]
    assert [kernel["tensor_cores"] for kernel in compiled] == uses_tensor_cores
    assert all(kernel["fits"] for kernel in compiled)
