"""How large a cache an engine gets, and how that is divided among its pools."""

import bisect
import warnings
from dataclasses import replace

import torch

from moefuse.distributed import lockstep
from moefuse.runtime import memory
from moefuse.runtime.cache import CacheLayout, CacheSizes, pages_held
from moefuse.runtime.requests import Limits
from moefuse.runtime.runners import Runner
from moefuse.runtime.sequence import PAGE, pages_for
from moefuse.spec import Shard

_GPU = torch.device("cuda")
MOST_SEQUENCES = 256  # in a batch, unless a server is told otherwise
_MAX_NUM_SEQS = {"cpu": 64, "cuda": MOST_SEQUENCES}
# A step of so many tokens is near a device's full speed, and holds answers up only briefly.
_STEP_TOKENS = {"cpu": 512, "cuda": 2048}
_LONE_STEP_FACTOR = 4  # where nobody else waits; recurrent layers' scratch allows no more
# With experts in host memory, each step of a prompt brings nearly all of them over the bus.
_STREAMED_STEP_TOKENS = 4096
_STREAMED_VALUES = 40  # that such a step holds at its peak, for each token and hidden column
STREAMED_SEQUENCES = 16
_FEW_SCORES = 256  # tokens of prompts that a step scores, where memory is short
SHORTEST_CONTEXT, USUAL_CONTEXT = 4096, 32768
_LIBRARY_BYTES = 512 << 20  # workspaces, graphs, and what rounding to the allocator's blocks loses
_CPU_CACHE_BYTES = 2 << 30
_GPU_SPARE_BYTES = 2 << 30  # for activations and graphs
_BYTES_FOR_A_LOGIT = 10  # itself, in float32, and its logarithm
_SPARE_STATES = 2  # for the snapshots of a conversation, even if its one sequence is running


def cache_bytes(layout: CacheLayout, sizes: CacheSizes) -> int:
    """With the page and the slot that padding writes."""
    pages = sum((sizes.pages[window] + 1) * size for window, size in layout.token_bytes.items())
    return pages * PAGE + (sizes.states + 1) * (layout.state_bytes or 0)


def for_one(layout: CacheLayout, tokens: int, token_budget: int, shares: bool) -> CacheSizes:
    """The least that holds a sequence of so many tokens."""
    budget = token_budget if layout.resumes else tokens
    pages = {window: pages_held(window, tokens, budget) for window in layout.token_bytes}
    shares = shares and layout.shares_prefixes and layout.resumes
    states = 0 if layout.state_bytes is None else 1 + (1 + _SPARE_STATES) * shares
    return CacheSizes(tokens, 1, budget, pages, states, shares)


def for_serving(runner: Runner, limits: Limits, context: int, shard: Shard) -> CacheSizes:
    """`context` is the model's own, which is shortened if need be unless `limits` names one."""
    layout, device = runner.layout, runner.device
    experts, length = runner.expert_cache, limits.max_model_len or context
    sequences, budget = _batch_sizes(limits, device, streams=experts is not None)
    room, is_short = _serving_room(runner, limits, context, budget, shard)
    kept = 0  # from a context that would take all the room
    if experts and not limits.kv_cache_memory_bytes and not limits.max_model_len:
        shortest = cache_bytes(layout, for_one(layout, SHORTEST_CONTEXT, budget, True))
        kept = min(room_for_states(layout, limits), max(0, room - shortest))
    fits = lockstep.least(shard, _longest(layout, length, budget, True, room - kept))
    if fits < length:
        problem = f"the key-value cache holds {fits} tokens, fewer than a context of {length}"
        remedy = "--kv-cache-memory-bytes or, on a GPU, --gpu-memory-utilization"
        if limits.max_model_len or not fits:
            raise ValueError(f"{problem}; lower --max-model-len, or raise {remedy}")
        if experts and not limits.kv_cache_memory_bytes:  # which then give up some of their room
            remedy = "--max-model-len"
        warnings.warn(f"{problem}, so that is the limit; for more, raise {remedy}", stacklevel=2)
    sizes = _widened(layout, for_one(layout, fits, budget, True), sequences, room, shard)
    _refuse_shortage(runner, sizes, shard, "lower --max-model-len or --kv-cache-memory-bytes")
    if experts:  # a prompt's step is bound by the bus, whatever its length
        return replace(sizes, scored_budget=_FEW_SCORES, fixed_share=1)
    return replace(sizes, scored_budget=_FEW_SCORES) if is_short else sizes


def _batch_sizes(limits: Limits, device: torch.device, *, streams: bool) -> tuple[int, int]:
    """The sequences and the tokens of a server's step."""
    sequences = limits.max_num_seqs or (
        STREAMED_SEQUENCES if streams else _MAX_NUM_SEQS[device.type]
    )
    usual = _STREAMED_STEP_TOKENS + sequences if streams else _STEP_TOKENS[device.type]
    return sequences, max(sequences, limits.max_num_batched_tokens or usual)


def _serving_spare(scores: int, vocabulary: int) -> int:
    return _GPU_SPARE_BYTES + scores * vocabulary * _BYTES_FOR_A_LOGIT


def least_serving_spare(limits: Limits, vocabulary: int) -> int:
    """The bytes that a server must leave free on a GPU that holds all of the weights."""
    sequences, budget = _batch_sizes(limits, _GPU, streams=False)
    return _serving_spare(min(budget, max(sequences, _FEW_SCORES)), vocabulary)


def streaming_spare(limits: Limits, hidden: int, vocabulary: int) -> int:
    """The bytes that any engine leaves free beside a cache of experts."""
    sequences, budget = _batch_sizes(limits, _GPU, streams=True)
    logits = max(sequences, _FEW_SCORES) * vocabulary * _BYTES_FOR_A_LOGIT
    return _LIBRARY_BYTES + logits // 2 + max(logits // 2, 2 * budget * hidden * _STREAMED_VALUES)


def streaming_cache_bytes(layout: CacheLayout, limits: Limits, tokens: int, shares: bool) -> int:
    """Of a key-value cache that holds a sequence of so many tokens."""
    _, budget = _batch_sizes(limits, _GPU, streams=True)
    return cache_bytes(layout, for_one(layout, tokens, budget, shares))


def room_for_states(layout: CacheLayout, limits: Limits) -> int:
    """What `_widened` needs beside one sequence, to give a server its `max_num_seqs`."""
    return 4 * ((limits.max_num_seqs or 1) - 1) * (layout.state_bytes or 0)


def for_call(runner: Runner, needed: int, wanted: int, sequences: int, shard: Shard) -> CacheSizes:
    """For sequences of `wanted` tokens or, if memory is short, of no fewer than `needed`.

    No prefix is shared, so that the same call gives the same bits.
    """
    layout, device = runner.layout, runner.device
    experts = runner.expert_cache
    budget = _STREAMED_STEP_TOKENS if experts else _lone_budget(layout, device)
    least = for_one(layout, needed, budget, False)
    way_out = "free some memory, or take fewer tokens"
    _refuse_shortage(runner, least, shard, way_out + ", or give --max-model-len" * bool(experts))
    room = _free_bytes(device, shard) // 2  # the rest is for activations, and for the program
    if experts is not None:
        room = min(experts.context_bytes, 2 * room - experts.spare_bytes // 2)
    length = max(needed, lockstep.least(shard, _longest(layout, wanted, budget, False, room)))
    return _widened(layout, for_one(layout, length, budget, False), sequences, room, shard)


def lone_context(layout: CacheLayout, device: torch.device, wanted: int, free: int) -> int:
    """The tokens that `for_call` would allow a sequence, if the weights left so many bytes."""
    return _longest(layout, wanted, _lone_budget(layout, device), False, free // 2)


def streamed_context(layout: CacheLayout, wanted: int, room: int) -> int:
    """The same, if so many bytes were set aside for it beside a cache of experts."""
    return _longest(layout, wanted, _STREAMED_STEP_TOKENS, False, room)


def _lone_budget(layout: CacheLayout, device: torch.device) -> int:
    return _STEP_TOKENS[device.type] * (1 if layout.state_bytes else _LONE_STEP_FACTOR)


def _free_bytes(device: torch.device, shard: Shard) -> int:
    free = memory.free_on(device)
    return free // shard.ranks if device.type == "cpu" else free


def _serving_room(
    runner: Runner, limits: Limits, context: int, budget: int, shard: Shard
) -> tuple[int, bool]:
    """The cache's bytes, and whether it took those that a full step of scores would need."""
    layout, device, experts = runner.layout, runner.device, runner.expert_cache
    if asked := limits.kv_cache_memory_bytes:
        return asked, False
    if device.type == "cpu":  # on a small machine, half of what is left
        usual = (
            experts.context_bytes
            if experts
            else min(_CPU_CACHE_BYTES, _free_bytes(device, shard) // 2)
        )
        least = for_one(layout, limits.max_model_len or PAGE, budget, True)
        return max(usual, cache_bytes(layout, least)), False
    if experts:
        return experts.context_bytes, False
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    free = min(free, memory.free_on(device))  # within `gpu_memory`
    allowed = total * limits.gpu_memory_utilization - torch.cuda.memory_reserved(device)
    available = int(min(free, allowed))
    room = available - _serving_spare(budget, runner.vocabulary)
    wanted = for_one(layout, limits.max_model_len or min(context, USUAL_CONTEXT), budget, True)
    if lockstep.least(shard, room) < cache_bytes(layout, wanted):
        return available - least_serving_spare(limits, runner.vocabulary), True
    return room, False


def _longest(layout: CacheLayout, tokens: int, budget: int, shares: bool, room: int) -> int:
    def size(length: int) -> int:
        return cache_bytes(layout, for_one(layout, length, budget, shares))

    return bisect.bisect_right(range(1, tokens + 1), room, key=size)


def _widened(
    layout: CacheLayout, one: CacheSizes, sequences: int, room: int, shard: Shard
) -> CacheSizes:
    """Recurrent states get up to half of the spare room. Pools grow alike until each has enough."""
    sequences = sequences if layout.batches else 1
    each = 1 + one.shares_prefixes  # a sequence writes beside a state that it has published
    if layout.state_bytes:
        spare = max(0, room - cache_bytes(layout, one))
        sequences = min(sequences, 1 + spare // (2 * each * layout.state_bytes))
    sequences = lockstep.least(shard, sequences)
    states = one.states and one.states + each * (sequences - 1)

    def at_level(level: int) -> CacheSizes:
        pages = {
            window: min(max(level, least), sequences * (least + 1))
            for window, least in one.pages.items()
        }
        return replace(one, max_num_seqs=sequences, pages=pages, states=states)

    levels = range(1, sequences * (pages_for(one.max_model_len) + 1) + 1)
    level = bisect.bisect_right(levels, room, key=lambda at: cache_bytes(layout, at_level(at)))
    return at_level(lockstep.least(shard, level))


def _refuse_shortage(runner: Runner, sizes: CacheSizes, shard: Shard, way_out: str) -> None:
    # Beside a cache of experts, the little that is free must also do for the steps.
    spare = runner.expert_cache.spare_bytes // 2 if runner.expert_cache else 0
    needed = cache_bytes(runner.layout, sizes) + spare
    if short := memory.shortage(needed, runner.device, shard.ranks):
        subject = f"the key-value cache of {sizes.tokens} tokens"
        raise memory.NotEnoughMemory(f"{short.describe(subject)}; {way_out}")
