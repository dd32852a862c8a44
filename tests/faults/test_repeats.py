"""The same call gives the same bits: again and again, on several threads, on several streams."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moefuse
from moefuse import Routing, backends
from tests.conftest import CPU_BACKENDS
from tests.faults.support import expected_top_k, random_call
from tests.support.cases import INT4, Layer, random_weight, tolerance, worst_row_error


@pytest.fixture
def several_threads(target):
    before = torch.get_num_threads()
    if target.name in CPU_BACKENDS:
        torch.set_num_threads(max(2, before))
    yield
    torch.set_num_threads(before)


def test_repeats_of_a_crowded_batch(compiled_target, several_threads, monkeypatch):
    """With hundreds of tokens to each expert, their order within it is open to races."""
    target = compiled_target
    hidden = 384 if target.device == "cuda" else 64
    layer = Layer(INT4, (128, hidden, hidden), target.device)
    moe, call = moefuse.FusedMoE(Routing(16), layer.experts), random_call(layer, 4097, target.dtype)
    first = moe(*call)
    expected = expected_top_k(layer, *(each[-32:] for each in call), 16)
    assert worst_row_error(first[-32:], expected) < tolerance(first.dtype, int8_activations=True)
    # Threads share out the work above the instruction sets, so the slow ones can do with fewer.
    monkeypatch.delenv("MOEFUSE_BACKEND")
    backends.select.cache_clear()
    is_quick = target.device == "cuda" or backends.select(first.device).name == target.name
    for repeat in range(100 if is_quick else 2):
        assert torch.equal(moe(*call), first), repeat


def make_calls(target):
    """Every operation on shared weights, at token counts that take different kernels."""
    layer = Layer(INT4, (8, 384, 320), target.device)
    moe = moefuse.FusedMoE(Routing(2), layer.experts)
    linear = moefuse.Linear.from_quantized(random_weight(INT4, (384, 384), target.device)[0])

    def run(x, logits):
        y = linear(moe(x, logits))
        return moefuse.fused_experts(y, layer.experts, *moefuse.fused_topk(logits, 2))

    counts = (1, 3, 40, 700) if target.device == "cuda" else (1, 3, 20, 70)
    return run, [random_call(layer, tokens, target.dtype) for tokens in counts]


def test_threads_share_a_layer_from_its_first_call(compiled_target, several_threads):
    """On a GPU they also share the default stream, where their launches interleave."""
    run, calls = make_calls(compiled_target)
    together = threading.Barrier(len(calls))

    def repeat(call):
        together.wait()
        return [run(*call) for _ in range(50 if compiled_target.device == "cuda" else 4)]

    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(repeat, calls))
    for call, repeats in zip(calls, results, strict=True):
        alone = run(*call)
        assert all(torch.equal(each, alone) for each in repeats), len(alone)


def test_two_streams_run_one_layer_at_once(gpu_target):
    run, calls = make_calls(gpu_target)
    expected = [run(*call) for call in calls]
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # so that both have a full queue when they start
    for turn in range(20 * len(calls)):
        for offset, stream in enumerate(streams):
            index = (turn + offset * (turn // len(calls))) % len(calls)  # every pairing
            with torch.cuda.stream(stream):
                results.append((index, run(*calls[index])))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected[index]) for index, result in results)
