"""Engines on tiny models, and their answers against stock transformers' on whole sequences."""

import dataclasses

import torch

import moefuse
from moefuse.hf import planning
from moefuse.models.decoders import DECODERS
from moefuse.runtime.completion import complete
from moefuse.runtime.loop import EngineLoop
from moefuse.runtime.requests import Failure, Limits, Request
from tests.support.cases import ON_GPU
from tests.support.models import save_random_model

TOLERANCE = 0.03 if ON_GPU else 2e-4
SMALL = Limits(max_model_len=200, max_num_seqs=3, max_num_batched_tokens=70)
FUSED = list(DECODERS)


def load_pair(folder, family, **changes):
    """Ours and stock transformers'."""
    stock = save_random_model(folder, family, **changes).requires_grad_(False)
    return moefuse.load(folder, dtype="float16" if ON_GPU else "float32"), stock


def start(folder, family="granitemoe", limits=SMALL, **changes):
    model, stock = load_pair(folder, family, **changes)
    return planning.serving_engine(model, limits), stock


def greedy_answer(model, prompt, count):
    """As `moefuse generate` gets it, but to the limit."""
    engine = planning.lone_engine(model, len(prompt) + count, len(prompt) + count)
    return complete(engine, Request(0, prompt, count)).ids


def requests_of(lengths, count, **fields):
    prompts = [torch.randint(3, 96, (length,)).tolist() for length in lengths]
    return [Request(id, prompt, count, logprobs=2, **fields) for id, prompt in enumerate(prompts)]


def mixed_requests(lengths, count):
    requests = requests_of(lengths, count)
    return [dataclasses.replace(each, scores_prompt=each.id == 1) for each in requests]


def answer(engine, requests):
    """Each request's updates, through the server's loop."""
    updates, unfinished = {each.id: [] for each in requests}, {each.id: each for each in requests}
    loop = EngineLoop(engine)

    def deliver(batch):
        for update in batch:
            request = unfinished[update.request]
            updates[request.id].append(update)
            is_full = len(updates[request.id]) == request.max_tokens
            if isinstance(update, Failure) or is_full or update.id in request.ends:
                del unfinished[request.id]
        if not unfinished:
            loop.stop()

    loop.submit(requests)
    loop.run(deliver)
    assert not engine.scheduler.running and not engine.scheduler.waiting
    assert engine.scheduler.cache.usage == 0
    return list(updates.values())


def assert_as_stock(stock, requests, answers):
    errors = []
    for request, tokens in zip(requests, answers, strict=True):
        ids = request.prompt + [token.id for token in tokens]
        expected = stock(torch.tensor([ids[:-1]]), use_cache=False).logits[0].log_softmax(1)
        scores = (tokens[0].prompt_scores or []) + [token.score for token in tokens]
        assert len(scores) == (len(ids) - 1 if request.scores_prompt else len(tokens))
        for score, row, id in zip(scores[::-1], expected.flip(0), ids[::-1], strict=False):
            listed = [(id, score.logprob), *score.likeliest, (row.argmax(), score.likeliest[0][1])]
            errors.append(max(abs(row[each].item() - logprob) for each, logprob in listed))
        assert all(token.score.logprob == token.score.likeliest[0][1] for token in tokens)
    # In 16 bits, a rounding tie between two experts sends the odd token elsewhere.
    assert torch.tensor(errors).quantile(0.9 if ON_GPU else 1) < TOLERANCE
