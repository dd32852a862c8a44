"""Times whole answers through the loop that `moefuse generate` uses."""

import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from moefuse import layers
from moefuse.bench.machine import Machine
from moefuse.bench.timing import percentiles
from moefuse.hf.generation import Completer
from moefuse.loading import describe_kernels


@dataclass(frozen=True)
class _Product:
    """One of a model's matrices, or one layer's experts."""

    bytes: int
    values: int
    share: float = 1.0  # that a token uses
    last_token_only: bool = False


def _products(model: Any) -> list[_Product]:
    products = []
    for module in model.modules():
        if isinstance(module, layers.FusedMoE):
            count, bank = module.experts._count, module.experts._packed()[0]
            parts, down = sum(each.layout.parts for each in bank.matrices), bank.down.layout
            values = count * parts * down.rows * down.columns
            routed = count if module._expert_map is None else len(module._expert_map)
            products.append(_Product(_bytes(module), values, module.routing.top_k / routed))
        elif isinstance(module, nn.Linear):
            values = module.in_features * module.out_features
            is_head = module in model.get_output_embeddings().modules()
            products.append(_Product(_bytes(module), values, last_token_only=is_head))
    return products


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def floor_seconds(model: Any, tokens: int, machine: Machine) -> float:
    """For one pass over `tokens` evenly routed tokens. Only the weights' products count."""
    return sum(
        machine.floor_seconds(
            product.bytes * (1 - (1 - product.share) ** tokens),
            2 * product.values * product.share * (1 if product.last_token_only else tokens),
        )
        for product in _products(model)
    )


def measure_latency(
    model: Any, lengths: tuple[int, int], machine: Machine, *, warm_ups: int, runs: int
) -> dict[str, Any]:
    """One row of results for (tokens in, tokens out). Every run has a new random prompt."""
    tokens_in, tokens_out = lengths
    completer = Completer(model, tokens_in + tokens_out)
    vocabulary = model.get_input_embeddings().num_embeddings
    generator = torch.Generator().manual_seed(0)
    prompts = torch.randint(vocabulary, (warm_ups + runs, tokens_in), generator=generator).tolist()
    answers = [completer.complete(prompt, tokens_out, to_limit=True) for prompt in prompts]
    totals = [answer.seconds[-1] for answer in answers[warm_ups:]]
    firsts = [answer.seconds[0] for answer in answers[warm_ups:]]
    gaps = [gap for answer in answers[warm_ups:] for gap in answer.gaps]
    first_floor, token_floor = (floor_seconds(model, count, machine) for count in (tokens_in, 1))
    floor = first_floor + (tokens_out - 1) * token_floor
    return {
        "input_len": tokens_in,
        "output_len": tokens_out,
        "backend": f"{describe_kernels(model)}; {completer.description}",
        "seconds": percentiles(totals),
        "first_token_seconds": percentiles(firsts),
        "output_token_seconds": percentiles(gaps) if gaps else None,
        "floor_seconds": floor,
        "first_token_floor_seconds": first_floor,
        "output_token_floor_seconds": token_floor,
        "share_of_floor": floor / statistics.median(totals),
    }
