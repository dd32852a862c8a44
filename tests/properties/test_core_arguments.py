"""No argument from Python can crash the core.

Each binding gets a right call, and then that call with one thing wrong. It may raise or give
nonsense. A stray access that would pass unnoticed here stops the run under `.ci/sanitize`.
"""

import contextlib
import gc
import inspect
import itertools
import math

import pytest
import torch

import moefuse
from moefuse import Activation, Routing
from moefuse.backends.decoder import (
    Branch,
    DeltaNetWeights,
    Dense,
    GQAWeights,
    LayerWeights,
    MLAWeights,
    Norm,
    Rotation,
    Sparse,
)
from moefuse.layers import packing
from moefuse.spec import GQA, MLA, GatedDeltaNet, LayerSpec
from tests.support.cases import ACT_ORDER, FP8, INT4, MXFP4, NVFP4, Kind, Layer

# RuntimeError is PyTorch's own, for a tensor that has no address or strides.
REFUSALS = TypeError, ValueError, RuntimeError
NUMBERS = [-(2**63), -(2**31), -1, 0, 1, 2, 3, 17, 1025, 2**24 + 1, 2**31 - 1, 2**63 - 1, 2**64]
FLOATS = [0.0, -1.0, 1e-45, 3e38, math.inf, math.nan]
TYPES = [torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool]


@pytest.fixture
def core(cpu_kernels):
    from moefuse.backends.cpu import core

    return core


@pytest.fixture
def kernels(core, cpu_target):
    return core._core.kernels_named(cpu_target.name)


def with_storage_of(tensor, size):
    """As sharded training leaves a parameter: its shape stays, and its memory goes."""
    copy = torch.cat([tensor.flatten()] * 2)[tensor.numel() :].view(tensor.shape)
    copy.untyped_storage().resize_(size)
    return copy


def misaligned(tensor):
    raw = bytearray(b"\0" + tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return torch.frombuffer(raw, dtype=tensor.dtype, offset=1).view(tensor.shape)


def wrong_tensors(tensor):
    flat = tensor.flatten()
    yield from (flat[:-1].clone(), flat[:0], torch.cat([flat, flat]), tensor.numpy)
    yield from (tensor.to(dtype) for dtype in TYPES)
    yield from (tensor.to("meta"), tensor.to_sparse(), flat[:1].clone().expand(tensor.shape))
    yield from (torch.stack([tensor, tensor], -1)[..., 0], misaligned(tensor))
    yield from (with_storage_of(tensor, size) for size in (0, 2 * tensor.nbytes - 1))
    short = flat[:-1].clone()
    short.numel = tensor.numel
    yield short
    if tensor.is_floating_point():
        yield from (torch.full_like(tensor, value) for value in (math.nan, -math.inf, 6e4))
        return
    limits = torch.iinfo(tensor.dtype)
    yield from (torch.full_like(tensor, value) for value in (limits.min, limits.max, 0))
    yield from (tensor - 1, tensor + 1, tensor.flip(-1))


def wrong_values(value):
    """Things to pass in place of `value`, each differing from it in one place."""
    yield from (None, "text", -1, 0.5, (), object())
    if isinstance(value, torch.Tensor):
        yield from wrong_tensors(value)
    elif isinstance(value, tuple):
        posing = type("Posing", (tuple,), {"__len__": lambda _: len(value)})
        yield from (value[:-1], (*value, *value[-1:]), list(value), posing())
        for place, item in enumerate(value):
            yield from (replaced(value, place, other) for other in wrong_values(item))
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, (int, float)):
        yield from NUMBERS if isinstance(value, int) else FLOATS
    elif type(value).__module__.endswith("_core"):
        yield type(value).__new__(type(value))  # never constructed


def replaced(values, place, value):
    return *values[:place], value, *values[place + 1 :]


def tensors_in(value, path=()):
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, tuple):
        for place, item in enumerate(value):
            yield from tensors_in(item, (*path, place))


def put(values, path, value):
    return replaced(values, path[0], put(values[path[0]], path[1:], value)) if path else value


def overlapping(arguments, written):
    """The call with a tensor that it writes laid over each of its other tensors."""
    found = list(tensors_in(arguments))
    for pair in itertools.permutations(found, 2):
        if pair[0][0][0] not in written:
            continue
        for shift in 0, pair[0][1].element_size():
            memory = torch.zeros(sum(tensor.nbytes for _, tensor in pair) + 8, dtype=torch.uint8)
            changed = arguments
            for (path, tensor), start in zip(pair, (shift, 0), strict=True):
                view = memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                changed = put(changed, path, view.copy_(tensor))
            yield changed


def assert_survives(function, *arguments, written=()):
    function(*arguments)
    refused = 0
    for wrong in itertools.chain(wrong_values(arguments), overlapping(arguments, written)):
        if type(wrong) is tuple:
            try:
                function(*wrong)
            except REFUSALS:
                refused += 1
    assert refused >= 3 * len(arguments)


pytestmark = pytest.mark.filterwarnings("ignore:nanobind:RuntimeWarning")  # "never constructed"


def test_every_binding_is_tried_here(core):
    source = inspect.getsource(inspect.getmodule(assert_survives))
    public = {name: value for name, value in vars(core._core).items() if name[0] != "_"}
    methods = [name for each in public.values() if isinstance(each, type) for name in vars(each)]
    assert not [name for name in (*public, *methods) if name[0] != "_" and f".{name}" not in source]


def test_choosing_kernels_and_threads(core):
    assert_survives(core._core.kernels_named, core._core.fastest_kernels())
    assert not (core._core.is_amx_withheld() and core._core.fastest_kernels() == "amx")
    assert isinstance(core._core.is_threaded, bool)
    threads = torch.get_num_threads()
    for call in (
        core._core.stop_thread_pool,
        *[core._core.start_thread_pool] * 2,
        *[core._core.stop_thread_pool] * 2,
    ):
        call()
    assert torch.get_num_threads() == threads
    with pytest.raises(TypeError):
        core._core.Kernels()


def test_unpacking(core):
    words, codes = torch.ones(2, 5, 18, dtype=torch.int32), torch.zeros(2, 18, 40).byte()
    assert_survives(core._core.nibbles_along_rows, words, 5, 18, codes, written=[3])
    assert_survives(core._core.nibbles_across_rows, words, 5, 18, codes, written=[3])
    order = torch.arange(40, dtype=torch.int32).repeat(2, 1)
    assert_survives(core._core.take_columns, codes, order, 40, codes.clone(), written=[3])
    words, codes = torch.ones(3, 10, dtype=torch.int32), torch.zeros(3, 64).byte()
    assert_survives(core._core.unfold_zeros, words, 32, codes, codes[:, :2].clone(), written=[2, 3])


def test_reading(kernels):
    assert_survives(kernels.sum_words, torch.ones(3, 64, dtype=torch.int32))


def test_rounding(kernels):
    codes, zeros = (torch.zeros(3, width, dtype=torch.uint8) for width in (144, 2))
    results = codes, torch.ones(3, 2, dtype=torch.bfloat16), zeros
    for fractions in (1.0,), (0.9,) * 32:
        arguments = torch.randn(3, 144), 144, 128, 4, fractions, 0.5, *results
        assert_survives(kernels.round, *arguments, written=[6, 7, 8])


def test_routing(core, kernels):
    def route(logits, experts, rule, *others):
        kernels.route(logits, experts, core._core.Routing(*rule), *others)

    rule, results = (2, 1, True, 4, 2, 1, 2.5, 1e-6), (torch.ones(3, 2), torch.ones(3, 2).int())
    assert_survives(route, torch.randn(3, 8), 8, rule, torch.zeros(8), *results, written=[4, 5])


@pytest.mark.parametrize("kind", [ACT_ORDER, FP8, NVFP4, MXFP4, Kind("float32")], ids=str)
def test_packing_and_products(core, kernels, kind):
    bank = Layer(kind, (3, 80, 24), "cpu", gated=False, biased=True).experts._packed()[0]
    matrix, layout = bank.gate_up, core.native_layout(bank.gate_up.layout)
    weight = packing.unpack(matrix)
    parts = weight, None, None, None
    if not isinstance(weight, torch.Tensor):
        scales = weight.scales.view(torch.uint8) if kind.element == "fp4" else weight.scales
        parts = weight.codes, scales, weight.zeros, weight.global_scale
    assert_survives(layout.pack, *parts, matrix.data.clone(), written=[4])
    assert_survives(layout.unpack, *parts, matrix.data.clone(), written=[0, 1, 2, 3])
    x, ids, out = torch.randn(3, 80), torch.tensor([0, 2, 1]), torch.empty(3, 24)
    assert_survives(kernels.products, x, core.native_matrix(matrix), ids, out, written=[3])


def test_layers(core, kernels):
    bank = Layer(ACT_ORDER, (4, 80, 24), "cpu", biased=True).experts._packed()[0]
    fields, x = core.native_bank(bank, torch.arange(4)), torch.randn(3, 80)
    weights, ids, out = torch.ones(3, 2), torch.ones(3, 2, dtype=torch.int32), torch.empty(3, 80)
    assert_survives(kernels.experts, x, fields, weights, ids, out, written=[4])
    router = torch.randn(3, 4), core.native_routing(Routing(2)), torch.zeros(4)
    assert_survives(kernels.moe, x, fields, *router, out, written=[5])
    assert_survives(kernels.linear, x, core.native_matrix(packed(80, 80)), out, written=[2])

    def activated(*activation):
        kernels.experts(
            x, replaced(fields, 2, core._core.Activation(*activation)), weights, ids, out
        )

    assert_survives(activated, 0, 7.0, 1.0)


def test_any_layout_runs_on_any_bytes(core, kernels):
    def run(*fields):
        layout, (*_, rows, columns, _) = core._core.Layout(*fields), fields
        assert layout.groups > 0
        data = torch.randint(256, (layout.expert_bytes,), dtype=torch.uint8)
        for int8 in False, True:
            kernels.linear(torch.ones(columns), (layout, data, None, int8, None), torch.empty(rows))

    assert_survives(run, 0, 64, 3, True, 1, 3, 144, False)


def packed(rows, columns):
    return moefuse.Linear.from_dense(torch.randn(rows, columns), quantize="int4")._packed()


def norm(width):
    return Norm(torch.ones(width), 1.0)


def attention_layer(name, tokens):
    """Its kind, its weights with every optional part, and its cache."""
    rotation, out = Rotation(torch.ones(8), 1.0), packed(32, 32)
    if name == "grouped":
        products, norms = (
            (packed(64, 32), packed(16, 32), packed(16, 32), out),
            map(norm, (32, 16, 16)),
        )
        own = GQAWeights(*products, rotation, *norms, torch.ones(2), True)
        return GQA(2, 1, 16, 16, scale=1), own, tuple(torch.zeros(tokens, 1, 16) for _ in "kv")
    if name == "latent":
        queries, latent = (packed(16, 32), norm(16), packed(64, 16)), (packed(48, 32), norm(32))
        own = MLAWeights(*queries, *latent, packed(64, 32), out, rotation, 16, 16)
        return MLA(2, 16, 32, scale=1), own, (torch.zeros(tokens, 1, 48),)
    kind, inputs = (
        GatedDeltaNet(1, 2, 16, 16, taps=2),
        [packed(rows, 32) for rows in (64, 32, 2, 2)],
    )
    own = DeltaNetWeights(inputs, torch.ones(64, 1, 2), torch.ones(2), torch.ones(2), norm(16), out)
    return kind, own, (torch.zeros(3, kind.state),)


class Model:
    """The arguments of a decoder of one layer, of its cache, and of a step."""

    def __init__(self, core, kernels, attention="grouped", tokens=3):
        from moefuse.backends.cpu.fields import Experts, LayerFields

        kind, own, cache = attention_layer(attention, tokens)
        layer = LayerWeights(norm(32), own, norm(32), None, None)
        if attention == "grouped":
            branch = Branch(norm(32), 1.0, torch.ones(4), norm(32), norm(32))
            sparse = Sparse(torch.randn(4, 32), torch.ones(4), None, branch)
            dense = Dense(
                packed(48, 32), packed(48, 32), packed(32, 48), torch.ones(1, 32), norm(32)
            )
            layer = LayerWeights(
                norm(32), own, norm(32), sparse, dense, norm(32), norm(32), torch.ones(1)
            )
        bank = Layer(INT4, (4, 32, 16), "cpu").experts._packed()[0]
        experts = Experts(bank, Routing(2), torch.zeros(4), torch.arange(4))
        fields = LayerFields(lambda matrix: matrix, lambda sparse: experts, [None])
        layers = (fields(LayerSpec(kind, routing=None, dense=Activation()), layer),)
        self._core, self._kernels, self.caches = core._core, kernels, (cache,)
        self.weights = layers, norm(32), core.native_matrix(packed(10, 32)), *[1.0] * 4, False
        places = torch.arange(tokens)
        spans, logits = torch.stack([0 * places, places + 1], 1), torch.empty(tokens, 10)
        x, self.logits = torch.randn(tokens, 32), logits
        trace = torch.randn(1, tokens, 32), torch.empty(1, tokens, 32)
        states = (
            tuple(map(torch.tensor, ([1, tokens], [0, 1], [0, 2]))) if attention == "delta" else ()
        )
        self.tokens = x, places, ((places, places, spans),), states, places, logits, trace

    def build(self, weights, caches):
        decoder = self._core.Decoder(self._kernels, *weights)
        return decoder, self._core.Cache(decoder, caches)


@pytest.mark.parametrize("attention", ["grouped", "latent", "delta"])
def test_building_a_decoder(core, attention):
    model = Model(core, core._core.kernels_named(core._core.fastest_kernels()), attention)

    def build_and_step(*arguments):
        decoder, cache = model.build(*arguments)
        decoder.step(cache, *model.tokens)

    assert_survives(build_and_step, model.weights, model.caches, written=[1])


@pytest.mark.parametrize(
    ("attention", "tokens"),
    [("grouped", 3), ("grouped", 14), ("latent", 3), ("latent", 130), ("delta", 3)],
)
def test_a_step(core, kernels, attention, tokens):
    model = Model(core, kernels, attention, tokens)
    decoder, cache = model.build(model.weights, model.caches)
    assert_survives(core._core.Decoder.step, decoder, cache, *model.tokens, written=[7, 8])


def test_a_decoder_outlives_the_owners_of_its_tensors(core, kernels):
    model = Model(core, kernels)
    decoder, cache = model.build(model.weights, model.caches)
    decoder.step(cache, *model.tokens)
    tokens, expected = model.tokens, model.logits.clone()
    for _, tensor in tensors_in((model.weights, model.caches)):
        tensor.data = torch.zeros_like(tensor)
    del model, tensor
    core.native_layout.cache_clear()
    gc.collect()
    decoder.step(cache, *tokens)
    assert torch.equal(tokens[-2], expected)


def test_a_step_refuses_memory_that_was_freed_under_it(core, kernels):
    model = Model(core, kernels)
    for _, tensor in tensors_in((model.weights, model.caches)):
        decoder, cache = model.build(model.weights, model.caches)
        storage = tensor.untyped_storage()
        storage.resize_(2 * storage.nbytes())
        with pytest.raises(ValueError, match="was resized"):
            decoder.step(cache, *model.tokens)


def test_an_object_cannot_be_constructed_twice(core, kernels):
    model = Model(core, kernels)
    decoder, cache = model.build(model.weights, model.caches)
    with contextlib.suppress(TypeError):
        cache.__init__(decoder, ())
    decoder.step(cache, *model.tokens)
    assert model.logits.isfinite().all()


def test_planning_a_pool_of_slots(core):
    pool, plan = core._core.SlotPool([4, 3], 2), torch.zeros(40, dtype=torch.int32)
    assert_survives(core._core.SlotPool, (4, 3), 2)
    assert_survives(pool.plan, 1, (1, 0, 2), 2, (2, 1, False), (1.0, 1.0, 0.5), plan)


def test_starting_a_worker(core, cpu_kernels):
    kernels = core._core.kernels_named("portable")
    bank = core.native_bank(Layer(INT4, (3, 64, 64), "cpu").experts._packed()[0], None)
    words = (torch.zeros(size, dtype=torch.int32) for size in (64, 8, 40))
    mailbox = *words, *(torch.zeros(size) for size in (8, 64, 64))
    arguments = kernels, 1, mailbox, (core._core.SlotPool([3], 2),), ((0, 0, bank),)
    worker = core._core.Worker(*arguments)
    assert_survives(worker.set_costs, 0, (1.0, 1.0, 0.0))
    worker.clear()
    assert worker.take_totals() == ((0, 0, 0), (0, 0, 0), 0) and not worker.failure()
    assert core._core.strides_of(bank[0][0])["tiles"] == 1
    del worker
    assert_survives(core._core.Worker, *arguments)
