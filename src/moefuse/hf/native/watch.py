"""Notices changes to a model that the native step, which calls none of its modules, would miss."""

import operator
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moefuse.hf import internals
from moefuse.hf.native.obstacle import Obstacle


def bypassed_modules(model: Any) -> dict[str, nn.Module]:
    called = model, model.get_input_embeddings()
    return {name: module for name, module in model.named_modules() if module not in called}


def _settings(module: nn.Module) -> dict[str, Any]:
    """Plain attributes such as an epsilon, and a `forward` of the instance's own."""
    return {"forward": None} | {
        name: value
        for name, value in vars(module).items()
        if name[0] != "_" and name != "training" and not isinstance(value, Tensor)
    }


def describe_modules(model: Any) -> dict[str, tuple[type, dict[str, Any]]]:
    return {name: (type(each), _settings(each)) for name, each in bypassed_modules(model).items()}


def check_unaltered(model: Any, loaded: dict[str, tuple[type, dict[str, Any]]]) -> None:
    if any(_global_hooks()):
        raise Obstacle("a forward hook is set on all modules")
    for name, module in bypassed_modules(model).items():
        kind, settings = loaded.get(name, (None, {}))
        if type(module) is not kind:
            raise Obstacle(f"{name} has been replaced")
        for setting, value in settings.items():
            if (now := vars(module).get(setting)) is not value and now != value:
                raise Obstacle(f"{name}.{setting} has been changed")
        hooks = chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
        if not all(map(internals.is_output_recorder, hooks)):
            raise Obstacle(f"{name} has a forward hook")


def hooks_made() -> int:
    """In the whole process."""
    return RemovableHandle.next_id


def _global_hooks() -> tuple[dict[int, Any], ...]:
    return nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


class Snapshot:
    """The children, tensors, settings and hooks of a model, compared without a Python loop."""

    def __init__(self, model: Any) -> None:
        modules = list(bypassed_modules(model).values())
        tables: list[dict[Any, Any]] = [model._modules, *_global_hooks()]
        self._empty_tables: list[dict[Any, Any]] = []
        for module in modules:
            tables += filter(None, (module._modules, module._parameters, module._buffers))
            for hooks in module._forward_hooks, module._forward_pre_hooks:
                (tables if hooks else self._empty_tables).append(hooks)
        self._views = [table.values() for table in tables]
        settings = [(vars(module), name) for module in modules for name in _settings(module)]
        self._owners, self._names = zip(*settings, strict=True)
        self._members = list(self._current_members())

    def still_holds(self) -> bool:
        return (
            not any(self._empty_tables)
            and sum(map(len, self._views), len(self._names)) == len(self._members)
            and all(map(operator.is_, self._current_members(), self._members))
        )

    def _current_members(self) -> Iterator[object]:
        return chain(*self._views, map(dict.get, self._owners, self._names))
