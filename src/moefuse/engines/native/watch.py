"""Notices changes to a model that the native step, which calls none of its modules, would miss."""

import operator
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from moefuse.engines import internals
from moefuse.engines.native.obstacle import Obstacle


def bypassed_modules(model: Any) -> dict[str, nn.Module]:
    called = model, model.get_input_embeddings()
    return {name: module for name, module in model.named_modules() if module not in called}


def module_classes(model: Any) -> dict[str, type]:
    return {name: type(module) for name, module in bypassed_modules(model).items()}


def check_unaltered(model: Any, loaded_classes: dict[str, type]) -> None:
    if any(_global_hooks()):
        raise Obstacle("a forward hook is set on all modules")
    for name, module in bypassed_modules(model).items():
        if type(module) is not loaded_classes.get(name) or "forward" in vars(module):
            raise Obstacle(f"{name} has been replaced")
        hooks = chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
        if not all(map(internals.is_output_recorder, hooks)):
            raise Obstacle(f"{name} has a forward hook")


def hooks_made() -> int:
    """In the whole process."""
    return RemovableHandle.next_id


def _global_hooks() -> tuple[dict[int, Any], ...]:
    return nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


class Snapshot:
    """The children, tensors and hooks of a model. Compared each call, so with no Python loop."""

    def __init__(self, model: Any) -> None:
        modules = list(bypassed_modules(model).values())
        tables: list[dict[Any, Any]] = [model._modules, *_global_hooks()]
        self._empty_tables: list[dict[Any, Any]] = []
        for module in modules:
            tables += filter(None, (module._modules, module._parameters, module._buffers))
            for hooks in module._forward_hooks, module._forward_pre_hooks:
                (tables if hooks else self._empty_tables).append(hooks)
        self._views = [table.values() for table in tables]
        self._attributes = [vars(module) for module in modules]
        self._members = list(self._current_members())
        self._sizes = self._current_sizes()

    def still_holds(self) -> bool:
        return (
            not any(self._empty_tables)
            and self._current_sizes() == self._sizes
            and all(map(operator.is_, self._current_members(), self._members))
        )

    def _current_members(self) -> Iterator[object]:
        return chain.from_iterable(self._views)

    def _current_sizes(self) -> tuple[int, int]:
        # A `forward` set on an instance is one more attribute.
        return sum(map(len, self._views)), sum(map(len, self._attributes))
