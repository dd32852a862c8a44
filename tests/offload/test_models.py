"""Whole models with their experts in host memory."""

import logging
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import moefuse
from moefuse import offload
from moefuse.checkpoints import Checkpoint
from moefuse.hf import planning
from moefuse.loading import Options, inspect_checkpoint, load_checkpoint, loader
from moefuse.loading.placement import Placement
from moefuse.runtime.completion import complete
from moefuse.runtime.requests import Limits, Request
from tests.support import engines
from tests.support.models import relative_error, save_random_model, tiny_config

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def cache_of(monkeypatch):
    """Makes any model one that does not fit, with so many bytes for its cache."""

    def place(size):
        placed = Placement(1 << 20, 0, size, context=1 << 20, spare=0)
        monkeypatch.setattr(loader, "place_weights", lambda *_: placed)

    return place


def use_both_sides(cache):
    """By the measured costs, tiny experts may all go one way."""
    cache.set_costs([(1, 1, 0)] * len(cache.pools))
    cache.take_tallies()
    return cache


def test_a_checkpoint_gives_its_own_logits(card, cache_of, caplog, monkeypatch):
    monkeypatch.setattr("moefuse.offload.warm_up._ROUNDS", 1)
    cache_of(60_000)
    folder = FIXTURES / "awq_mixtral_g32_sharded"
    expected = load_file(folder / "expected.safetensors")
    with caplog.at_level(logging.WARNING):
        model = moefuse.load(folder, device=card.device, dtype="float16")
    assert "of experts in host memory" in caplog.text
    ids = expected["input_ids"][:1, :3].to(model.device)
    assert relative_error(model(ids).logits, expected["logits"][:1, :3]) < 0.04
    assert offload.cache_of(model).take_tallies()[1].missed
    with pytest.raises(RuntimeError, match="cannot leave"):
        model.to("meta")
    assert model.device.type == card.device


@pytest.mark.gpu
@pytest.mark.parametrize("size", [0, 300_000, 1 << 30])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss", "gemma4_text", "olmoe"])
def test_an_engine_answers_as_transformers_does(tmp_path, cache_of, family, size):
    cache_of(size)
    engine, stock = engines.start(tmp_path, family)
    assert engine.runner.uses_graphs
    cache = use_both_sides(engine.runner.expert_cache)
    requests = engines.mixed_requests([5, 90, 30, 1], 12)
    engines.assert_as_stock(stock, requests, engines.answer(engine, requests))
    several = cache.take_tallies()[1]
    if cache.bytes < cache.host_bytes:
        assert 0 < several.fetched < several.missed


@pytest.mark.gpu
@pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda each: each.name)
@pytest.mark.filterwarnings("ignore:the checkpoint asks for")
def test_every_format_is_as_right_as_the_resident_model(folder, cache_of):
    expected = load_file(folder / "expected.safetensors")
    cache_of(60_000)
    for activation_dtype, bound in (None, 0.04), ("float", 0.03):
        model = moefuse.load(folder, dtype="float16", activation_dtype=activation_dtype)
        use_both_sides(offload.cache_of(model))
        logits = model(expected["input_ids"].cuda()).logits.float().cpu()
        errors = (logits - expected["logits"]).norm(dim=-1) / expected["logits"].norm(dim=-1)
        assert errors.quantile(0.9) < bound  # a tie between two experts may fall the other way


@pytest.mark.gpu
def test_batch_invariant_answers_do_not_depend_on_the_cache(tmp_path, cache_of):
    save_random_model(tmp_path, "qwen3_moe")
    cache_of(150_000)
    engine = planning.serving_engine(moefuse.load(tmp_path, batch_invariant=True), engines.SMALL)
    requests = engines.requests_of([5, 50, 30], 8)
    together = engines.answer(engine, requests)
    for request, tokens in zip(requests, together, strict=True):
        assert [each.score for each in engines.answer(engine, [request])[0]] == [
            each.score for each in tokens
        ]


@pytest.mark.gpu
def test_the_limit_is_foreseen_and_kept(tmp_path):
    sizes = {"hidden_size": 1024, "moe_intermediate_size": 1024, "num_experts": 128}
    tiny_config(
        "qwen3_moe", **sizes, num_hidden_layers=12, max_position_embeddings=8192
    ).save_pretrained(tmp_path)
    limit = 3_000_000_000 + torch.cuda.memory_allocated()
    options = Options(quantize="int4-g128", gpu_memory=limit)
    foreseen = inspect_checkpoint(Checkpoint(tmp_path, None), options)["serving_placement"]
    torch.cuda.reset_peak_memory_stats()
    model = load_checkpoint(Checkpoint(tmp_path, None), options.serving(), random_weights=True)
    assert offload.cache_of(model).bytes == pytest.approx(foreseen["expert_cache"], rel=0.1)
    engine = planning.serving_engine(model, Limits())
    assert len(complete(engine, Request(0, torch.randint(96, (4096,)).tolist(), 3)).ids) == 3
    answers = engines.answer(engine, engines.mixed_requests([700] * 20, 3))
    assert all(len(each) == 3 for each in answers)
    assert torch.cuda.max_memory_reserved() <= limit - 1e9  # which is the driver's
    # What the driver itself counts, if it knows this process by its id.
    counted = re.search(rf"{os.getpid()} uses +([\d.]+) MB", torch.cuda.list_gpu_processes())
    assert counted is None or float(counted[1]) * 2**20 <= limit
    del model, engine
    assert torch.cuda.get_per_process_memory_fraction() == 1
