"""A model's stock layers on the same weights, for an engine to change as it likes."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from moefuse.hf import ranks
from moefuse.layers.packing import PackedModule


def twin_of(model: Any) -> Any:
    copies: dict[int, Any] = {}

    def of_value(value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            return copy.deepcopy(value, copies)
        return copy.copy(value) if isinstance(value, dict | set) else value

    def of_module(module: nn.Module | None) -> nn.Module | None:
        if module is None or isinstance(module, PackedModule):
            return module
        if id(module) not in copies:
            twin = copies[id(module)] = object.__new__(
                getattr(module, "_stock_class", type(module))
            )
            vars(twin).update({name: of_value(value) for name, value in vars(module).items()})
            vars(twin).pop("_fast_paths", None)
            twin.training = False
            twin._modules = {name: of_module(child) for name, child in module._modules.items()}
            for key, hook in module._forward_pre_hooks.items():
                if hook is ranks.check_inputs:  # an engine keeps its ranks in step itself
                    del twin._forward_pre_hooks[key]
        return copies[id(module)]

    try:
        return of_module(model)
    finally:
        copies.clear()  # the recursive function is a cycle, and would keep the weights alive
