"""A prompt's memory grows in line with its length: no square of it, and no logits for all of it."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import moefuse
from moefuse.hf import context
from moefuse.hf.generation import Completer
from moefuse.runtime.graph.cache import read_prompt
from tests.support.models import save_random_model

# Each has its own reason to take a square: a window's mask, plain attention, a latent, an indexer.
SQUARED = ["mixtral", "gpt_oss", "deepseek_v3", "deepseek_v32", "deepseek_v4"]


def load(folder, family, **changes):
    save_random_model(folder, family, max_position_embeddings=4096, **changes)
    return moefuse.load(folder, device="cpu")


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, cpu_kernels):
    monkeypatch.setitem(context._MOST_SCORES, "cpu", 0)


def largest_tensor(model, tokens):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        Completer(model, None).complete([5] * tokens, 1)
    return max(event.nbytes() for event in record.profiler.kineto_results.events())


@pytest.mark.parametrize("family", ["granitemoe", "llama", "qwen3_next", *SQUARED[:3]])
def test_the_largest_tensor_of_a_prompt(tmp_path, family):
    model, tokens = load(tmp_path, family, vocab_size=1024), 1024
    # Scores for a piece of 128 take 2048 bytes for each token. A float32 square takes 4096.
    assert tokens * 128 < largest_tensor(model, tokens) < tokens * 4096


@pytest.mark.parametrize("family", SQUARED)
def test_a_prompt_in_pieces_gives_the_logits_of_the_whole(tmp_path, monkeypatch, family):
    monkeypatch.setattr(context, "_SHORTEST_PIECE", 17)
    model, prompt, logits = load(tmp_path, family), torch.randint(3, 96, (45,)), []
    expected = model(prompt[None]).logits[0, -1]
    model.get_output_embeddings().register_forward_hook(lambda *call: logits.append(call[-1]))
    Completer(model, None).complete(prompt.tolist(), 1)
    assert len(logits) == 3
    torch.testing.assert_close(logits[-1][0, -1], expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", SQUARED[:2])
def test_a_cuda_graphs_prompt_is_read_in_pieces_too(tmp_path, monkeypatch, family):
    monkeypatch.setattr(context, "_SHORTEST_PIECE", 17)
    model, prompt, calls = load(tmp_path, family), torch.randint(3, 96, (1, 45)), []
    expected = model(prompt).logits[0, -1:]
    model.register_forward_hook(lambda *call: calls.append(None))
    logits, cache = read_prompt(model, prompt)
    assert (len(calls), cache.get_seq_length()) == (3, 45)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
