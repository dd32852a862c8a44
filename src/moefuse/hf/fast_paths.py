"""A loaded model's `generate` and `forward`: ours where they can answer, and else transformers'."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from moefuse.distributed import group, lockstep
from moefuse.hf import generate, internals, planning, ranks, watch
from moefuse.models import invariance, walker
from moefuse.offload import OffloadedExperts
from moefuse.spec import GQA, Unsupported

# What `generate` passes to its loop unasked, or what changes no token.
_PLAIN_INPUTS = {"attention_mask", "use_cache", "logits_to_keep", "tokenizer", "synced_gpus"}
_CALLERS_OWN = ("position_ids", "cache", "past_key_values", "cache_params", "logits_processor")


class _FastPaths:
    def __init__(self, model: Any) -> None:
        loaded = watch.describe_modules(model)
        self.engines = watch.Current(generate.Engines, loaded)
        self.native = watch.Current(_native_decoder, loaded)


def _shares_stock_cache(model: Any) -> bool:
    return all(isinstance(layer.attention, GQA) for layer in walker.walk(model)[0].layers)


def _native_decoder(model: Any) -> Any:
    if not planning.has_native_step(model):
        raise Unsupported("the model has left the CPU")
    if not _shares_stock_cache(model):
        raise Unsupported(
            "outside `generate`, latent and linear attention keep transformers' cache"
        )
    runner: Any = planning.fused_runner(model)
    return runner.decoder


def attach(model: Any) -> None:
    model._fast_paths, is_native = _FastPaths(model), planning.has_native_step(model)
    stock: type = type(model)
    model.__class__ = _subclass(stock, is_native)
    is_split = lockstep.shard_of(model).ranks > 1  # the step cannot stop for the ranks' sums
    if is_native:
        try:
            if _shares_stock_cache(model):  # or else only an engine runs the step
                model._fast_paths.native.of(model)
        except Unsupported as reason:
            planning.report_stock_layers(reason)
    elif is_split and model.device.type == "cpu" and walker.can_fuse(model.config):
        planning.report_stock_layers("the model is split among ranks")


class _Call:
    """One of `generate`, which looks for changes to the model only when a hook is added.

    With the processor's caches just flushed by the weights, a look costs 4% of a token.
    """

    def __init__(self, model: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.model = model
        positional = zip(
            ("inputs", "generation_config", "logits_processor"), arguments, strict=False
        )
        self.options = dict(positional, **options)
        self.obstacle: object = "the call is neither greedy nor plainly sampled"
        self.decoder: Any = None
        self.hooks_made = -1

    def leaves_threads_idle(self, rows: int) -> bool:
        """Between steps, PyTorch gains from threads only in another model or in sorting rows."""
        config = self.options.get("generation_config") or self.model.generation_config
        samples = self.options.get("do_sample", config.do_sample)
        return self.options.get("assistant_model") is None and (not samples or rows == 1)


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


def _call_of(model: Any) -> _Call | None:
    call = _call.get()
    return call if call is not None and call.model is model else None


def _native_forward(model: Any, given: dict[str, Any]) -> Any:
    from moefuse.backends.cpu import decoder  # only a CPU needs the compiled core
    from moefuse.hf.native import forward

    try:
        forward.check_call(model, given)
        if (call := _call_of(model)) is None:
            return forward.answer(model._fast_paths.native.of(model), model, given)
        if call.hooks_made != watch.hooks_made():
            call.decoder, call.hooks_made = model._fast_paths.native.of(model), watch.hooks_made()
        output = forward.answer(call.decoder, model, given)
    except Unsupported:
        decoder.stop_thread_pool()
        raise
    if call.leaves_threads_idle(len(output[0])):
        decoder.start_thread_pool()
    return output


def _sample(
    stock: Callable[..., Any],
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    **inputs: Any,
) -> Any:
    settings, call = (logits_processor, stopping_criteria, generation_config), _call_of(model)
    if call is not None:
        try:
            _check_plain(call, inputs)
            mask = inputs.get("attention_mask")
            requests = generate.requests_for(model, input_ids, mask, *settings)
            if lockstep.shard_of(model).ranks > 1:
                lockstep.agree_on(requests, "the ranks were given different inputs")
            tokens = max(len(each.prompt) + each.max_tokens for each in requests)
            with model._fast_paths.engines.of(model).borrow(model, tokens, len(requests)) as engine:
                call.obstacle = None
                return generate.run(engine, requests, input_ids, *settings[1:], streamer)
        except Unsupported as reason:
            if call.obstacle is None:  # some of the answer may be out
                raise
            call.obstacle = str(reason)
    return stock(model, input_ids, *settings, streamer=streamer, **inputs)


def _check_plain(call: _Call, inputs: dict[str, Any]) -> None:
    model = call.model
    given = {name for name, value in inputs.items() if value is not None}
    own = {name for name in _CALLERS_OWN if call.options.get(name) is not None}
    if not call.options.get("logits_processor"):
        own.discard("logits_processor")
    if unknown := own | (given - _PLAIN_INPUTS - set(_CALLERS_OWN)):
        raise Unsupported(f"the call passes {min(unknown)}")
    internals.check_plain_inference(model)
    watch.check_unhooked("the model", model)
    watch.check_unhooked("the embedding", model.get_input_embeddings())


def _criteria(stock: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    made = stock(model, *arguments, **options)
    return ranks.Unanimous(made) if lockstep.shard_of(model).ranks > 1 else made


def _refuse_peft(model: Any) -> None:
    """PEFT looks for `peft_config` before it changes a model. It would fail on a packed layer, and
    pass over our blocks, whose names it does not know. For others the attribute is just absent."""
    if not sys._getframe(1).f_globals.get("__name__", "").startswith("peft."):
        raise AttributeError("peft_config")
    raise TypeError(
        "PEFT (PeftModel, load_adapter) cannot adapt a model that moefuse has packed; "
        "pass the LoRA to moefuse.load as adapter="
    )


@functools.cache
def _subclass(stock: Any, is_native: bool) -> type:
    """Methods on the instance would tie the weights up in a cycle."""
    names = list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)
    def forward(model: Any, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling():
            named = dict(zip(names, arguments, strict=False), **options)
            try:
                return _native_forward(model, {k: v for k, v in named.items() if v is not None})
            except Unsupported as reason:
                planning.report_stock_layers(reason)
        invariance.warn_of_stock_layers(model)
        return stock.forward(model, *arguments, **options)

    @functools.wraps(stock.generate)
    def generate(model: Any, *arguments: Any, **options: Any) -> Any:
        if lockstep.shard_of(model).ranks > 1:
            lockstep.share_random_state(model.device)
        outer = _call.set(call := _Call(model, arguments, options))
        try:
            with group.together():
                result = stock.generate(model, *arguments, **options)
        finally:
            _call.reset(outer)
            if call.decoder is not None:
                call.decoder.rest()
        if call.obstacle is not None and call.decoder is None:
            planning.report_once("generating through transformers' own loop", call.obstacle)
        return result

    def apply(model: Any, *arguments: Any, **options: Any) -> Any:
        """A move or a cast must not leave a cache, or the old weights, behind."""
        for experts in model.modules():
            if isinstance(experts, OffloadedExperts):  # which refuse a move before it has begun
                experts._apply(*arguments, **options)
        model._fast_paths.engines.forget()
        model._fast_paths.native.forget()
        return stock._apply(model, *arguments, **options)

    members = {"generate": generate, "_apply": apply, "_stock_class": stock}
    members["peft_config"] = property(_refuse_peft)
    members |= {"__module__": stock.__module__} | internals.with_own_loop(_sample, _criteria)
    return type(stock.__name__, (stock,), members | ({"forward": forward} if is_native else {}))
