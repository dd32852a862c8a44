"""The batching engine against stock transformers, which sees one whole sequence at a time."""

import contextlib
import dataclasses
import math

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import moefuse
from moefuse.hf import native
from moefuse.hf.generation import Completer
from moefuse.runtime.batching import Engine, Failure, Limits, Request, Sampling, planning, sampling
from moefuse.runtime.batching.sequences import PAGE, Piece, Sequence
from tests.support.cases import ON_GPU, gpu_if_any
from tests.support.models import ALL_FAMILIES, save_random_model

pytestmark = gpu_if_any

TOLERANCE = 0.03 if ON_GPU else 2e-4
SMALL = Limits(max_model_len=200, max_num_seqs=3, max_num_batched_tokens=70)
FUSED = ["mixtral", "granitemoe", "qwen2_moe", "qwen3_moe"]
UNBATCHED = {"minimax", "qwen3_next", "qwen3_5_moe_text", "lfm2_moe", "nemotron_h"}
UNBATCHED |= {"qwen4_moe_text", "qwen4_exp_text"}
UNBATCHED |= {"deepseek_v32", "glm_moe_dsa", "deepseek_v4"}


def start(folder, family="granitemoe", limits=SMALL, **changes):
    stock = save_random_model(folder, family, **changes).requires_grad_(False)
    narrow = "bfloat16" if family == "minimax" else "float16"  # in which stock MiniMax gives NaN
    return Engine(moefuse.load(folder, dtype=narrow if ON_GPU else "float32"), limits), stock


def requests_of(lengths, count, **fields):
    prompts = [torch.randint(3, 96, (length,)).tolist() for length in lengths]
    return [Request(id, prompt, count, logprobs=2, **fields) for id, prompt in enumerate(prompts)]


def answer(engine, requests):
    """Each request's updates."""
    updates, unfinished = {each.id: [] for each in requests}, {each.id: each for each in requests}

    def deliver(batch):
        for update in batch:
            request = unfinished[update.request]
            updates[request.id].append(update)
            is_full = len(updates[request.id]) == request.max_tokens
            if isinstance(update, Failure) or is_full or update.id in request.ends:
                del unfinished[request.id]
        if not unfinished:
            engine.stop()

    engine.submit(requests)
    engine.run(deliver)
    assert not engine.scheduler.running and not engine.scheduler.waiting
    return list(updates.values())


def stock_logits(stock, prompt, ids):
    if stock.config.model_type != "minimax":
        return stock(torch.tensor([ids[:-1]])).logits[0]
    # With random decays, its formulas for a prompt and for one token disagree.
    given, options = (
        torch.tensor([prompt]),
        {"return_dict_in_generate": True, "output_logits": True},
    )
    steps = stock.generate(
        given, max_new_tokens=len(ids) - len(prompt), eos_token_id=None, **options
    )
    return torch.cat([stock(given).logits[0, :-1], *steps.logits])


def assert_as_stock(stock, requests, answers):
    errors = []
    for request, tokens in zip(requests, answers, strict=True):
        ids = request.prompt + [token.id for token in tokens]
        expected = stock_logits(stock, request.prompt, ids).log_softmax(1)
        scores = (tokens[0].prompt_scores or []) + [token.score for token in tokens]
        assert len(scores) == (len(ids) - 1 if request.scores_prompt else len(tokens))
        for score, row, id in zip(scores[::-1], expected.flip(0), ids[::-1], strict=False):
            listed = [(id, score.logprob), *score.likeliest, (row.argmax(), score.likeliest[0][1])]
            errors.append(max(abs(row[each].item() - logprob) for each, logprob in listed))
        assert all(token.score.logprob == token.score.likeliest[0][1] for token in tokens)
    # In 16 bits, a rounding tie between two experts sends the odd token elsewhere.
    assert torch.tensor(errors).quantile(0.9 if ON_GPU else 1) < TOLERANCE


def mixed_requests(lengths, count):
    requests = requests_of(lengths, count)
    return [dataclasses.replace(each, scores_prompt=each.id == 1) for each in requests]


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_every_family_answers_as_stock_transformers(tmp_path, family):
    alone = family in UNBATCHED
    with pytest.warns(match="one request at a time") if alone else contextlib.nullcontext():
        window = {"sliding_window": 20} if family in ("mixtral", "qwen2_moe") else {}
        engine, stock = start(tmp_path, family, **window)
    assert engine.plan.seats == (1 if alone else 3)
    # Only some layers of this Qwen2 have a window, which the native step cannot do.
    is_fused = family in FUSED and (ON_GPU or family != "qwen2_moe")
    assert ("stock" not in engine.plan.description) == is_fused
    requests = mixed_requests([5, 20 if alone else 90, 1, 33], 3)
    assert_as_stock(stock, requests, answer(engine, requests))


@pytest.fixture
def graph_step(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(native, "attach", lambda model, family: None)
    monkeypatch.setattr(planning, "wants_graphs", lambda model: True)


@pytest.mark.parametrize("family", FUSED if ON_GPU else ["qwen3_moe"])
def test_the_gpus_step_answers_as_stock_transformers(tmp_path, graph_step, family):
    limits = Limits(max_model_len=200, max_num_seqs=2, max_num_batched_tokens=8)
    engine, stock = start(tmp_path, family, limits, num_attention_heads=2, num_key_value_heads=1)
    assert "CUDA graph" in engine.plan.description
    requests = mixed_requests([3, 9, 1], 3)
    assert_as_stock(stock, requests, answer(engine, requests))


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "glm4_moe", "llama"])
def test_stock_layers_in_graphs_answer_as_stock_transformers(tmp_path, graph_step, family):
    limits = Limits(max_model_len=300, max_num_seqs=12, max_num_batched_tokens=200)
    engine, stock = start(tmp_path, family, limits)
    assert "CUDA graph for each step, stock layers" in engine.plan.description
    requests = mixed_requests([254, 9, 1, 2, 3, 4, 5, 6, 7], 5)  # padded, and in two lengths
    assert_as_stock(stock, requests, answer(engine, requests))


@pytest.fixture(params=["at once", "a step ahead"])
def pace(request, monkeypatch):
    """A CPU tries the GPU's order of work with its own, faster step."""
    if ON_GPU or request.param == "at once":
        return
    from moefuse.runtime.batching.native_step import NativeStep

    plain = NativeStep.__call__

    def ahead(step, pieces, chosen):
        def known(piece):
            tokens = [chosen[~id].item() if id < 0 else id for id in piece.ids]
            whole = (
                piece.sequence.tokens[: piece.start] + tokens + piece.sequence.tokens[piece.end :]
            )
            return dataclasses.replace(piece, sequence=Sequence(piece.sequence.request, whole))

        return plain(step, list(map(known, pieces)), None)

    monkeypatch.setattr(NativeStep, "__call__", ahead)
    monkeypatch.setattr(NativeStep, "runs_ahead", True)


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
    assert 6 * PAGE <= engine.scheduler.shared_tokens < 8 * PAGE


def test_only_requests_with_the_same_salt_share_pages(tmp_path):
    engine, stock = start(tmp_path)
    (first,) = requests_of([PAGE + 5], PAGE)

    def ask(salt, pages, said=()):
        request = dataclasses.replace(first, prompt=[*first.prompt, *said], cache_salt=salt)
        before, (tokens,) = engine.scheduler.shared_tokens, answer(engine, [request])
        assert engine.scheduler.shared_tokens - before == pages * PAGE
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
    completer = Completer(engine.model, None)
    assert completer.complete(prompt, 12, ends=[end], sampling=how, min_tokens=3).ids == wanted
    assert completer.complete(prompt, 12, take=lambda token: True).ids == [banned]


def test_an_end_token_ends_its_sequence_alone(tmp_path, pace):
    engine, _ = start(tmp_path)
    requests = requests_of([4, 6], 9, sampling=Sampling(temperature=5))
    first, second = ([token.id for token in tokens] for tokens in answer(engine, requests))
    requests[0] = dataclasses.replace(requests[0], ends=frozenset([first[3]]))
    again = [[token.id for token in tokens] for tokens in answer(engine, requests)]
    assert again == [first[: first.index(first[3]) + 1], second]


@pytest.mark.parametrize("fault", ["raises", "gives NaN"])
def test_a_failing_request_harms_no_other(tmp_path, pace, fault, monkeypatch):
    engine, stock = start(tmp_path)
    step = type(engine.plan.step).__call__

    def faulty(self, pieces, chosen):
        logits = step(self, pieces, chosen)
        for row, piece in enumerate(pieces):
            if piece.sequence.request.id == 1 and piece.start == 7:
                if fault == "raises":
                    raise MemoryError
                logits[row, 5] = torch.nan
        return logits

    monkeypatch.setattr(type(engine.plan.step), "__call__", faulty)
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


def test_a_step_that_differs_from_the_model_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(Piece, "slots", lambda piece: torch.arange(piece.end).flip(0).numpy())
    with pytest.warns(match="differs from the model's own"):
        engine, _ = start(tmp_path, "llama")
    assert engine.plan.seats == 1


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
    pieces = [Piece(each, end, end, []) for end in range(draws) for each in sequences]
    rows = logits.expand(len(pieces), -1).contiguous().to("cuda" if ON_GPU else "cpu")
    tokens = sampling.choose(rows, pieces).cpu().view(draws, -1)
    for (_, warpers), drawn in zip(cases, tokens.T, strict=True):
        scores = logits
        for warp in warpers:
            scores = warp(None, scores)
        expected, shares = scores[0].softmax(0), drawn.bincount(minlength=600) / draws
        assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()
