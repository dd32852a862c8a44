"""Compares a decode step with the installed transformers, whose layers are code and can change."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moefuse.engines.graph.cache import FixedCache, read_prompt
from moefuse.layers import FusedMoE

PROBE_TOKENS = 8


def distance_from_stock(model: Any, step: Callable[[Tensor], Tensor], cache: FixedCache) -> float:
    """The largest relative error of one token, at each MoE block's input and at the logits.

    The step is handed the stock run's MoE outputs, so that a rounding tie between two experts
    does not count as a difference.
    """
    vocabulary = model.get_input_embeddings().num_embeddings
    ids = torch.linspace(0, vocabulary - 1, PROBE_TOKENS + 2).long()[None, 1:-1].to(model.device)
    cache.start_from(read_prompt(model, ids[:, :-1])[1])
    recorded: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    compared: list[tuple[Tensor, Tensor]] = []

    def record_then_replace(block: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if block not in recorded:
            recorded[block] = inputs[0][-1].clone(), output[-1].clone()
            return output
        compared.append((inputs[0], recorded[block][0]))
        return recorded[block][1].view(output.shape)

    blocks = [module for module in model.modules() if isinstance(module, FusedMoE)]
    hooks = [block.register_forward_hook(record_then_replace) for block in blocks]
    try:
        expected, _ = read_prompt(model, ids)
        compared.append((step(ids[0, -1:].clone()), expected))
    finally:
        for hook in hooks:
            hook.remove()
    errors = [(ours.float() - stock).norm() / stock.float().norm() for ours, stock in compared]
    return torch.stack(errors).max().item()
