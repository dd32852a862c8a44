"""One copy of the weights serves every batch size, and nothing is tuned for a new shape."""

import gc
import weakref

import pytest
import torch

import moefuse
from moefuse import Routing, formats, layers
from moefuse.backends.gpu import base
from tests.faults.support import random_call, token_counts
from tests.support.cases import INT4, MXFP4, Kind, Layer, tolerance, worst_row_error

DISTINCT = 3  # the experts repeat, which keeps their exact values small


def held_bytes(module):
    storages = (each.untyped_storage() for each in (*module.buffers(), *module.parameters()))
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def check_one_copy(target, sizes, counts):
    """Gives the weights' bytes, and on a GPU the most that any call needed beside its result."""
    experts, hidden, width = sizes
    layer = Layer(MXFP4, (DISTINCT, hidden, width), target.device)

    def read(run):
        chosen = [expert % DISTINCT for expert in range(run.start, run.stop)]

        def take(tensor):
            return tensor.view(torch.uint8)[chosen].view(tensor.dtype)

        return tuple(formats.map_tensors(each, take) for each in layer.stored)

    on_gpu = target.device == "cuda"
    device = layer.gate.device
    before = torch.cuda.memory_allocated() if on_gpu else 0
    packed = layers.pack_experts(read, experts, device, activations=formats.FLOAT_ACTIVATIONS)
    moe = moefuse.FusedMoE(Routing(6), packed)
    weights, peak = held_bytes(moe), 0
    padded = [-(-size // 128) * 128 for size in (hidden, width)]
    bits = 8.25 if target.name == "reference" else 4.25
    assert weights == experts * 3 * padded[0] * padded[1] * bits / 8
    for tokens in counts:
        x = torch.randn(tokens, hidden, device=device, dtype=target.dtype)
        logits = torch.randn(tokens, experts, device=device)
        logits[-1, -1] = 9  # the last expert lies furthest into the buffer
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        y = moe(x, logits)
        if on_gpu:
            peak = max(peak, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())
        best = logits[-32:].double().topk(6)
        expected = layer.expected(x[-32:], best.values.softmax(-1), best.indices % DISTINCT)
        assert worst_row_error(y[-32:], expected) < tolerance(x.dtype), tokens
    assert held_bytes(moe) == weights
    del x, y, logits
    if on_gpu:  # cuBLAS keeps a workspace from working out the expected values
        assert torch.cuda.memory_allocated() - before < weights + (80 << 20)
    return weights, peak


def test_one_copy_serves_every_batch_size(target):
    check_one_copy(target, (8, 128, 128), token_counts(target))


@pytest.mark.parametrize("sizes", [(256, 4096, 2048), (32, 2880, 2880)], ids=str)
def test_resident_and_peak_memory_of_a_real_layer(roomy_gpu, sizes, record_property):
    """The first one's gate and up are a buffer of over 2^31 bytes."""
    gc.collect()
    weights, peak = check_one_copy(roomy_gpu, sizes, (1, 32, 8192))
    record_property("resident_bytes", weights)
    record_property("scratch_bytes", peak)
    assert peak < base.CHUNK_BYTES


@pytest.mark.parametrize("kind", [MXFP4, INT4, Kind("bfloat16")], ids=str)
@pytest.mark.parametrize("count", [1, 3])
def test_the_sources_can_be_freed(target, kind, count):
    layer = Layer(kind, (count, 128, 128), target.device)
    sources = []
    for weight in layer.stored:
        formats.map_tensors(weight, lambda tensor: sources.append(tensor) or tensor)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in sources]
    assert all(storage() is not None for storage in storages)
    del layer.stored, sources[:], weight
    assert all(storage() is None for storage in storages)
    assert torch.equal(layer.experts.dequantize()[2], layer.down.float())


def test_a_new_shape_is_not_tuned(target, monkeypatch):
    """A search would show as more launches in a first call than in the next."""
    launches = []
    if target.name == "hopper":
        from moefuse.backends.gpu.hopper.driver import Device as owner
    elif target.name == "triton":
        from triton.runtime.jit import JITFunction as owner
    elif target.name == "triton-interpreter":
        from triton.runtime.interpreter import InterpretedFunction as owner
    else:
        pytest.skip("nothing here is compiled or chosen at run time")
    run = owner.run
    monkeypatch.setattr(owner, "run", lambda *given, **more: launches.append(run(*given, **more)))
    layer = Layer(INT4, (3, 72, 40), target.device)
    moe = moefuse.FusedMoE(Routing(2), layer.experts)
    call = random_call(layer, 2, target.dtype)
    moe(*call)
    first = len(launches)
    moe(*call)
    assert 0 < first == len(launches) - first <= 5
