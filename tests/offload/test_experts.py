"""Offloaded layers against float64 arithmetic, with the real worker thread on the other side."""

import gc
import itertools
import math
import multiprocessing
import threading
import time

import psutil
import pytest
import torch
from torch import nn

import moefuse
from moefuse import Activation, formats, layers, offload
from moefuse.backends.cpu.huge_pages import empty_bytes
from tests.support.cases import (
    ACT_ORDER,
    FP8,
    INT4,
    MXFP4,
    NVFP4,
    ON_GPU,
    Kind,
    Layer,
    tolerance,
    worst_row_error,
)
from tests.support.processes import slow

# The interpreter takes a second for a call.
slow_without_gpu = pytest.mark.gpu if ON_GPU else slow
SIZES = 6, 128, 64
FETCH_ALL, COMPUTE_ALL, EVEN = (1, math.inf, 0), (math.inf, 1, 0), (1, 1, 0)


class Model:
    """Layers behind one cache of so many slots."""

    def __init__(self, card, cases, slots, activations=None, batch_invariant=False):
        from moefuse.offload.slots import slot_bytes

        self.cases, self.dtype = cases, card.dtype
        self.device = torch.device("cuda:0" if card.device == "cuda" else "cpu")
        wanted = formats.parse_activations(activations)
        self.layers = nn.ModuleList(
            offload.OffloadedExperts(case.experts, self.device, wanted)._set_batch_invariant(
                batch_invariant
            )
            for case in cases
        )
        self.cache = offload.attach_cache(self.layers, slots * slot_bytes(self.layers[0]._banks[0]))

    def set_costs(self, costs):
        self.cache.set_costs([costs] * len(self.cache.pools))

    def run(self, layer, x, weights, ids):
        given = (each.to(self.device) for each in (weights, ids))
        return moefuse.fused_experts(x.to(self.device), self.layers[layer], *given).cpu()

    def error(self, layer, tokens, top_k=2):
        inputs = self.cases[layer].inputs(tokens, top_k, self.dtype)
        return worst_row_error(self.run(layer, *inputs), self.cases[layer].expected(*inputs))


def error_on_either_side(case, y, x, weights, ids):
    """Of the worst row, whichever of its experts the CPU has computed, with int8 activations."""
    sides = [
        [case.expected(x, weights[:, [at]], ids[:, [at]], rule) for rule in (None, INT4.int8_rule)]
        for at in range(ids.shape[1])
    ]
    sums = torch.stack([sum(parts) for parts in itertools.product(*sides)])
    return ((y - sums).norm(dim=-1) / sums.norm(dim=-1)).amin(0).nan_to_num(math.inf).max().item()


def assert_right(case, activations, calls):
    """`calls` has a result and its inputs for each. The documented limits are for all together."""
    y, *inputs = map(torch.cat, zip(*calls, strict=True))
    expected = case.expected(*inputs)
    if activations == "float":
        assert worst_row_error(y, expected) < 0.03
    else:
        assert worst_row_error(y.flatten(), expected.flatten()) < 0.04
        assert error_on_either_side(case, y, *inputs) < 0.02


def two_layers(card, slots, **options):
    return Model(card, [Layer(INT4, SIZES, "cpu") for _ in range(2)], slots, **options)


@pytest.mark.parametrize(
    ("slots", "activations"),
    [
        (0, "float"),
        (5, None),
        *(pytest.param(each, "float", marks=slow_without_gpu) for each in (2, 12)),
    ],
)
def test_every_size_of_cache_with_evictions_under_way(card, slots, activations):
    model = two_layers(card, slots, activations=activations)
    model.set_costs(EVEN)
    for _ in range(1 if card.device == "cpu" else 10):
        for layer, tokens in (0, 1), (1, 1), (0, 3), (1, 1):
            case = model.cases[layer]
            y = model.run(layer, *(inputs := case.inputs(tokens, 2, card.dtype)))
            error = worst_row_error(y, case.expected(*inputs))
            if activations is None:
                error = error_on_either_side(case, y, *inputs)
            assert error < tolerance(card.dtype)
    single, several = model.cache.take_tallies()
    assert 0 < single.fetched < single.missed <= single.used and several.used


@slow_without_gpu
def test_a_long_batch_is_streamed_in_waves(card):
    model, is_real = two_layers(card, 4), card.device == "cuda"
    model.set_costs(COMPUTE_ALL if is_real else FETCH_ALL)  # on a GPU, too long for the CPU
    case = model.cases[1]
    inputs = case.inputs(70_000 if is_real else 33, 2, card.dtype)
    y, expected = model.run(1, *inputs), case.expected(*inputs)
    # The worst of so many rows is rare enough to need the resident layer for a yardstick.
    x, *choices = (each.to(model.device) for each in inputs)
    resident = moefuse.fused_experts(x, case.experts.to(model.device), *choices).cpu()
    assert worst_row_error(y, expected) < 1.5 * worst_row_error(resident, expected)
    assert model.cache.take_tallies()[1].fetched >= 6


@slow_without_gpu
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (MXFP4, {"activation": Activation("gpt_oss", 7, 1.702), "biased": True}),
        (ACT_ORDER, {"down_kind": FP8}),
        (Kind("bfloat16"), {"gated": False, "activation": Activation("relu2")}),
        (NVFP4, {"up_kind": Kind("int8", None), "biased": True}),
    ],
    ids=["biased", "act-order", "ungated", "unlike-up"],
)
def test_formats_on_both_sides(card, kind, options):
    model = Model(card, [Layer(kind, (4, 192, 96), "cpu", **options)], 2)
    model.set_costs(EVEN)
    assert model.error(0, 1, top_k=4) < tolerance(card.dtype, int8_activations=True)
    assert model.cache.take_tallies()[0] == (4, 4, 4 if "up_kind" in options else 2)


@slow_without_gpu
@pytest.mark.parametrize(("kind", "activations"), [(INT4, "int8"), (FP8, "fp8")], ids=str)
def test_eight_bits_that_are_asked_for(card, kind, activations):
    case = Layer(kind, (6, 256, 128), "cpu", activation_dtype="float")
    model = Model(card, [case], 4, activations)
    inputs = case.inputs(2 if card.device == "cpu" else 40, 2, card.dtype)
    y = model.run(0, *inputs)
    stored = (formats.to_device(each, model.device) for each in case.stored)
    resident = moefuse.Experts.from_quantized(*stored, activation_dtype=activations)
    x, *choices = (each.to(model.device) for each in inputs)
    assert worst_row_error(y, moefuse.fused_experts(x, resident, *choices).cpu()) < 0.01
    assert worst_row_error(y, case.expected(*inputs)) > 0.01


def test_eight_bits_that_do_not_suit_are_refused_at_the_first_layer(card):
    experts, device = Layer(NVFP4, SIZES, "cpu").experts, torch.device(card.device)
    with pytest.raises(ValueError, match="needs int4 or int8 weights"):
        offload.OffloadedExperts(experts, device, formats.parse_activations("int8"))


def test_experts_of_several_formats_in_a_layer(card):
    first, second = Layer(INT4, (3, 128, 64), "cpu"), Layer(Kind("int8", 64), (3, 128, 64), "cpu")
    for name in "gate", "up", "down":
        getattr(first, name)[1] = getattr(second, name)[1]

    def read(run):
        stored = second.stored if run.start == 1 else first.stored
        return tuple(formats.map_tensors(each, lambda tensor: tensor[run]) for each in stored)

    first.experts = layers.pack_experts(read, 3, torch.device("cpu"), kinds="aba")
    model = Model(card, [first], 0)
    model.set_costs(EVEN)
    assert model.error(0, 1, top_k=3) < tolerance(card.dtype, int8_activations=True)


def test_ids_that_name_no_expert_add_nothing(card):
    model = two_layers(card, 2)
    model.set_costs(EVEN)
    x, weights, _ = model.cases[0].inputs(2, 3, card.dtype)
    ids = torch.tensor([[-1, 2**32 + 1, 6], [5, 5, 0]])
    y, expected = model.run(0, x, weights, ids), model.cases[0].expected(x, weights, ids)
    assert not y[0].any() and worst_row_error(y[1:], expected[1:]) < 0.03


@slow_without_gpu
def test_batch_invariant_bits_do_not_depend_on_the_cache(card):
    model = two_layers(card, 4, batch_invariant=True)
    model.set_costs(COMPUTE_ALL)  # which it must ignore
    x, weights, ids = model.cases[0].inputs(3 if card.device == "cpu" else 100, 3, card.dtype)
    alone = model.run(0, x[:1], weights[:1], ids[:1])
    assert worst_row_error(alone, model.cases[0].expected(x, weights, ids)[:1]) < tolerance(
        card.dtype
    )
    assert torch.equal(model.run(0, x, weights, ids)[:1], alone)
    assert all(each.fetched == each.missed for each in model.cache.take_tallies())


def test_an_interrupted_call_leaves_no_slot_half_filled(card, monkeypatch):
    model = two_layers(card, 4)
    inputs = model.cases[0].inputs(1, 4, card.dtype)
    model.set_costs(EVEN)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("moefuse.offload.slots.fetch", interrupt)
        model.run(0, *inputs)
    assert worst_row_error(model.run(0, *inputs), model.cases[0].expected(*inputs)) < 0.03


def _post_and_collect(model, layer):
    from moefuse.offload.plan import Waves

    x, *choices = (each.to(model.device) for each in model.cases[0].inputs(1, 2, model.dtype))
    mailbox = model.cache.mailbox
    plan = mailbox.post(layer, SIZES[0], Waves(1, 2, False), x, *choices)
    mailbox.collect(plan, x, x)
    return x.cpu()


def test_a_failure_of_the_worker_ends_the_wait_and_is_raised(card):
    model = two_layers(card, 2)
    assert _post_and_collect(model, layer=9).isnan().all()
    with pytest.raises(RuntimeError, match=r"no such layer.*load the model again"):
        model.error(0, 1)


def test_a_silent_worker_is_not_awaited_for_ever(card):
    model = two_layers(card, 2)
    mailbox = model.cache.mailbox
    # The words that the GPU polls are now some that the worker never sees.
    deaf = torch.zeros_like(mailbox._on_device[0])
    mailbox._on_device, mailbox.polls = (deaf, *mailbox._on_device[1:]), 50
    assert _post_and_collect(model, layer=0).isnan().all()
    mailbox.on_host[0][8] = deaf[8]
    with pytest.raises(RuntimeError, match="gave up waiting"):
        model.error(0, 1)


def test_an_idle_worker_sleeps_and_ends_with_its_model(card):
    process = psutil.Process()
    cases = [Layer(INT4, SIZES, "cpu")]
    Model(card, cases, 2).error(0, 1)  # whatever else starts threads has done so
    gc.collect()
    before = {each.id for each in process.threads()}
    model = Model(card, cases, 2)
    time.sleep(0.3)

    def seconds():
        own = (each for each in process.threads() if each.id not in before)
        return sum(each.user_time + each.system_time for each in own)

    start = seconds()
    time.sleep(0.4)
    assert seconds() - start < 0.05 and process.num_threads() > len(before)
    del model
    assert {each.id for each in process.threads()} <= before


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_child_gets_no_copy_of_the_experts(gpu_target):
    from moefuse.offload.pinning import share

    model, size = two_layers(gpu_target, 2, activations="float"), 256 << 20
    model.set_costs(EVEN)

    def bytes_of_a_child():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        try:
            return psutil.Process(child.pid).memory_info().rss
        finally:
            child.kill()
            child.join()

    before = bytes_of_a_child()
    shared = share(empty_bytes(1, size).fill_(3), model.device)
    assert bytes_of_a_child() - before < size / 2
    assert shared.on_device[0, -1] == 3 and model.error(0, 3) < 0.03


def test_it_refuses_to_move_or_to_cut_a_gradient(card):
    model = two_layers(card, 2)
    x, weights, ids = model.cases[0].inputs(1, 2, card.dtype)
    with pytest.raises(RuntimeError, match="no derivative"):
        model.run(0, x.requires_grad_(), weights, ids)
    with pytest.raises(RuntimeError, match="cannot leave"):
        model.layers.to("meta")


@pytest.mark.gpu
@pytest.mark.parametrize("activations", ["float", None])
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_graph_follows_new_routing(gpu_target, tokens, activations):
    from moefuse.offload.warm_up import warm_up
    from moefuse.runtime.graphs import Recorder

    cases = [Layer(INT4, (32, 512, 256), "cpu") for _ in range(2)]
    model, calls = Model(gpu_target, cases, 20, activations), ([], [])
    warm_up(model.cache, model.dtype)
    model.set_costs(EVEN)
    x, *choices = held = [each.cuda() for each in model.cases[0].inputs(tokens, 2, model.dtype)]
    replay = Recorder().record(
        lambda: [moefuse.fused_experts(x, each, *choices) for each in model.layers]
    )
    for _ in range(50):
        inputs = model.cases[0].inputs(tokens, 2, model.dtype)
        for target, values in zip(held, inputs, strict=True):
            target.copy_(values)
        for own, y in zip(calls, replay(), strict=True):
            own.append((y.cpu(), *inputs))
    for case, own in zip(cases, calls, strict=True):
        assert_right(case, activations, own)
    tally = model.cache.take_tallies()[tokens > 1]
    assert 0 < tally.fetched < tally.missed < tally.used


@pytest.mark.gpu
@pytest.mark.parametrize("activations", ["float", None])
def test_threads_and_streams_take_turns(gpu_target, activations):
    model, calls = two_layers(gpu_target, 3, activations=activations), ([], [])
    model.set_costs(EVEN)

    def work(layer):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(30):
                inputs = model.cases[layer].inputs(3, 2, model.dtype)
                calls[layer].append((model.run(layer, *inputs), *inputs))

    threads = [threading.Thread(target=work, args=[layer]) for layer in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for case, own in zip(model.cases, calls, strict=True):
        assert len(own) == 30
        assert_right(case, activations, own)
