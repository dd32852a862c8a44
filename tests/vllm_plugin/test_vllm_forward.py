"""What vLLM calls on a forward pass, on a stand-in for its layers: compiled, and replayed."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import moefuse
from moefuse import formats, layers
from moefuse.formats import FLOAT_ACTIVATIONS
from moefuse.layers import sharding
from moefuse.spec import Shard
from moefuse.vllm_plugin import forward
from tests.support import cases
from tests.support.cases import (
    ACT_ORDER,
    FP8,
    INT4,
    Layer,
    random_weight,
    tolerance,
    worst_row_error,
)

EXPERTS, HIDDEN, WIDTH = 6, 256, 384  # three groups, so two tensor ranks are uneven
ROUTING = moefuse.Routing(2, scoring="sigmoid", routed_scale=1.5)
RANKS = 2


@pytest.fixture(params=["portable", pytest.param("hopper", marks=pytest.mark.gpu)])
def compiling_target(request, force_backend):
    torch.compiler.reset()
    return force_backend(request.param)


class Experts(forward.ExpertsForward):
    def __init__(self, is_padding):
        self.is_padding = is_padding

    def _padding(self, rows):
        return self.is_padding


class Model:
    """Two ranks' layers as the plugin leaves them, run in turn and summed as vLLM sums them."""

    def __init__(self, target, by_expert):
        self.device, self.dtype = torch.device(target.device), target.dtype
        self.whole = Layer(INT4, (EXPERTS, HIDDEN, WIDTH), target.device)
        self.bias = torch.rand(EXPERTS, device=self.device) / 4
        self.unrouted, self.routed, self.by_rows, self.by_columns = (
            [nn.Module() for _ in range(RANKS)] for _ in range(4)
        )
        query, self.query = random_weight(INT4, (128, HIDDEN), target.device)
        key, self.key = random_weight(ACT_ORDER, (64, HIDDEN), target.device)
        self.dense_bias = torch.randn(64, device=self.device).to(self.dtype)
        for rank in range(RANKS):
            shard = Shard(rank, RANKS, by_expert)
            whole = sharding.WholeExperts(self._read, EXPERTS, WIDTH, INT4.group_size)
            part = sharding.shard_experts(whole, shard, self.device, activations=FLOAT_ACTIVATIONS)
            forward.hold_experts(self.unrouted[rank], part, None, None)
            forward.hold_experts(self.routed[rank], part, ROUTING, self.bias)
            matrices = [
                layers.pack_linear(
                    formats.slice_rows(weight, rows), None, self.device, FLOAT_ACTIVATIONS
                )
                for weight, rows in ((query, shard.cut(128)), (key, shard.cut(64)))
            ]
            forward.hold_matrices(self.by_rows[rank], matrices, 96)
            columns = sharding.pack_columns(
                key, shard.cut(HIDDEN), None, self.device, FLOAT_ACTIVATIONS
            )
            forward.hold_matrices(self.by_columns[rank], [columns], 64)

    def _read(self, run, cut):
        return tuple(formats.map_tensors(each, lambda t: t[run]) for each in self.whole.stored)

    def inputs(self, tokens):
        """The last token pads the batch: vLLM leaves anything in its row, with ids of -1."""
        x, weights, ids = self.whole.inputs(tokens + 1, 2, self.dtype)
        x[-1], weights[-1], ids[-1], ids[0, 1] = math.nan, math.nan, -1, -1
        logits = torch.randn(tokens + 1, EXPERTS, device=self.device)
        logits[-1] = math.nan
        return x, weights, ids, logits, ids[:, 0] < 0

    def __call__(self, x, weights, ids, logits, is_padding):
        experts, masked, linear = Experts(None), Experts(is_padding), forward.LinearForward()
        halves, biases = x.chunk(RANKS, 1), (self.dense_bias, None)
        return (
            sum(experts.apply(each, x, weights, ids, None, None) for each in self.unrouted),
            sum(experts.apply_monolithic(each, x, logits) for each in self.routed),
            sum(masked.apply_monolithic(each, x, logits) for each in self.routed),
            torch.cat([linear.apply(each, x) for each in self.by_rows], 1),
            sum(linear.apply(self.by_columns[r], halves[r], biases[r]) for r in range(RANKS)),
        )

    def check(self, results, inputs):
        assert not results[0][-1].any() and not results[2][-1].any()
        x, weights, ids, logits, _ = (each[:-1] for each in inputs)
        query, key = (x.double() @ each.T for each in (self.query, self.key))
        routed = self.whole.expected(x, *cases.expected_route(logits, ROUTING, self.bias))
        expected = (
            self.whole.expected(x, weights, ids),
            routed,
            routed,
            torch.cat([query[:, :64], key[:, :32], query[:, 64:], key[:, 32:]], 1),
            key + self.dense_bias,
        )
        for actual, wanted in zip(results, expected, strict=True):
            assert worst_row_error(actual[:-1], wanted) < tolerance(self.dtype)


each_split = pytest.mark.parametrize("by_expert", [False, True], ids=["tensor", "expert"])


@each_split
def test_compiled_once_for_every_batch_size(compiling_target, by_expert):
    model = Model(compiling_target, by_expert)
    # Inductor would build C++ for a CPU, which takes longer than all the rest.
    backend = "inductor" if compiling_target.device == "cuda" else "aot_eager"
    compiled = torch.compile(model.__call__, fullgraph=True, backend=backend)
    with torch.inference_mode(), torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (300, 1, 5, 40):
            inputs = model.inputs(tokens)
            for tensor in inputs:
                torch._dynamo.mark_dynamic(tensor, 0)
            model.check(model(*inputs), inputs)
            model.check(compiled(*inputs), inputs)


@each_split
@torch.inference_mode()
def test_compiled_graphs_replay_from_one_pool(gpu_target, by_expert):
    """As vLLM does: the largest batch first, and every graph in the same memory."""
    torch.compiler.reset()
    model = Model(gpu_target, by_expert)
    compiled = torch.compile(model.__call__, fullgraph=True, dynamic=True)
    pool, captured = torch.cuda.graph_pool_handle(), []
    for tokens in (300, 40, 1):
        inputs, graph = model.inputs(tokens), torch.cuda.CUDAGraph()
        compiled(*inputs)
        with torch.cuda.graph(graph, pool):
            captured.append((graph, inputs, compiled(*inputs)))
    for graph, inputs, results in 2 * captured[::-1]:
        for static, fresh in zip(inputs, model.inputs(len(inputs[0]) - 1), strict=True):
            static.copy_(fresh)
        graph.replay()
        model.check(results, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@torch.inference_mode()
def test_a_checkpoints_eight_bits_follow_each_graphs_batch(force_backend, dtype):
    """One compiled graph serves all sizes, and must not keep the format that it was traced with."""
    force_backend("hopper")
    torch.compiler.reset()
    kind, asked = replace(FP8, blocks=True), formats.ActivationFormat("fp8", optional=True)
    case, device = Layer(kind, (EXPERTS, HIDDEN, WIDTH), "cuda"), torch.device("cuda:0")
    weight, values = random_weight(kind, (4096, HIDDEN), device)
    moe, dense, is_padding = nn.Module(), nn.Module(), torch.zeros(300, device=device).bool()

    def read(run, cut):
        return tuple(formats.map_tensors(each, lambda t: t[run]) for each in case.stored)

    whole = sharding.WholeExperts(read, EXPERTS, WIDTH, kind.group_size)
    part = sharding.shard_experts(whole, Shard(), device, activations=asked)
    forward.hold_experts(moe, part, ROUTING, None)
    forward.hold_matrices(dense, [layers.pack_linear(weight, None, device, asked)], 4096)

    @torch.compile(fullgraph=True, dynamic=True)
    def run(x, logits, is_padding):
        routed = Experts(is_padding).apply_monolithic(moe, x, logits)
        return routed, forward.LinearForward().apply(dense, x)

    pool, captured = torch.cuda.graph_pool_handle(), []
    for tokens in 300, 8:
        x, logits = (torch.randn(tokens, size, device=device) for size in (HIDDEN, EXPERTS))
        inputs, graph = (x.to(dtype), logits, is_padding[:tokens].clone()), torch.cuda.CUDAGraph()
        run(*inputs)
        with torch.cuda.graph(graph, pool):
            captured.append((graph, inputs, run(*inputs)))
    for graph, (x, logits, is_padding), results in 2 * captured[::-1]:
        x.normal_(), logits.normal_()
        x[-1], logits[-1], is_padding[-1] = math.nan, math.nan, True
        graph.replay()
        assert not results[0][-1].any()
        choices = cases.expected_route(logits[:-1], ROUTING)
        expected = case.expected(x[:-1], *choices), x[:-1].double() @ values.T
        least, most = (0.02, 0.12) if len(x) == 300 else (0, tolerance(dtype))
        for actual, wanted in zip(results, expected, strict=True):
            assert least < worst_row_error(actual[:-1], wanted) < most


@pytest.mark.parametrize("rows", [0, 40])
def test_a_head_is_padded_with_zeros(compiling_target, rows):
    """vLLM rounds a vocabulary up, so the last ranks may hold few of its rows, or none."""
    device, layer = torch.device(compiling_target.device), nn.Module()
    weight, values = random_weight(INT4, (40, HIDDEN), device)
    matrices = [layers.pack_linear(weight, None, device, FLOAT_ACTIVATIONS)] if rows else []
    forward.hold_matrices(layer, matrices, 64)
    x = torch.randn(3, HIDDEN, device=device).to(compiling_target.dtype)
    expected = nn.functional.pad(x.double() @ values[:rows].T, (0, 64 - rows))
    assert worst_row_error(forward.LinearForward().apply(layer, x), expected) < tolerance(x.dtype)
