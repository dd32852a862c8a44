"""Picks the fastest step that can run a model, and sizes its cache."""

import itertools
import warnings
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from moefuse.distributed import lockstep
from moefuse.hf import context, internals, native
from moefuse.hf.native.obstacle import Obstacle, report_once
from moefuse.models import invariance
from moefuse.models.families import FAMILIES
from moefuse.runtime import graph, memory
from moefuse.runtime.batching.flight import Flight
from moefuse.runtime.batching.graph_step import GraphStep
from moefuse.runtime.batching.lockstep import Lockstep
from moefuse.runtime.batching.requests import Limits, Request, Sampling
from moefuse.runtime.batching.scheduling import Batcher, Queue, pages_for
from moefuse.runtime.batching.sequences import PAGE, Piece, Sequence, Step
from moefuse.runtime.batching.stock_graph_step import StockGraphStep
from moefuse.runtime.batching.stock_scheduler import PagedScheduler
from moefuse.runtime.batching.stock_step import OwnCacheStep, PagedStockStep, keeps_plain_cache
from moefuse.runtime.graph import check
from moefuse.runtime.graph.capture import running_on
from moefuse.runtime.graph.fused_step import can_fuse

_SEATS = {"cpu": 64, "cuda": 256}
# A step of so many tokens is near a device's full speed, and holds answers up only briefly.
_STEP_TOKENS = {"cpu": 512, "cuda": 2048}
_CPU_CACHE_BYTES = 2 << 30
_GPU_SPARE_BYTES = 2 << 30  # for activations and graphs
_BYTES_FOR_A_LOGIT = 10  # itself, in float32, and its logarithm
_MOST_LOGITS = 1 << 30  # of a prompt that is scored in one piece
_UNSTATED_LENGTH = 4096


class _PagedStep(Step, Protocol):
    token_bytes: int

    def allocate(self, pages: int, seats: int, tokens: int) -> None:
        """For so many pages, and sequences of so many tokens each."""


@dataclass(frozen=True)
class Plan:
    step: Step
    scheduler: Queue
    max_model_len: int
    seats: int
    description: str
    longest_scored: int  # prompt


class _CannotBatch(Exception):
    pass


def make_plan(model: Any, limits: Limits, ranks: Lockstep) -> Plan:
    stated = getattr(model.config, "max_position_embeddings", None)
    length = limits.max_model_len or stated or _UNSTATED_LENGTH
    try:
        with torch.no_grad(), running_on(model.device):
            return _batched(model, limits, length, ranks)
    except _CannotBatch as reason:
        warnings.warn(f"answering one request at a time, because {reason}", stacklevel=2)
    invariance.warn_of_stock_layers(model)
    scored = _MOST_LOGITS // model.get_input_embeddings().num_embeddings
    description = "stock layers, one request at a time"
    return Plan(OwnCacheStep(model), Queue(), length, 1, description, scored)


def _batched(model: Any, limits: Limits, length: int, ranks: Lockstep) -> Plan:
    step, kind = _paged_step(model, length), model.device.type
    seats = limits.max_num_seqs or _SEATS[kind]
    budget = max(seats, limits.max_num_batched_tokens or _STEP_TOKENS[kind])
    room = _cache_bytes(model, limits, budget) // (step.token_bytes * PAGE)
    if kind == "cpu" and limits.max_model_len and not limits.kv_cache_memory_bytes:
        room = max(room, pages_for(length))
    pages = ranks.least(min(room, seats * (pages_for(length) + 1)))
    length = _fitted_length(length, pages, limits)
    tokens, sharers = pages * PAGE, lockstep.shard_of(model).ranks
    if short := memory.shortage(tokens * step.token_bytes, model.device, sharers):
        raise context.refusal(short, tokens, "lower --max-model-len or --kv-cache-memory-bytes")
    try:
        scheduler = Batcher(pages, seats, budget)
    except (AttributeError, ImportError, TypeError) as error:
        raise _CannotBatch(f"this transformers' continuous batching is unknown ({error})") from None
    step.allocate(pages + PagedScheduler.RESERVED_PAGES, seats, length)
    if isinstance(step, GraphStep | PagedStockStep):  # the native one was compared at load
        distance = _distance_from_stock(model, step)
        if not distance < check.LARGEST_DISTANCE:
            raise _CannotBatch(f"the batched step differs from the model's own by {distance:.2g}")
    if kind == "cuda":
        if isinstance(step, GraphStep | StockGraphStep):
            step.use_graphs()  # only now, since the comparison needs its hooks to run
        _warm_up(step, min(budget, length - 1))
    if isinstance(step, PagedStockStep) or sharers > 1:
        invariance.warn_of_stock_layers(model)
    batching = f"up to {seats} sequences in a cache of {tokens} tokens"
    return Plan(step, scheduler, length, seats, f"{step.description}; {batching}", length)


def _paged_step(model: Any, length: int) -> _PagedStep:
    if not internals.has_fixed_rotation(model):
        raise _CannotBatch("the rotary embedding changes with the longest sequence")
    if not can_fuse(model):
        if not keeps_plain_cache(model):
            raise _CannotBatch("the layers keep more than a key and a value for each token")
        if wants_graphs(model):
            if (reason := graph.obstacle(model, length)) is None:
                return StockGraphStep(model)
            warnings.warn(f"decoding without a CUDA graph, which is slower: {reason}", stacklevel=2)
    elif wants_graphs(model):
        return GraphStep(model)
    elif native.is_attached(model):
        from moefuse.runtime.batching.native_step import NativeStep  # needs the compiled core

        try:
            return NativeStep(model, _only_window(model.config, length))
        except Obstacle as obstacle:
            report_once(str(obstacle))
    return PagedStockStep(model)


def wants_graphs(model: Any) -> bool:
    return model.device.type == "cuda" and lockstep.allows_capture(model)


def _only_window(config: Any, length: int) -> int | None:
    window_of = FAMILIES[config.model_type].window or (lambda config, layer: None)
    sizes = (window_of(config, layer) for layer in range(config.num_hidden_layers))
    window, *others = {size if size and size < length else None for size in sizes}
    if others:
        raise Obstacle("the layers have sliding windows of different sizes")
    return window


def _cache_bytes(model: Any, limits: Limits, budget: int) -> int:
    if limits.kv_cache_memory_bytes:
        return limits.kv_cache_memory_bytes
    if model.device.type == "cpu":  # on a small machine, half of what is left
        left = min(pool.free for pool in memory.pools(model.device))
        return min(_CPU_CACHE_BYTES, left // (2 * lockstep.shard_of(model).ranks))
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(model.device)
    allowed = total * limits.gpu_memory_utilization - torch.cuda.memory_reserved(model.device)
    logits = budget * model.get_input_embeddings().num_embeddings * _BYTES_FOR_A_LOGIT
    return int(min(free, allowed)) - _GPU_SPARE_BYTES - logits


def _fitted_length(length: int, pages: int, limits: Limits) -> int:
    if pages_for(length) <= pages:
        return length
    fits = max(0, pages - 1) * PAGE
    problem = f"the key-value cache holds {fits} tokens, fewer than a context of {length}"
    remedy = "--kv-cache-memory-bytes or, on a GPU, --gpu-memory-utilization"
    if limits.max_model_len or not fits:
        raise ValueError(f"{problem}; lower --max-model-len, or raise {remedy}")
    warnings.warn(f"{problem}, so that is the limit; for more, raise {remedy}", stacklevel=2)
    return fits


def _warm_up(step: Step, tokens: int) -> None:
    """A GPU loads kernels and takes memory at first use, which no request should wait for."""
    for sampling in Sampling(), Sampling(temperature=1, top_p=0.9):
        request = Request(0, [0] * tokens, 1, sampling=sampling, logprobs=1)
        pieces = [Piece(Sequence(request, request.prompt), 0, tokens, [*range(pages_for(tokens))])]
        Flight(pieces, step(pieces, None), lambda chosen: None)


def _distance_from_stock(model: Any, step: Step) -> float:
    """Over a prompt in two pieces and then one token."""
    ids = check.probe_ids(model)
    prompt = ids[0].tolist()
    sequence, edges = Sequence(Request(0, prompt, 1), prompt), (0, 4, len(prompt) - 1, len(prompt))

    def run() -> Tensor:
        pieces = [Piece(sequence, start, end, [0]) for start, end in itertools.pairwise(edges)]
        return [step([piece], None) for piece in pieces][-1]

    return check.distance_from_stock(model, ids, run)
