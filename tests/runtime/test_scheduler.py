"""The scheduler and the cache's books under random traffic, on a model that only checks them.

Its cache holds a digest of each token's whole prefix, so a page or a state that is missing, stale
or another's cannot go unseen.
"""

import queue
import random
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from moefuse.runtime import engine as engine_module
from moefuse.runtime import sizing
from moefuse.runtime.cache import CacheLayout, CacheSizes, pages_held
from moefuse.runtime.engine import Engine
from moefuse.runtime.loop import EngineLoop
from moefuse.runtime.output import PendingOutput
from moefuse.runtime.requests import Request
from moefuse.runtime.runners import Runner
from moefuse.runtime.scheduler import Scheduler
from moefuse.runtime.sequence import PAGE, Sequence, pages_for
from moefuse.spec import Shard

VOCABULARY, CONTEXT, BUDGET = 7, 300, 50


def digests(salt, tokens):
    """Of every prefix, from the empty one on."""
    result = [hash(salt)]
    for token in tokens:
        result.append(hash((result[-1], token)))
    return result


def continuation(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(digests(request.cache_salt, tokens)[-1] % VOCABULARY)
    return tokens[len(request.prompt) :]


class Auditor(Runner):
    description, device, vocabulary = "", torch.device("cpu"), VOCABULARY

    def __init__(self, layout, runs_ahead):
        self.layout, self.runs_ahead, self.computed = layout, runs_ahead, 0

    def allocate(self, sizes):
        self.sizes, self.slots, self.states = sizes, {}, {}

    def __call__(self, chunks, sampled, trace=None):
        assert sum(chunk.count for chunk in chunks) <= self.sizes.token_budget + len(chunks)
        assert sorted(chunks, key=lambda chunk: not chunk.decodes) == chunks
        answers = [self.run(chunk, sampled) for chunk in chunks]
        kept = [each for each, chunk in zip(answers, chunks, strict=True) if chunk.kept]
        return torch.eye(VOCABULARY)[kept]

    def run(self, chunk, sampled):
        sequence, self.computed = chunk.sequence, self.computed + chunk.count
        assert self.layout.resumes or chunk.start == 0 or chunk.count == 1
        tokens = sequence.tokens[: chunk.start] + (chunk.ids or [int(sampled[sequence.row])])
        known = digests(sequence.request.cache_salt, tokens)
        for window, table in chunk.tables.items():
            assert len(table.pages) <= pages_held(window, chunk.end, self.sizes.token_budget)
            for at in range(max(0, chunk.start + 1 - (window or CONTEXT)), chunk.end):
                assert at // PAGE >= table.first
                slot = window, table.pages[at // PAGE - table.first], at % PAGE
                assert 0 < slot[1] <= self.sizes.pages[window]
                if at >= chunk.start:
                    self.slots[slot] = known[at + 1]
                assert self.slots[slot] == known[at + 1]
        if self.sizes.states:
            assert not chunk.start or self.states[chunk.state_in] == known[chunk.start]
            assert 0 < chunk.state_out <= self.sizes.states
            self.states[chunk.state_out] = known[-1]
        return known[-1] % VOCABULARY


def engine_for(windows, has_state=False, resumes=True, runs_ahead=False, sequences=4, spare=3):
    layout = CacheLayout(dict.fromkeys(windows, 1), has_state or None, resumes=resumes)
    one = sizing.for_one(layout, CONTEXT, BUDGET, True)
    pages = {each: n + spare if each == windows[0] else 4 * n for each, n in one.pages.items()}
    states = one.states and one.states + (1 + one.shares_prefixes) * (sequences - 1)
    sizes = CacheSizes(CONTEXT, sequences, one.token_budget, pages, states, one.shares_prefixes)
    return Engine(Auditor(layout, runs_ahead), sizes, Shard())


def drain(engine, *requests):
    for request in requests:
        engine.add(request)
    while not engine.is_idle:
        engine.step()


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize(
    ("windows", "has_state", "resumes"),
    [
        ([None], False, True),
        ([40], False, True),
        ([None, 1, 33], False, True),
        ([None], True, True),
        ([None, 64], True, False),
    ],
)
def test_random_traffic(windows, has_state, resumes, runs_ahead):
    engine, draw = engine_for(windows, has_state, resumes, runs_ahead, spare=5), random.Random(0)
    requests, answers, cancelled, pasts = [], defaultdict(list), set(), [[]]
    while len(requests) < 30 or not engine.is_idle:
        if len(requests) < 30 and draw.random() < 0.1:
            past = draw.choice(pasts[-3:])[: draw.choice([20, 100, 100])]
            prompt = past + draw.choices(range(VOCABULARY), k=draw.choice([1, 2, 31, 32]))
            salt = draw.choice("aaab")
            requests.append(Request(len(requests), prompt, draw.randint(1, 168), cache_salt=salt))
            pasts.append(prompt + continuation(requests[-1]))
            engine.add(requests[-1])
        if requests and draw.random() < 0.01:
            cancelled.add(gone := draw.choice(requests).id)
            engine.cancel(gone)
        for token in engine.step():
            answers[token.request].append(token.id)
    for request in requests:
        given = answers[request.id]
        assert given == continuation(request)[: len(given) if request.id in cancelled else None]
    books = engine.scheduler
    assert books.preemptions and books.cache.usage == 0
    assert bool(books.cache.shared_tokens) == resumes


def test_a_window_frees_the_pages_that_it_has_left():
    engine = engine_for([40])
    assert engine.sizes.pages[40] < pages_for(CONTEXT)
    drain(engine, Request(0, [1] * 200, 100))
    assert (engine.runner.computed, engine.scheduler.preemptions) == (299, 0)


@pytest.mark.parametrize("kept", [100 + 70, 95], ids=["the whole answer", "most of the prompt"])
def test_a_conversations_next_turn_resumes_from_its_state(kept):
    engine, first = engine_for([None], has_state=True, sequences=1), Request(0, [1] * 100, 70)
    drain(engine, first)
    drain(engine, Request(1, [*(first.prompt + continuation(first))[:kept], 2, 3], 1))
    assert engine.scheduler.cache.shared_tokens == kept // PAGE * PAGE


@pytest.mark.parametrize(("waiting", "together"), [(1, 1), (5, 2)])
def test_a_prompt_delays_one_that_would_end_only_if_many_wait(waiting, together):
    engine = engine_for([None], sequences=8, spare=8)
    for id in range(1 + waiting):
        engine.add(Request(id, [id] * 26, 1))
    engine.step()
    assert len(engine.chunks) == together


def test_a_prompt_that_waits_shares_what_the_older_one_then_holds():
    engine = engine_for([None], spare=8)
    drain(engine, *(Request(id, [1] * 70 + [id] * 20, 1) for id in range(2)))
    assert engine.scheduler.cache.shared_tokens == 2 * PAGE


def test_the_oldest_prompt_advances_beside_short_ones():
    engine = engine_for([None], spare=8)
    for id, length in enumerate([150, 5, 20]):
        engine.add(Request(id, [id] * length, 1))
    engine.step()
    assert [chunk.count for chunk in engine.chunks] == [5, 20, 25]


def test_the_hosts_own_work_is_never_taken_for_slack():
    engine = engine_for([None], runs_ahead=True)
    engine.add(Request(0, [1] * 8, 3))
    assert [(engine.step(), engine.slack)[1] for _ in range(3)] == [0] * 3


def test_a_short_prompt_passes_a_long_one():
    engine = engine_for([None])
    engine.add(Request(0, [1] * 250, 1))
    engine.step()
    engine.add(Request(1, [2] * 10, 1))
    assert [token.request for token in engine.step()] == [1]


def timed_steps(monkeypatch, arrival, announced=()):
    """Each step's start and chunks, on a made-up clock by which it takes the device 10 ms.

    `announced` has the times at which an announcement begins and, perhaps, ends.
    """
    loop = EngineLoop(engine_for([None], runs_ahead=True))
    loop._prompt_budget = None  # as on a GPU
    clock, steps = SimpleNamespace(now=0.0), []
    announcing = loop.announcing()
    acts = announcing.__enter__, lambda: announcing.__exit__(None, None, None)
    events = list(zip(announced, acts, strict=False))
    due = [(0, [Request(0, [1] * 8, 30)]), (arrival, [Request(1, [2] * 8, 1)]), (9, [None])]

    def get(timeout=9):
        end = max(clock.now, min(due[0][0], clock.now + timeout))
        while events and events[0][0] <= end:
            clock.now, act = events.pop(0)
            act()
        clock.now = end
        if clock.now < due[0][0]:
            raise queue.Empty
        return due.pop(0)[1]

    class Timed(PendingOutput):
        def __init__(self, chunks, *rest):
            super().__init__(chunks, *rest)
            steps.append((clock.now, len(chunks)))
            self.end = clock.now + 0.01

        def wait(self):
            waited, clock.now = max(0, self.end - clock.now), max(clock.now, self.end)
            return waited

    loop._orders = SimpleNamespace(get=get, empty=lambda: not due or clock.now < due[0][0])
    monkeypatch.setattr(engine_module, "PendingOutput", Timed)
    monkeypatch.setattr("moefuse.runtime.loop.perf_counter", lambda: clock.now)
    loop.run()
    return steps


def test_a_request_joins_the_step_after_the_one_that_runs(monkeypatch):
    steps = timed_steps(monkeypatch, arrival=0.203)
    assert [start for start, _ in steps] == pytest.approx([0.01 * step for step in range(30)])
    assert [start for start, chunks in steps if chunks == 2] == pytest.approx([0.21])


def test_a_step_waits_for_a_prompt_that_is_being_tokenized(monkeypatch):
    steps = timed_steps(monkeypatch, arrival=0.212, announced=[0.206, 0.212])
    assert [start for start, chunks in steps if chunks == 2] == pytest.approx([0.212])


def test_a_prompt_that_is_slow_to_come_costs_less_than_one_step(monkeypatch):
    steps = timed_steps(monkeypatch, arrival=5, announced=[0.206])
    assert 0.29 < steps[29][0] < 0.3


def test_no_step_waits_for_a_prompt_that_was_refused(monkeypatch):
    steps = timed_steps(monkeypatch, arrival=5, announced=[0.206, 0.207])
    assert steps[29][0] == pytest.approx(0.29)


def test_first_tokens_are_handed_over_first():
    engine = engine_for([None])
    engine.add(Request(0, [1] * 8, 3))
    engine.step()
    engine.add(Request(1, [2] * 8, 3))
    assert [token.request for token in engine.step()] == [1, 0]


def test_scored_prompts_keep_within_their_own_budget():
    scheduler = Scheduler(
        replace(engine_for([None], spare=30).sizes, scored_budget=8), resumes=True
    )
    for id, is_scored in enumerate([True, True, False]):
        request = Request(id, [id] * 100, 1, scores_prompt=is_scored)
        scheduler.waiting.append(Sequence(request, list(request.prompt)))
    counts = {chunk.sequence.request.id: chunk.count for chunk in scheduler.schedule()}
    assert counts == {0: 8, 2: BUDGET - 8}
