"""Compares a decode step with the installed transformers, whose layers are code and can change."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moefuse.distributed import lockstep
from moefuse.layers import FusedMoE
from moefuse.models.modules import RoutedExperts
from moefuse.runtime.graph.cache import read_prompt

PROBE_TOKENS = 8
# Rounding to bfloat16 gave up to 0.012 on random models of 48 layers, and 0.023 on Granite.
LARGEST_DISTANCE = 0.1


def probe_ids(model: Any) -> Tensor:
    vocabulary = model.get_input_embeddings().num_embeddings
    return torch.linspace(0, vocabulary - 1, PROBE_TOKENS + 2).long()[None, 1:-1].to(model.device)


def distance_from_stock(
    model: Any, ids: Tensor, run: Callable[[], Tensor], first: int = 0
) -> float:
    """The largest relative error at each MoE block's input, and at the last token's logits.

    `run` takes `ids` [1, T] from `first` on, in order. It is handed the stock run's MoE outputs,
    so that a rounding tie between two experts does not count as a difference.
    """
    untaken: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    compared: list[tuple[Tensor, Tensor]] = []

    def record_then_replace(block: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if block not in untaken:
            untaken[block] = inputs[0][first:].clone(), output[first:].clone()
            return output
        (stock_input, stock_output), count = untaken[block], len(output)
        untaken[block] = stock_input[count:], stock_output[count:]
        compared.append((inputs[0], stock_input[:count]))
        return stock_output[:count]

    blocks = [each for each in model.modules() if isinstance(each, FusedMoE | RoutedExperts)]
    hooks = [block.register_forward_hook(record_then_replace) for block in blocks]
    try:
        expected, _ = read_prompt(model, ids)
        compared.append((run(), expected))
    finally:
        for hook in hooks:
            hook.remove()
    errors = [(ours.float() - stock).norm() / stock.float().norm() for ours, stock in compared]
    return lockstep.worst(model, torch.stack(errors).max().item())
