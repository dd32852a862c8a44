"""A prompt's memory grows in line with its length: no square of it, and no logits for all of it."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import moefuse
from moefuse.hf.general import serial
from moefuse.hf.planning import lone_engine
from moefuse.runtime.completion import complete
from moefuse.runtime.requests import Request
from tests.support.models import save_random_model

# Each has its own reason to take a square: a window's mask, plain attention, a latent, an indexer.
SQUARED = ["mixtral", "gpt_oss", "deepseek_v3", "deepseek_v32", "deepseek_v4"]


def load(folder, family, **changes):
    save_random_model(folder, family, max_position_embeddings=4096, **changes)
    return moefuse.load(folder, device="cpu")


@pytest.fixture(autouse=True)
def short_passes(monkeypatch, cpu_kernels):
    monkeypatch.setitem(serial._MOST_SCORES, "cpu", 0)


def largest_tensor(model, tokens):
    engine = lone_engine(model, tokens, tokens)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        complete(engine, Request(0, [5] * tokens, 1))
    return max(event.nbytes() for event in record.profiler.kineto_results.events())


@pytest.mark.parametrize("family", ["granitemoe", "llama", "qwen3_next", *SQUARED[:3]])
def test_the_largest_tensor_of_a_prompt(tmp_path, family):
    model, tokens = load(tmp_path, family, vocab_size=1024), 1024
    # Scores for 128 queries take 2048 bytes for each token. A float32 square takes 4096.
    assert tokens * 128 < largest_tensor(model, tokens) < tokens * 4096


@pytest.mark.parametrize("family", SQUARED[3:])
def test_a_prompt_in_several_passes_gives_the_logits_of_the_whole(tmp_path, monkeypatch, family):
    monkeypatch.setattr(serial, "_SHORTEST_PASS", 29)
    model, prompt, logits = load(tmp_path, family), torch.randint(3, 96, (65,)), []
    expected, engine = model(prompt[None]).logits[0, -1], lone_engine(model, 66, 66)
    model.get_output_embeddings().register_forward_hook(lambda *call: logits.append(call[-1]))
    complete(engine, Request(0, prompt.tolist(), 1))
    assert len(logits) == 3
    torch.testing.assert_close(logits[-1][0, -1], expected, rtol=0, atol=1e-4)
