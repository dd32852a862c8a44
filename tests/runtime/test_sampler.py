"""The sampler's draws against transformers' filters."""

from types import SimpleNamespace

import torch
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from moefuse.runtime.requests import Request, Sampling
from moefuse.runtime.sampler import sample
from moefuse.runtime.sequence import Chunk, Sequence
from tests.support.cases import ON_GPU, gpu_if_any

pytestmark = gpu_if_any


def test_draws_follow_transformers_filters():
    cases = [
        (Sampling(temperature=1), []),
        (Sampling(temperature=0.6, top_k=5), [TemperatureLogitsWarper(0.6), TopKLogitsWarper(5)]),
        (Sampling(temperature=2, top_p=0.7), [TemperatureLogitsWarper(2.0), TopPLogitsWarper(0.7)]),
        (Sampling(temperature=1, min_p=0.2), [MinPLogitsWarper(0.2)]),
        (Sampling(temperature=1, top_k=6, top_p=0.8), [TopKLogitsWarper(6), TopPLogitsWarper(0.8)]),
        (Sampling(temperature=1, top_p=0, top_k=10**30), [TopKLogitsWarper(1)]),
        (Sampling(temperature=1e-30), [TopKLogitsWarper(1)]),
    ]
    logits, draws = torch.full((1, 600), -50.0), 3000
    logits[0, torch.randperm(600)[:20]] = torch.randn(20)
    sequences = [Sequence(Request(0, [], 1, sampling=each), []) for each, _ in cases]
    chunks = [Chunk(each, end, end, {}) for end in range(draws) for each in sequences]
    rows = logits.expand(len(chunks), -1).contiguous().to("cuda" if ON_GPU else "cpu")
    tokens = sample(rows, chunks)[0].cpu().view(draws, -1)
    for (_, warpers), drawn in zip(cases, tokens.T, strict=True):
        scores = logits
        for warp in warpers:
            scores = warp(None, scores)
        expected, shares = scores[0].softmax(0), drawn.bincount(minlength=600) / draws
        assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


def test_a_constraint_outranks_a_ban():
    only_two = SimpleNamespace(allowed=lambda tokens, start: bytearray([1 << 2]))
    for temperature in 0, 0.5:
        sampling = Sampling(no_repeat_ngram_size=1, temperature=temperature)
        sequence = Sequence(Request(0, [2], 1, sampling=sampling, constraint=only_two), [2])
        assert sample(torch.randn(1, 8), [Chunk(sequence, 0, 1, {})])[0] == 2


def test_a_constraint_masks_its_own_row_alone():
    mask = bytearray(80)  # longer than the logits, as a tokenizer's vocabulary may be
    mask[0], mask[74], mask[75] = 0b10, 0b1000, 0b10000
    constraint = SimpleNamespace(allowed=lambda tokens, start: mask)
    hot = Request(0, [], 1, sampling=Sampling(temperature=9), constraint=constraint)
    requests = [Request(0, [], 1), Request(0, [], 1, constraint=constraint), *[hot] * 50]
    chunks = [Chunk(Sequence(each, []), end, end, {}) for end, each in enumerate(requests)]
    logits = torch.linspace(0, 1, 603).repeat(len(chunks), 1).to("cuda" if ON_GPU else "cpu")
    tokens, peaks = sample(logits, chunks)
    free, greedy, *drawn = tokens.tolist()
    assert (free, greedy, set(drawn)) == (602, 595, {1, 595}) and (peaks == 1).all()
