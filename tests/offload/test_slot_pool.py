"""The cache's books, against a model of the GPU that only does what each plan says."""

import math
import random

import pytest
import torch

from moefuse.offload.plan import Kind, plan_pools, plan_waves
from moefuse.spec import MAX_EXPERTS

FETCH_ALL, COMPUTE_ALL, EVEN = (1, math.inf, 0), (math.inf, 1, 0), (1, 1, 0)


class Card:
    def __init__(self, experts, slots):
        from moefuse.backends.cpu.core import _core

        self.experts, self.held = experts, [None] * slots
        self.pool = _core.SlotPool(experts, slots)

    def call(self, layer, ids, costs, batch_invariant=False):
        """Each wave's experts, those that were fetched, and those left to the CPU."""
        count, slots = self.experts[layer], len(self.held)
        uses = [sum(row.count(expert) for row in ids) for expert in range(count)]
        waves = plan_waves(len(ids), len(ids[0]), count, slots, batch_invariant)
        plan = torch.full((waves.plan_words(count),), -9, dtype=torch.int32)
        tally = self.pool.plan(layer, uses, len(ids), waves, costs, plan)
        places, lists = plan[:count].tolist(), plan[count:].view(waves.number, -1).tolist()
        runs = [[e for e in range(count) if places[e] // slots == w] for w in range(waves.number)]
        fetched, ahead = [], 2 * waves.size <= slots
        # Where a fetch may run beside the products before it, it is taken to overtake them.
        for step in range(waves.number + ahead):
            for expert, slot in self._pairs(lists[step]) if step < waves.number else ():
                self.held[slot] = layer, expert
                fetched.append(expert)
            for expert in runs[step - ahead] if step >= ahead else ():
                assert self.held[places[expert] % slots] == (layer, expert)
        used, placed = {e for e in range(count) if uses[e]}, set().union(*runs)
        assert placed <= used and len(set(fetched)) == len(fetched)
        assert tally == (len(used), len(used - placed) + len(fetched), len(fetched))
        return runs, fetched, used - placed

    @staticmethod
    def _pairs(fetches):
        return zip(fetches[1::2][: fetches[0]], fetches[2::2], strict=False)


pytestmark = pytest.mark.usefixtures("cpu_kernels")


@pytest.mark.parametrize("slots", [1, 2, 3, 7, 16, 41])
def test_every_placed_expert_is_in_its_slot_when_it_runs(slots):
    card, draw = Card([16, 16, 9], slots), random.Random(slots)
    for _ in range(150):
        layer, costs = draw.randrange(3), draw.choice([FETCH_ALL, COMPUTE_ALL, EVEN, (2, 1, 0.3)])
        ids = [
            draw.sample(range(card.experts[layer]), 3) for _ in range(draw.choice([1, 1, 4, 40]))
        ]
        is_invariant = draw.random() < 0.2
        _, fetched, left = card.call(layer, ids, costs, is_invariant)
        assert (
            not left if costs == FETCH_ALL or is_invariant else costs != COMPUTE_ALL or not fetched
        )


def test_batch_invariant_waves_do_not_depend_on_the_cache_or_the_batch():
    card = Card([16], 6)
    for ids in [[15, 0, 7]], [[7, 1, 2], [15, 0, 7]], [[15, 0, 7]]:
        runs, *_ = card.call(0, ids, EVEN, batch_invariant=True)
        assert [0 in runs[0], 7 in runs[1], 15 in runs[2]] == [True] * 3


@pytest.mark.parametrize(("costs", "fetches"), [((1, 1, 0), 4), ((3, 1, 0), 2), ((1, 7, 0), 7)])
def test_the_bus_and_the_cpu_end_together(costs, fetches):
    _, fetched, left = Card([32], 16).call(0, [list(range(8))], costs)
    assert (len(fetched), len(left)) == (fetches, 8 - fetches)


def test_the_busiest_experts_are_the_ones_fetched():
    _, fetched, _ = Card([8], 8).call(0, [[5, 1], [5, 2], [5, 3]], (3, 0.1, 1))
    assert fetched == [5]


def test_a_lone_miss_is_cached_once_it_keeps_coming():
    card = Card([8], 2)
    fetches = [card.call(0, [[3]], (3, 1, 0))[1] for _ in range(8)]
    assert fetches[0] == [] and fetches.count([3]) == 1 and (0, 3) in card.held


def test_experts_in_use_outlast_a_run_of_strangers_but_not_for_ever():
    card = Card([64], 4)
    for expert in [0, 1] * 20 + list(range(2, 30)):
        card.call(0, [[expert]], FETCH_ALL)
    assert {(0, 0), (0, 1)} <= set(card.held)
    for expert in [40, 41, 42, 43] * 40:
        card.call(0, [[expert]], FETCH_ALL)
    assert set(card.held) == {(0, 40), (0, 41), (0, 42), (0, 43)}


@pytest.mark.parametrize("room", [0, 45, 10_000, 123_456, 10**9])
def test_pools_fill_their_room_and_hold_every_layer_once(room):
    kinds = [Kind(10, [256] * 47), Kind(35, [1024, 3])]
    planned = plan_pools(kinds, room)
    taken = everything = 0
    for kind, pools in zip(kinds, planned, strict=True):
        assert sorted(at for pool in pools for at in pool.layers) == list(range(len(kind.experts)))
        assert all(1 <= pool.slots <= MAX_EXPERTS for pool in pools)
        taken += kind.slot_bytes * sum(pool.slots for pool in pools)
        everything += kind.slot_bytes * sum(kind.experts)
    assert 0.99 * min(room, everything) - 45 <= taken <= max(room, 45)
    assert taken == everything or room < everything
