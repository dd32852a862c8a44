"""Notices changes to a model that a runner, which does not call its modules, would miss."""

import operator
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Generic, TypeVar

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moefuse.hf import internals, ranks
from moefuse.spec import Unsupported

Made = TypeVar("Made")
Modules = dict[str, tuple[type, dict[str, Any]]]


def _bypassed_modules(model: Any) -> dict[str, nn.Module]:
    called = model, model.get_input_embeddings()
    return {name: module for name, module in model.named_modules() if module not in called}


def _settings(module: nn.Module) -> dict[str, Any]:
    """Plain attributes such as an epsilon, and a `forward` of the instance's own."""
    return {"forward": None} | {
        name: value
        for name, value in vars(module).items()
        if name[0] != "_" and name != "training" and not isinstance(value, Tensor)
    }


def describe_modules(model: Any) -> Modules:
    return {name: (type(each), _settings(each)) for name, each in _bypassed_modules(model).items()}


def _check_unaltered(model: Any, loaded: Modules) -> None:
    if any(_global_hooks()):
        raise Unsupported("a forward hook is set on all modules")
    for name, module in _bypassed_modules(model).items():
        kind, settings = loaded.get(name, (None, {}))
        if type(module) is not kind:
            raise Unsupported(f"{name} has been replaced")
        for setting, value in settings.items():
            if (now := vars(module).get(setting)) is not value and now != value:
                raise Unsupported(f"{name}.{setting} has been changed")
        check_unhooked(name, module)


def check_unhooked(name: str, module: nn.Module) -> None:
    hooks = chain(module._forward_hooks.values(), module._forward_pre_hooks.values())
    if not all(internals.is_output_recorder(each) or each is ranks.check_inputs for each in hooks):
        raise Unsupported(f"{name} has a forward hook")
    if "forward" in vars(module):
        raise Unsupported(f"{name}.forward has been changed")


def hooks_made() -> int:
    """In the whole process."""
    return RemovableHandle.next_id


def _global_hooks() -> tuple[dict[int, Any], ...]:
    return nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks


class _Snapshot:
    """The children, tensors, settings and hooks of a model, compared without a Python loop."""

    def __init__(self, model: Any) -> None:
        modules = list(_bypassed_modules(model).values())
        tables: list[dict[Any, Any]] = [model._modules, vars(model.config), *_global_hooks()]
        tables += model.get_input_embeddings()._parameters, model.get_input_embeddings()._buffers
        self._empty_tables: list[dict[Any, Any]] = []
        for module in modules:
            tables += filter(None, (module._modules, module._parameters, module._buffers))
            for hooks in module._forward_hooks, module._forward_pre_hooks:
                (tables if hooks else self._empty_tables).append(hooks)
        self._views = [table.values() for table in tables]
        settings = [(vars(module), name) for module in modules for name in _settings(module)]
        self._owners, self._names = zip(*settings, strict=True)
        self._members = list(self._current_members())
        self._tensors = [each for each in self._members if isinstance(each, Tensor)]
        self._marks = self._current_marks()

    def still_holds(self) -> bool:
        return (
            not any(self._empty_tables)
            and sum(map(len, self._views), len(self._names)) == len(self._members)
            and all(map(operator.is_, self._current_members(), self._members))
            and self._current_marks() == self._marks
        )

    def _current_marks(self) -> list[object]:
        """These change when a tensor is cast, moved or written in place."""
        return [
            (each.data_ptr(), each.dtype, each.shape, each.is_inference() or each._version)
            for each in self._tensors
        ]

    def _current_members(self) -> Iterator[object]:
        return chain(*self._views, map(dict.get, self._owners, self._names))


class Current(Generic[Made]):
    """What `make` makes of a model, made again whenever the model has changed.

    It does not hold the model, which is then freed as soon as its owner lets go.
    """

    def __init__(self, make: Callable[[Any], Made], loaded: Modules) -> None:
        self._make, self._loaded = make, loaded
        self._made: tuple[_Snapshot, Made | str] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_made": None}  # a copy of the model has other tensors

    def of(self, model: Any) -> Made:
        made = self._made
        if made is None or not made[0].still_holds():
            made = self._made = None  # first, since it may hold much memory
            result: Made | str
            try:
                _check_unaltered(model, self._loaded)
                result = self._make(model)
            except Unsupported as reason:
                result = str(reason)
            made = self._made = _Snapshot(model), result
        if isinstance(made[1], str):
            raise Unsupported(made[1])
        return made[1]

    def forget(self) -> None:
        self._made = None
