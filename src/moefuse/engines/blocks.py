"""A model's MoE blocks: what they compute, and their replacement by fused ones."""

from typing import Any

import torch
from torch import Tensor, nn

from moefuse import formats, layers, ops
from moefuse.checkpoints import Checkpoint, CheckpointError
from moefuse.engines import configs, families, internals, parity
from moefuse.engines.builder import Source
from moefuse.engines.modules import MoEBlock, stop_at_logits
from moefuse.spec import LayerShape


class Blocks:
    """Made from the stock model on the meta device, which it refuses if it cannot match it."""

    def __init__(self, skeleton: Any, family: families.Family) -> None:
        self._skeleton, self._family = skeleton, family
        self._names = [
            name.rpartition(".")[0]
            for name, module in skeleton.named_modules()
            if internals.is_experts(module)
        ]
        self.activation = families.activation_of(skeleton.config)
        self.gates = {f"{name}.{family.shared_gate}" for name in self._names if family.shared_gate}
        try:
            self._routing = family.routing(skeleton.config)
            for name in self._names[:1]:  # one config made them all
                block = skeleton.get_submodule(name)
                ops.check_routing(self._routing, len(block.experts.down_proj))
                parity.check_routing(getattr(block, family.router), family, self._routing)
                parity.check_activation(block.experts, self.activation)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"config.json's routing is not valid: {error}") from error

    def read_routers(self, weights: Source) -> dict[str, Tensor]:
        """In float32 however they are stored: a router is too small to gain from packing."""
        routers = {}
        for block in self._names:
            name = f"{block}.{self._family.router}"
            count, hidden = self._skeleton.get_submodule(name).weight.shape
            stored = weights.matrix(name, (count, hidden), torch.device("cpu"))
            routers[f"{name}.weight"] = formats.dequantize(stored)
        return routers

    def fuse(self, model: nn.Module, tensors: dict[str, Tensor]) -> None:
        """`model` already holds its packed experts. `tensors` are its small ones, not yet cast."""
        family = self._family
        for name in self._names:
            block: Any = model.get_submodule(name)
            router, prefix = getattr(block, family.router), f"{name}.{family.router}"
            stop_at_logits(router)
            if family.float32_logits:
                router.weight = nn.Parameter(tensors[f"{prefix}.weight"])
            bias = None
            if family.selection_bias:
                bias = tensors[f"{prefix}.{family.selection_bias}"]
                delattr(router, family.selection_bias)
            experts = layers.FusedMoE(self._routing, block.experts, bias=bias)
            shared = _child(block, family.shared_experts), _child(block, family.shared_gate)
            model.set_submodule(name, MoEBlock(router, experts, *shared))


def describe_layer(checkpoint: Checkpoint) -> LayerShape:
    """A model's MoE layer, from its config alone."""
    skeleton = configs.skeleton(configs.model_config(checkpoint))
    family = families.find_family(skeleton)
    experts = next(filter(internals.is_experts, skeleton.modules()), None)
    if family is None or experts is None:
        raise CheckpointError(f"{checkpoint.name} has no MoE layer")
    count, hidden, width = experts.down_proj.shape
    routing, activation = family.routing(skeleton.config), families.activation_of(skeleton.config)
    return LayerShape(count, hidden, width, routing, activation, family.selection_bias is not None)


def _child(block: nn.Module, name: str | None) -> nn.Module | None:
    return None if name is None else getattr(block, name)
