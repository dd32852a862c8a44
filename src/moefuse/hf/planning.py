"""Picks the fastest runner that gives a model's own results, and makes engines around it."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moefuse import backends, offload, progress
from moefuse.backends.attention import AttentionKernels
from moefuse.checkpoints.errors import one_line
from moefuse.distributed import lockstep
from moefuse.distributed.group import RankError
from moefuse.hf import internals
from moefuse.hf.general.batched import BatchedRunner
from moefuse.hf.general.serial import SerialRunner, StaticRunner
from moefuse.hf.twin import twin_of
from moefuse.models import invariance, parity, walker
from moefuse.runtime import sizing
from moefuse.runtime.cache import CacheManager
from moefuse.runtime.engine import Engine
from moefuse.runtime.graphs import running_on
from moefuse.runtime.requests import Limits, Request, Sampling
from moefuse.runtime.runners import Runner
from moefuse.runtime.sequence import Sequence
from moefuse.spec import Unsupported

_UNSTATED_CONTEXT = 4096
_CHECKING = "Preparing kernels and checking them against transformers"


@progress.stage("Warming up")
def serving_engine(model: Any, limits: Limits) -> Engine:
    runner, shard = pick_runner(model, batches=True), lockstep.shard_of(model)
    context = getattr(model.config, "max_position_embeddings", None) or _UNSTATED_CONTEXT
    engine = Engine(runner, sizing.for_serving(runner, limits, context, shard), shard)
    tokens = min(engine.sizes.token_budget, _UNSTATED_CONTEXT)
    engine.warm_up(tokens, [Sampling(), Sampling(temperature=1, top_p=0.9)])
    return engine


@progress.stage("Warming up")
def lone_engine(model: Any, needed: int, wanted: int) -> Engine:
    """For one sequence at a time, of `wanted` tokens if they fit and of `needed` at the least."""
    runner, shard = pick_runner(model, batches=False), lockstep.shard_of(model)
    engine = Engine(runner, sizing.for_call(runner, needed, wanted, 1, shard), shard)
    if runner.uses_graphs:
        engine.warm_up(1, [Sampling()])
    return engine


def is_on_gpu(model: Any) -> bool:
    return model.device.type == "cuda"


def has_native_step(model: Any) -> bool:
    return (
        walker.can_fuse(model.config)
        and backends.select(model.device).has_decoder
        and lockstep.shard_of(model).ranks == 1
    )


@functools.cache
def report_once(way: str, reason: str) -> None:
    logging.getLogger("moefuse").warning("moefuse is %s, which is slower, because %s", way, reason)


def report_stock_layers(reason: object) -> None:
    report_once("running transformers' own layers around its kernels", str(reason))


# Tensors made in inference mode could not enter a later call outside it.
@torch.inference_mode(False)
@torch.no_grad()
@progress.stage(_CHECKING)
def pick_runner(model: Any, batches: bool) -> Runner:
    """Every step down says why. `batches` tells whether several sequences may come at once."""
    runner: Runner | None = None
    with running_on(model.device, experts := offload.cache_of(model)):
        if has_native_step(model) or (is_on_gpu(model) and walker.can_fuse(model.config)):
            try:
                runner = fused_runner(model)
            except Unsupported as reason:
                report_stock_layers(reason)
        runner = runner or _general_runner(model, batches)
    runner.expert_cache = experts
    if is_on_gpu(model) and not lockstep.allows_capture(model):
        _warn_of_no_graph("the ranks do not communicate through NCCL")
    if not runner.is_batch_invariant or lockstep.shard_of(model).ranks > 1:
        invariance.warn_of_stock_layers(model)
    return runner


@torch.inference_mode(False)
@torch.no_grad()
@progress.stage(_CHECKING)
def fused_runner(model: Any) -> Runner:
    """One layer of each kind is compared, so that this is quick however deep the model is."""
    spec, _ = walker.walk(model)
    short = twin_of(model)
    body, depth = short.base_model, 1 + max(map(spec.layers.index, spec.layers))
    body.layers = body.layers[:depth]
    with internals.without_notices():
        expected = parity.Parity(short)
    _check(_fused_runner(short), expected)
    return _fused_runner(twin_of(model))


def _fused_runner(twin: Any) -> Runner:
    """The CPU's core and Triton are each there only where they are needed."""
    if is_on_gpu(twin):
        from moefuse.runtime.runners.gpu import GpuRunner

        uses_graphs, shard = lockstep.allows_capture(twin), lockstep.shard_of(twin)
        return GpuRunner(*walker.walk(twin), twin.dtype, uses_graphs, shard)
    from moefuse.runtime.runners.cpu import CpuRunner

    return CpuRunner(*walker.walk(twin), twin.dtype)


def _general_runner(model: Any, batches: bool) -> Runner:
    wants_graphs = is_on_gpu(model) and lockstep.allows_capture(model)
    expected = functools.cache(lambda: parity.Parity(twin_of(model)))
    try:
        return _batched_runner(model, expected(), wants_graphs)
    except Unsupported as reason:
        if batches:
            warnings.warn(f"answering one request at a time, because {reason}", stacklevel=2)
    if wants_graphs:
        try:
            with _stock_code_may_fail("a static cache"):
                return _check(StaticRunner(_quickened(model)), expected())
        except Unsupported as reason:
            _warn_of_no_graph(reason)
    runner = SerialRunner(twin_of(model))
    try:
        with _stock_code_may_fail("a cache"):
            return _check(runner, expected())
    except Unsupported:  # a whole prompt and then single tokens is what `generate` gives it
        runner.layout = replace(runner.layout, resumes=False)
        return runner


def _batched_runner(model: Any, expected: parity.Parity, wants_graphs: bool) -> Runner:
    if not internals.has_fixed_rotation(model):
        raise Unsupported("its rotary embedding changes with the length")
    kinds = " ".join(getattr(model.config, "layer_types", None) or ())
    if any(word in kinds for word in ("sparse", "indexed", "compressed")):
        raise Unsupported("its attention is sparse")
    kernels: AttentionKernels
    if is_on_gpu(model):
        from moefuse.backends.gpu import attention as kernels
    else:
        from moefuse.backends.reference import attention as kernels
    with _stock_code_may_fail("paged attention"):
        runner = BatchedRunner(_quickened(model), kernels, wants_graphs)
        _check(runner, expected)
        if wants_graphs and (name := runner.host_operation()):
            _warn_of_no_graph(f"its layers decide things on the host ({name})")
            runner.uses_graphs = False
    return runner


def _quickened(model: Any) -> Any:
    twin = twin_of(model)
    if is_on_gpu(model):
        from moefuse.hf.general.norms import fuse_norms

        fuse_norms(twin)
    return twin


@contextlib.contextmanager
def _stock_code_may_fail(given: str) -> Iterator[None]:
    """Layers that nobody has read may do anything with what they are given."""
    try:
        yield
    except (Unsupported, RankError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unsupported(f"its layers fail with {given} ({one_line(error)})") from error


def _check(runner: Runner, expected: parity.Parity) -> Runner:
    """Some recurrent layers take up a cached state only for a single token."""

    def compare() -> None:
        sizes = sizing.for_one(runner.layout, parity.TOKENS, parity.TOKENS, shares=False)
        runner.allocate(sizes)
        books, sequence = CacheManager(sizes), Sequence(Request(0, expected.ids, 1), [])
        books.open(sequence)

        def run(start: int, end: int, trace: parity.Trace) -> Tensor:
            sequence.tokens = expected.ids[:end]
            chunk = books.chunk(sequence, end - start)
            books.commit(chunk)
            return runner([chunk], None, trace)

        try:
            expected.check(run, runner.layout.resumes)
        finally:
            runner.rest()

    try:
        compare()
    except Unsupported:
        if runner.layout.state_bytes is None or not runner.layout.resumes:
            raise
        runner.layout = replace(runner.layout, resumes=False)
        compare()
    return runner


def _warn_of_no_graph(reason: object) -> None:
    warnings.warn(f"decoding without a CUDA graph, which is slower: {reason}", stacklevel=3)
