"""A model's `forward`, taken over: the native step where it can answer, else the stock layers."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from moefuse.backends.cpu.decoder import start_thread_pool, stop_thread_pool
from moefuse.hf import internals
from moefuse.hf.native import minimum_length, parity, watch
from moefuse.hf.native.current import CurrentStep
from moefuse.hf.native.obstacle import Obstacle, report_once
from moefuse.hf.native.step import Step
from moefuse.models import invariance
from moefuse.spec import Decoder


def take_over(model: Any, describe: Callable[[Any], Decoder]) -> None:
    try:
        parity.check_first_layer(model, describe(model.config))
    except Obstacle as obstacle:
        report_once(str(obstacle))
        return
    stock: type = type(model)
    model._native_step = CurrentStep(model, describe)
    model.__class__ = _native_class(stock)


class _Generation:
    """One call of `generate`, which looks for changes to the model only when a hook is added.

    With the processor's caches just flushed by the weights, a look costs 4% of a token.
    """

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.model = model
        config = options.get("generation_config") or model.generation_config
        self._samples = options.get("do_sample", config.do_sample)
        self._has_assistant = options.get("assistant_model") is not None
        self._step: Step | None = None
        self._hooks_made = -1

    def answer(self, given: dict[str, Any]) -> Any:
        if self._step is None or self._hooks_made != watch.hooks_made():
            self._step = self.model._native_step.of(self.model)
            self._hooks_made = watch.hooks_made()
        output = self._step(self.model, given)
        # Between steps, PyTorch gains from threads only in another model or in sorting many rows.
        if not self._has_assistant and (not self._samples or output[0].shape[:1] == (1,)):
            start_thread_pool()
        return output


_generation: ContextVar[_Generation | None] = ContextVar("generation", default=None)


def _answer(model: Any, given: dict[str, Any]) -> Any:
    generation = _generation.get()
    if generation is not None and generation.model is model:
        return generation.answer(given)
    return model._native_step.of(model)(model, given)


@functools.cache
def _native_class(stock: Any) -> type:
    """A subclass, since a `forward` on the instance would tie the weights up in a cycle."""
    names = list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)
    def forward(model: Any, *arguments: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling():
            invariance.warn_of_stock_layers(model)
        elif not internals.is_shape_probe(options):
            named = dict(zip(names, arguments, strict=False), **options)
            given = {name: value for name, value in named.items() if value is not None}
            try:
                return _answer(model, given)
            except Obstacle as obstacle:
                stop_thread_pool()
                report_once(str(obstacle))
                invariance.warn_of_stock_layers(model)
        return stock.forward(model, *arguments, **options)

    @functools.wraps(stock.generate)
    def generate(model: Any, *arguments: Any, **options: Any) -> Any:
        outer = _generation.set(_Generation(model, options))
        try:
            return stock.generate(model, *arguments, **options)
        finally:
            stop_thread_pool()
            _generation.reset(outer)

    members = {"forward": forward, "generate": generate, "__module__": stock.__module__}
    members |= internals.mapping_logits_processors(stock, minimum_length.cheaper)
    return type(stock.__name__, (stock,), members)
