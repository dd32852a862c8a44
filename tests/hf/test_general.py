"""The general path: what a GPU runs, tried here too, and the layers that it must turn away."""

import pytest
import torch

from moefuse.backends.reference import attention as reference
from moefuse.hf import planning
from moefuse.hf.general import serial
from moefuse.hf.general.batched import BatchedRunner
from moefuse.hf.twin import twin_of
from moefuse.models.decoders import DECODERS
from moefuse.runtime.engine import Engine
from moefuse.runtime.graphs import host_operation
from moefuse.runtime.requests import Limits, Request
from moefuse.runtime.sizing import for_one
from moefuse.spec import Shard
from tests.support.cases import ON_GPU, gpu_if_any, worst_row_error
from tests.support.engines import (
    answer,
    assert_as_stock,
    load_pair,
    mixed_requests,
    start,
)
from tests.support.models import QWEN4_FAMILIES

pytestmark = gpu_if_any

NARROW = {"num_attention_heads": 2, "num_key_value_heads": 2}  # for the interpreter's sake


@pytest.mark.parametrize("family", ["mistral4", "qwen3_5_moe_text"])
def test_padded_steps_that_run_ahead_on_the_gpus_kernels(tmp_path, family):
    kernels = pytest.importorskip("moefuse.backends.gpu.attention", exc_type=ImportError)
    model, stock = load_pair(tmp_path, family, **NARROW)
    runner = BatchedRunner(twin_of(model), kernels, uses_graphs=True)
    sizes = for_one(runner.layout, 32, 8, False)
    pages = dict.fromkeys(sizes.pages, 8)
    engine = Engine(runner, type(sizes)(32, 3, 8, pages, 3 * sizes.states, False), Shard())
    runner._graph_sizes = [3]
    requests = mixed_requests([2, 9], 2)
    assert_as_stock(stock, requests, answer(engine, requests))


@pytest.mark.parametrize("family", QWEN4_FAMILIES[:1] or ["deepseek_v32"])
def test_a_static_cache_grows_and_keeps_a_conversation(tmp_path, monkeypatch, family):
    monkeypatch.setattr(serial, "_LEAST_CAPACITY", 16)
    monkeypatch.setattr(serial, "host_operation", lambda *arguments: None)
    # With few heads, many of the indexer's scores would tie at zero.
    sparse = (
        {"indexer_budget": 16, "indexer_n_heads": 24}
        if family in QWEN4_FAMILIES
        else {"index_topk": 100}
    )
    model, stock = load_pair(tmp_path, family, **sparse)
    runner = serial.StaticRunner(twin_of(model))
    engine = Engine(runner, for_one(runner.layout, 100, 12, True), Shard())
    (first,) = mixed_requests([29], 8)
    (tokens,) = answer(engine, [first])
    later = [Request(1, [*first.prompt, *(each.id for each in tokens), 5], 3, logprobs=1)]
    later += mixed_requests([3], 2)
    assert_as_stock(stock, [first, *later], [tokens, *answer(engine, later)])
    assert engine.scheduler.cache.shared_tokens == 32 * (family in QWEN4_FAMILIES)


@pytest.mark.parametrize("family", ["llama", "gemma4_text", (QWEN4_FAMILIES or ["qwen3_next"])[0]])
def test_norms_are_fused_whatever_their_gain(tmp_path, family):
    norms = pytest.importorskip("moefuse.hf.general.norms", exc_type=ImportError)
    model, _ = load_pair(tmp_path, family)
    norms.fuse_norms(twin := twin_of(model))
    for name, stock in model.named_modules():
        fused = twin.get_submodule(name)
        assert ("forward" in vars(fused)) == type(stock).__name__.endswith("RMSNorm")
        if "forward" in vars(fused) and "layers.0" in name:
            width = len(stock.weight) if hasattr(stock, "weight") else 32
            x = torch.randn(2, width, device=model.device, dtype=model.dtype)
            assert worst_row_error(fused(x), stock(x)) < 2e-3
            for weight in stock.parameters():
                weight.data.mul_(3)
            assert worst_row_error(fused(x), stock(x)) < 2e-3


TURNED_AWAY = {
    "rotary embedding changes": (
        "mixtral",
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "attention interface": ("bloom", {}),
}


@pytest.mark.filterwarnings("ignore:decoding without")
@pytest.mark.parametrize("reason", TURNED_AWAY)
def test_layers_that_pages_cannot_serve_say_so_and_answer(tmp_path, reason):
    family, changes = TURNED_AWAY[reason]
    with pytest.warns(match=f"one request at a time.*({reason}|paged attention)"):
        engine, stock = start(tmp_path, family, **changes)
    requests = mixed_requests([5, 90], 3)
    assert_as_stock(stock, requests, answer(engine, requests))


@pytest.mark.filterwarnings("ignore:answering one")
def test_layers_that_resume_only_for_one_token_get_whole_prompts(tmp_path, monkeypatch):
    model, stock = load_pair(tmp_path, "qwen3_next")
    monkeypatch.delitem(DECODERS, "qwen3_next")
    kind = type(model.model.layers[0].linear_attn)
    forward = kind.forward

    def forgetful(module, hidden_states, *arguments, **options):
        cache = options.get("cache", options.get("cache_params"))
        if cache is not None and hidden_states.shape[1] > 1:
            cache.layers[0].reset()
        return forward(module, hidden_states, *arguments, **options)

    monkeypatch.setattr(kind, "forward", forgetful)
    engine = planning.serving_engine(model, Limits(200, 3, 20))
    assert engine.runner.layout.batches and not engine.runner.layout.resumes
    requests = mixed_requests([50, 40], 3)
    assert_as_stock(stock, requests, answer(engine, requests))


@pytest.mark.skipif(ON_GPU, reason="a GPU does not use the reference")
def test_paged_attention_that_differs_from_the_model_is_not_used(tmp_path, monkeypatch):
    slots = reference._slots
    monkeypatch.setattr(reference, "_slots", lambda *arguments: slots(*arguments).flip(0))
    with pytest.warns(match="one request at a time.*differs from transformers'"):
        engine, _ = start(tmp_path, "olmoe")
    assert engine.sizes.max_num_seqs == 1


def test_what_a_graph_cannot_replay_is_named():
    x = torch.arange(4.0, device="cuda" if ON_GPU else "cpu")
    ids = x.long()
    assert host_operation(lambda: x[ids] * torch.where(x > 1, x, 0).sum(), x.device) is None
    for waits in (
        lambda: x.repeat_interleave(ids),
        lambda: bool(x[0]),
        lambda: x[x > 1],
        x.nonzero,
        lambda: x.new_tensor([1, 2]),
    ):
        assert host_operation(waits, x.device)
