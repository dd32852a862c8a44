"""A model's MoE blocks: what they compute, and their replacement by fused ones."""

from typing import Any

from torch import Tensor, nn

from moefuse import layers, ops
from moefuse.checkpoints import Checkpoint, CheckpointError
from moefuse.hf import configs, ignored_settings, internals
from moefuse.layers.sharding import ExpertsPart
from moefuse.models import families, rules
from moefuse.models.modules import MoEBlock, PairMoEBlock, RoutedExperts, stop_at_logits
from moefuse.spec import Activation, LayerShape

_EXPERT_TENSORS = {
    f"{projection}{suffix}"
    for projection in ("gate_up_proj", "up_proj", "down_proj")
    for suffix in ("", "_bias")
}


class Blocks:
    """Made from the stock model on the meta device, which it refuses if it cannot match it."""

    def __init__(self, skeleton: Any, family: families.Family) -> None:
        self._family = family
        self.activations = {
            name: _activation(module, skeleton.config)
            for name, module in skeleton.named_modules()
            if internals.is_experts(module)
        }
        self._names = [name.rpartition(".")[0] for name in self.activations]
        self.selection_bias = None
        try:
            self.routing = family.routing(skeleton.config)
            if self.routing is not None and self._names:  # one config made all the blocks
                block = skeleton.get_submodule(self._names[0])
                if family.selection_bias in block.state_dict():
                    self.selection_bias = family.selection_bias
                ops.check_routing(self.routing, len(block.experts.down_proj))
                router = getattr(block, family.router)
                rules.check_routing(router, self.routing, self.selection_bias)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"config.json's routing is not valid: {error}") from error
        if self.activations:
            ignored_settings.check_moe(skeleton, self.routing, self.activations.values())

    def fuse(self, model: Any, tensors: dict[str, Tensor]) -> None:
        """`model` already holds its packed experts. `tensors` are its small ones, not yet cast."""
        family = self._family
        if self.routing is None:
            for name in self.activations:
                model.set_submodule(name, RoutedExperts(model.get_submodule(name)))
            return
        for name in self._names:
            block = model.get_submodule(name)
            router = getattr(block, family.router)
            stop_at_logits(router)
            if family.float32_logits:
                router.weight = nn.Parameter(tensors[f"{name}.{family.router}.weight"].float())
            bias = None
            if self.selection_bias:
                bias = tensors[f"{name}.{self.selection_bias}"]
                holder, _, attribute = self.selection_bias.rpartition(".")
                delattr(block.get_submodule(holder), attribute)
            if is_part := isinstance(block.experts, ExpertsPart):
                experts = block.experts.with_routing(self.routing, bias)
            else:
                experts = layers.FusedMoE(self.routing, block.experts, bias=bias)
            shared = _child(block, family.shared_experts), _child(block, family.shared_gate)
            kind = PairMoEBlock if family.returns_pair else MoEBlock
            model.set_submodule(name, kind(router, experts, *shared, is_part=is_part))


def describe_layer(checkpoint: Checkpoint) -> LayerShape:
    """A model's MoE layer, from its config alone."""
    skeleton = configs.skeleton(configs.model_config(checkpoint))
    family = families.find_family(skeleton)
    if family is None or not (blocks := Blocks(skeleton, family)).activations:
        raise CheckpointError(f"{checkpoint.name} has no MoE layer")
    if blocks.routing is None:
        raise CheckpointError(
            f"{checkpoint.name} keeps its own router, which is not timed; give its shape instead"
        )
    name, activation = next(iter(blocks.activations.items()))
    sizes = internals.expert_sizes(skeleton.get_submodule(name))
    return LayerShape(*sizes, blocks.routing, activation, blocks.selection_bias is not None)


def _activation(experts: Any, config: Any) -> Activation:
    """Refuses experts that do anything between or after their products that the kernels do not."""
    refusal = f"the MoE family {config.model_type!r} is not supported: {type(experts).__name__}"
    if getattr(experts, "has_post_expert_norm", False):
        raise CheckpointError(f"{refusal} normalizes each expert's output")
    if unknown := experts.state_dict().keys() - _EXPERT_TENSORS:
        raise CheckpointError(f"{refusal} has a part that the kernels lack, {min(unknown)}")
    if (activation := rules.match_activation(experts)) is None:
        named = getattr(config, "hidden_act", None)
        raise CheckpointError(
            f"{refusal} has an activation that the kernels lack"
            + (f" (hidden_act is {named!r})" if named else "")
        )
    return activation


def _child(block: nn.Module, name: str | None) -> nn.Module | None:
    return None if name is None else getattr(block, name)
