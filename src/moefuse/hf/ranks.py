"""Keeps a transformers model's calls the same on all its ranks."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import StoppingCriteriaList

from moefuse.distributed import group, lockstep
from moefuse.hf import internals
from moefuse.spec import Shard


def attach(model: Any, shard: Shard) -> None:
    model._moefuse_shard = shard
    model.base_model.register_forward_pre_hook(check_inputs, with_kwargs=True)
    internals.show_ranks(model, group.mesh(model.device))


def check_inputs(body: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    given = [*arguments, *map(options.get, ("input_ids", "inputs_embeds", "position_ids"))]
    if getattr(mask := options.get("attention_mask"), "ndim", None) == 2:  # others derive from it
        given.append(mask)
    tensors = [each for each in given if isinstance(each, Tensor)]
    if not (any(each.is_cuda for each in tensors) and torch.cuda.is_current_stream_capturing()):
        lockstep.agree(tensors, "the ranks were given different inputs")


class Unanimous(StoppingCriteriaList):
    """A sequence ends on all ranks when it does on one: clocks and callbacks differ."""

    def __call__(self, input_ids: Any, scores: Any, **options: Any) -> Any:
        done = super().__call__(input_ids, scores, **options)
        problem = "the ranks chose different tokens"
        return done.new_tensor(lockstep.agree([input_ids[:, -1:]], problem, *done.tolist()))
