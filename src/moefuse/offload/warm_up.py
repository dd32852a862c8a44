"""Measures what a miss costs on the bus and on the CPU, and fills an empty cache."""

import itertools
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor

from moefuse.offload.cache import Costs, ExpertCache
from moefuse.offload.plan import Waves
from moefuse.offload.slots import kind_of, slot_bytes

_BYTES = 48 << 20  # each way in a round: about a millisecond, beside which a launch is brief
_ROUNDS, _TOKENS = 5, 16


def warm_up(cache: ExpertCache, dtype: torch.dtype) -> None:
    with cache.turn():
        costs: dict[Hashable, Costs] = {}
        for pool, slots in enumerate(cache.pools):
            if (kind := kind_of(slots.bank)) not in costs:
                only_fetches = slots.is_batch_invariant or slots.bank.up is not None
                costs[kind] = Costs() if only_fetches else _measure(cache, pool, dtype)
        fill(cache, dtype)
        cache.set_costs([costs[kind_of(slots.bank)] for slots in cache.pools])
        cache.take_tallies()


def fill(cache: ExpertCache, dtype: torch.dtype) -> None:
    """With each layer's first experts."""
    cache.worker.clear()
    cache.set_costs([Costs()] * len(cache.pools))
    for pool, slots in enumerate(cache.pools):
        members = _members(cache, pool)
        ends = [0, *itertools.accumulate(cache.layers[index].experts for index in members)]
        edges = (end * slots.count // ends[-1] for end in ends)
        for index, (start, end) in zip(members, itertools.pairwise(edges), strict=True):
            if end > start:
                ids = torch.arange(end - start, dtype=torch.int32, device=cache.device)
                _exchange(cache, index, ids[None], dtype)


def _members(cache: ExpertCache, pool: int) -> list[int]:
    return [index for index, layer in enumerate(cache.layers) if layer.pool == pool]


def _measure(cache: ExpertCache, pool: int, dtype: torch.dtype) -> Costs:
    """Both ways at once, since they share the host's memory, and on new experts each time."""
    members, slots = _members(cache, pool), cache.pools[pool]
    fewest = min(cache.layers[index].experts for index in members)
    count = max(1, min(_BYTES // slot_bytes(slots.bank), slots.count, fewest // 2))
    places = torch.arange(count, dtype=torch.int32, device=cache.device)
    cache.worker.clear()
    cache.worker.set_costs(pool, Costs(fetch=math.inf, compute=1))
    fetch, compute = [], defaultdict(list)
    for turn, tokens in enumerate([1, _TOKENS] * _ROUNDS):
        index, first = members[turn % len(members)], 2 * count * (turn // len(members))
        computed, fetched = ((places + first + each) % fewest for each in (0, count))
        pairs = torch.stack([fetched, places], 1).flatten()
        fetches = torch.cat([places.new_full((1,), count), pairs])
        cache.worker.take_totals()
        fetch.append(_exchange(cache, index, computed.repeat(tokens, 1), dtype, fetches) / count)
        compute[tokens].append(cache.worker.take_totals()[2] / count)
    one, many = (statistics.median(compute[tokens]) for tokens in (1, _TOKENS))
    per_token = min(max(many - one, 0) / (_TOKENS - 1), 0.9 * one)
    return Costs(statistics.median(fetch[::2]), one - per_token, per_token)


def _exchange(
    cache: ExpertCache, index: int, ids: Tensor, dtype: torch.dtype, fetches: Tensor | None = None
) -> float:
    """A call without the GPU's products. Gives the seconds of its fetches, or of `fetches`."""

    def finished() -> float:
        if cache.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    layer, weights = cache.layers[index], ids.float()
    x = torch.ones(len(ids), layer.on_host.down.layout.rows, dtype=dtype, device=cache.device)
    start = finished()
    plan = cache.mailbox.post(index, layer.experts, Waves(1, ids.shape[1], False), x, weights, ids)
    cache.pools[layer.pool].fetch(layer.on_device, plan.fetches[0] if fetches is None else fetches)
    seconds = finished() - start
    cache.mailbox.collect(plan, x, x)
    finished()
    return seconds
