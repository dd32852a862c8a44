"""The engine against stock transformers, which sees one whole sequence at a time."""

import dataclasses
import math

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from moefuse.runtime import loop
from moefuse.runtime.completion import complete
from moefuse.runtime.requests import Failure, Limits, Request, Sampling
from moefuse.runtime.sequence import PAGE, Sequence
from tests.support.cases import ON_GPU, gpu_if_any
from tests.support.engines import (
    TOLERANCE,
    answer,
    assert_as_stock,
    mixed_requests,
    requests_of,
    start,
)

pytestmark = gpu_if_any


@pytest.fixture(params=["at once", "a step ahead"])
def pace(request, monkeypatch):
    """A CPU tries the GPU's order of work with its own, faster step."""
    if ON_GPU or request.param == "at once":
        return
    from moefuse.runtime.runners.cpu import CpuRunner

    plain = CpuRunner.__call__

    def ahead(runner, chunks, sampled, trace=None):
        def known(chunk):
            own = chunk.sequence
            tokens = own.tokens if chunk.ids else [*own.tokens, sampled[own.row].item()]
            return dataclasses.replace(chunk, sequence=Sequence(own.request, tokens))

        return plain(runner, list(map(known, chunks)), None, trace)

    monkeypatch.setattr(CpuRunner, "__call__", ahead)
    monkeypatch.setattr(CpuRunner, "runs_ahead", True)


def cache_of(tokens, **fields):
    token_bytes = 2 * 2 * 2 * 32 * (2 if ON_GPU else 4)
    return Limits(kv_cache_memory_bytes=tokens * token_bytes, **fields)


def test_sequences_that_outgrow_the_cache_take_turns(tmp_path, pace):
    limits = cache_of(12 * PAGE, max_model_len=200, max_num_seqs=10, max_num_batched_tokens=48)
    engine, stock = start(tmp_path, limits=limits)
    requests = mixed_requests([20, 70, 31, 32, 33, 1, 64, 5, 8, 9, 10, 11], 110)
    answers = answer(engine, requests)
    assert engine.scheduler.preemptions > 0
    assert_as_stock(stock, requests, answers)


def test_prompts_share_the_pages_of_a_common_prefix(tmp_path, pace):
    engine, stock = start(tmp_path)
    (first,) = requests_of([2 * PAGE], 40)
    (tokens,) = answer(engine, [first])
    whole = first.prompt + [token.id for token in tokens]
    prompts = [first.prompt, first.prompt, whole[: 3 * PAGE + 1], [*whole[:PAGE], 7, 7], whole]
    requests = [
        dataclasses.replace(first, id=id, prompt=prompt, scores_prompt=id == 5)
        for id, prompt in enumerate(prompts, 1)
    ]
    assert_as_stock(stock, requests, answer(engine, requests))
    assert 6 * PAGE <= engine.scheduler.cache.shared_tokens < 8 * PAGE


def test_only_requests_with_the_same_salt_share_pages(tmp_path):
    engine, stock = start(tmp_path)
    (first,) = requests_of([PAGE + 5], PAGE)

    def ask(salt, pages, said=()):
        request = dataclasses.replace(first, prompt=[*first.prompt, *said], cache_salt=salt)
        before, (tokens,) = engine.scheduler.cache.shared_tokens, answer(engine, [request])
        assert engine.scheduler.cache.shared_tokens - before == pages * PAGE
        assert_as_stock(stock, [request], [tokens])
        return [token.id for token in tokens]

    said = {salt: ask(salt, pages=0) for salt in ("a", "b", "")}
    for salt in "a", "":
        ask(salt, 2, said[salt])  # the second page holds the earlier answer


def test_banned_tokens_and_early_ends_are_never_chosen(tmp_path):
    engine, stock = start(tmp_path, eos_token_id=None)
    prompt = [5, 9, 40]

    def expected(**settings):
        ids = stock.generate(torch.tensor([prompt]), max_new_tokens=12, **settings)
        return ids[0, len(prompt) :].tolist()

    banned = expected()[0]
    end = expected(suppress_tokens=[banned])[0]
    settings = {"suppress_tokens": [banned], "eos_token_id": end, "repetition_penalty": 1.1}
    wanted = expected(**settings, min_new_tokens=3)
    how = Sampling({banned: -math.inf}, repetition_penalty=1.1)
    (tokens,) = answer(engine, [Request(0, prompt, 12, frozenset([end]), how, min_tokens=3)])
    assert [token.id for token in tokens] == wanted
    request = Request(0, prompt, 12, frozenset([end]), how, min_tokens=3)
    assert complete(engine, request).ids == wanted
    assert complete(engine, Request(0, prompt, 12), lambda token: True).ids == [banned]
    assert engine.is_idle


def test_an_end_token_ends_its_sequence_alone(tmp_path, pace):
    engine, _ = start(tmp_path)
    requests = requests_of([4, 6], 9, sampling=Sampling(temperature=5))
    first, second = ([token.id for token in tokens] for tokens in answer(engine, requests))
    requests[0] = dataclasses.replace(requests[0], ends=frozenset([first[3]]))
    again = [[token.id for token in tokens] for tokens in answer(engine, requests)]
    assert again == [first[: first.index(first[3]) + 1], second]


@pytest.mark.parametrize(
    ("fault", "family"),
    [("raises", "granitemoe"), ("gives NaN", "granitemoe"), ("raises", "qwen3_next")],
)
def test_a_failing_request_harms_no_other(tmp_path, pace, fault, family, monkeypatch):
    engine, stock = start(tmp_path, family)
    step = type(engine.runner).__call__

    def faulty(self, chunks, sampled):
        logits = step(self, chunks, sampled)  # which has moved recurrent states on
        for row, chunk in enumerate(chunks):
            if chunk.sequence.request.id == 1 and chunk.end == 8:
                if fault == "raises":
                    raise MemoryError
                logits[row, 5] = torch.nan
        return logits

    monkeypatch.setattr(type(engine.runner), "__call__", faulty)
    requests = requests_of([4, 6, 9, 3], 6)
    answers = answer(engine, requests)
    assert [isinstance(update, Failure) for update in answers.pop(1)] == [False, False, True]
    assert_as_stock(stock, [requests[0], *requests[2:]], answers)


def test_the_cache_bounds_the_context(tmp_path):
    with pytest.warns(match="holds 96 tokens"):
        engine, stock = start(tmp_path, limits=cache_of(4 * PAGE))
    requests = [*requests_of([90, 95], 1), Request(2, [5], 95, logprobs=1)]
    assert_as_stock(stock, requests, answer(engine, requests))
    with pytest.raises(ValueError, match="lower --max-model-len"):
        start(tmp_path, limits=cache_of(4 * PAGE, max_model_len=200))


def test_penalties_follow_the_prompt_and_the_answer(tmp_path, pace):
    engine, stock = start(tmp_path)
    settings = [
        Sampling(repetition_penalty=1.7),
        Sampling(frequency_penalty=-0.3, presence_penalty=1.1, logit_bias={7: 2.5, 9: -100}),
        Sampling(),
    ]
    requests = [Request(id, [5, 17, 80, 33], 20, sampling=each) for id, each in enumerate(settings)]
    for each, tokens in zip(settings, answer(engine, requests), strict=True):
        ids = torch.tensor([[5, 17, 80, 33] + [token.id for token in tokens]])
        for end, logits in enumerate(stock(ids).logits[0, 3:-1], 4):
            for id, bias in each.logit_bias.items():
                logits[id] += bias
            penalize = RepetitionPenaltyLogitsProcessor(float(each.repetition_penalty))
            counts = ids[0, 4:end].bincount(minlength=96)
            logits = penalize(ids[:, :end], logits[None])[0] - each.frequency_penalty * counts
            logits -= each.presence_penalty * (counts > 0)
            assert logits[ids[0, end]] > logits.max() - TOLERANCE


def test_a_prompt_that_the_model_cannot_take_is_refused(tmp_path):
    engine, _ = start(tmp_path)
    for prompt, count, problem in ([96], 1, "the id 96"), ([-1], 1, "id -1"), ([5], 201, "not fit"):
        with pytest.raises(ValueError, match=problem):
            complete(engine, Request(0, prompt, count))


@pytest.mark.skipif(ON_GPU, reason="a GPU's steps are short anyway")
def test_a_long_prompt_takes_short_steps_only_while_others_decode(tmp_path, monkeypatch):
    engine, _ = start(tmp_path, limits=Limits(max_model_len=2000, max_num_seqs=2))
    step, seconds = type(engine.runner).__call__, [0.0]

    def timed(self, chunks, sampled):
        seconds.append(sum(chunk.count * (1 + chunk.start / 500) for chunk in chunks) / 200)
        return step(self, chunks, sampled)

    monkeypatch.setattr(type(engine.runner), "__call__", timed)
    monkeypatch.setattr(loop, "perf_counter", lambda: sum(seconds))
    answer(engine, [Request(0, [6] * 2000, 1), Request(1, [5], 100)])
    assert max(seconds[2:]) < 1 < seconds[1] and max(seconds[3:]) < 0.5
    seconds[:] = [0.0]
    answer(engine, [Request(2, [7] * 1024, 1)])
    assert len(seconds) == 1 + 2
