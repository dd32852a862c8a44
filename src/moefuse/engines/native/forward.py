"""A model's `forward`, taken over: the native step where it can answer, else the stock layers."""

import functools
import inspect
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from moefuse.backends.cpu.decoder import dismiss_crew, hire_crew
from moefuse.engines import internals
from moefuse.engines.native import parity, watch, weights
from moefuse.engines.native.obstacle import Obstacle, report_once
from moefuse.engines.native.step import Step
from moefuse.spec import Decoder


@dataclass
class _Generation:
    """One call of `generate`, which looks for changes to the model only when a hook is added.

    With the processor's caches just flushed by the weights, a look costs 4% of a token.
    """

    model: Any
    options: dict[str, Any]
    step: Step | None = None
    hooks_made: int = -1

    def needs_one_thread_between_steps(self, ids: torch.Tensor | None) -> bool:
        """PyTorch gains from more only by sorting several rows of logits, or in another model."""
        if ids is None or self.options.get("assistant_model") is not None:
            return False
        config = self.options.get("generation_config") or self.model.generation_config
        return ids.shape[0] == 1 or not self.options.get("do_sample", config.do_sample)


_generation: ContextVar[_Generation | None] = ContextVar("generation", default=None)


class _CurrentStep:
    """A model's step, made again whenever the model has changed. It does not hold the model."""

    def __init__(self, model: Any, spec: Decoder) -> None:
        self._spec, self._classes = spec, watch.module_classes(model)
        self._made: tuple[watch.Snapshot, Step | str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made": None}  # a copy of the model has other tensors

    def answer(self, model: Any, given: dict[str, Any]) -> Any:
        generation = _generation.get()
        if generation is None or generation.model is not model:
            return self._checked(model)(model, given)
        if generation.step is None or generation.hooks_made != watch.hooks_made():
            generation.step = self._checked(model)
            generation.hooks_made = watch.hooks_made()
        output = generation.step(model, given)
        if generation.needs_one_thread_between_steps(given.get("input_ids")):
            hire_crew()
        return output

    def _checked(self, model: Any) -> Step:
        made = self._made
        if made is None or not _is_current(*made):
            made = self._made = watch.Snapshot(model), self._make(model)
        if isinstance(made[1], str):
            raise Obstacle(made[1])
        return made[1]

    def _make(self, model: Any) -> Step | str:
        try:
            watch.check_unaltered(model, self._classes)
            if model.device.type != "cpu":
                raise Obstacle("the model has left the CPU")
            return Step(model, self._spec, weights.gather(model))
        except Obstacle as obstacle:
            return str(obstacle)


def _is_current(snapshot: watch.Snapshot, step: Step | str) -> bool:
    return snapshot.still_holds() and (isinstance(step, str) or step.decoder.is_current())


def take_over(model: Any, spec: Decoder) -> None:
    try:
        parity.check_first_layer(model, spec)
    except Obstacle as obstacle:
        report_once(str(obstacle))
        return
    stock: type = type(model)
    model._native_step = _CurrentStep(model, spec)
    model.__class__ = _native_class(stock)


@functools.cache
def _native_class(stock: Any) -> type:
    """A subclass, since a `forward` on the instance would tie the weights up in a cycle."""
    names = list(inspect.signature(stock.forward).parameters)[1:]

    @functools.wraps(stock.forward)
    def forward(model: Any, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling() and not internals.is_shape_probe(options):
            named = dict(zip(names, arguments, strict=False), **options)
            given = {name: value for name, value in named.items() if value is not None}
            try:
                return model._native_step.answer(model, given)
            except Obstacle as obstacle:
                dismiss_crew()
                report_once(str(obstacle))
        return stock.forward(model, *arguments, **options)

    @functools.wraps(stock.generate)
    def generate(model: Any, *arguments: Any, **options: Any) -> Any:
        outer = _generation.set(_Generation(model, options))
        try:
            return stock.generate(model, *arguments, **options)
        finally:
            dismiss_crew()
            _generation.reset(outer)

    members = {"forward": forward, "generate": generate, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), members)
