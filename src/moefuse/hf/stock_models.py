"""The models that plain transformers builds from a checkpoint, and where its tensors go in them."""

import contextlib
import copy
from typing import Any

import torch
import transformers
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from moefuse.checkpoints import Checkpoint
from moefuse.hf import configs, internals

_PACKED = ".weight_packed"


class StockModel:
    """A tensor that finds no place is dropped with a warning, and its module stays random."""

    def __init__(self, model: Any) -> None:
        modules = dict(model.named_modules())
        self.linears = {name for name, module in modules.items() if isinstance(module, nn.Linear)}
        self._experts = {
            name
            for name, module in modules.items()
            if internals.is_experts(module) and not module.has_bias
        }
        self._tensors = {*model.state_dict(), *(name + _PACKED for name in self.linears)}
        self._place = internals.placer(model, self._tensors)

    def linear(self, stored: str) -> str | None:
        """The layer that a packed matrix is loaded into."""
        name, is_converted = self._place(stored + _PACKED)
        module = name.removesuffix(_PACKED)
        return module if module in self.linears and not is_converted else None

    def converts(self, stored: str) -> bool:
        """Whether it joins or splits the tensor. It may then take floats for packed codes."""
        name, is_converted = self._place(stored)
        return is_converted and name in self._tensors

    def stacks(self, stored: str) -> bool:
        """Whether it joins one expert's matrix to its stack. Only then does it unpack one."""
        name, is_converted = self._place(f"{stored}.weight")
        return is_converted and name.rpartition(".")[0] in self._experts


def stock_models(checkpoint: Checkpoint, skeleton: Any) -> list[StockModel]:
    """One, or for a multimodal checkpoint one for each class that it may be loaded with."""
    config = configs.whole_config(checkpoint)
    if config.model_type == skeleton.config.model_type:
        return [StockModel(skeleton)]
    mappings = MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    classes: list[Any] = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    classes += [getattr(transformers, str(name), None) for name in config.architectures or ()]
    models = []
    for kind in dict.fromkeys(filter(None, classes)):
        # A class that cannot be built, for whatever reason, cannot give a wrong answer either.
        with contextlib.suppress(Exception), torch.device("meta"):
            own = config if isinstance(config, kind.config_class) else config.get_text_config()
            models.append(kind._from_config(copy.deepcopy(own), experts_implementation="eager"))
    return list(map(StockModel, models))
