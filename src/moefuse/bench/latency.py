"""Times whole answers through the engine that `moefuse generate` uses."""

import contextlib
import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from moefuse import layers
from moefuse.bench.machine import Machine
from moefuse.bench.timing import percentiles
from moefuse.loading import describe_kernels
from moefuse.models.modules import RoutedExperts
from moefuse.runtime.completion import complete
from moefuse.runtime.engine import Engine
from moefuse.runtime.requests import Request


@dataclass(frozen=True)
class _Product:
    """One of a model's matrices, or one layer's experts."""

    bytes: int
    values: int
    share: float = 1.0  # that a token uses
    last_token_only: bool = False


def _experts(module: nn.Module, share: float) -> list[_Product]:
    """Those that this rank holds, which may be none."""
    products = []
    for experts in (each for each in module.modules() if isinstance(each, layers.Experts)):
        bank = experts._packed()[0]
        parts, down = sum(each.layout.parts for each in bank.matrices), bank.down.layout
        values = experts._count * parts * down.rows * down.columns
        products.append(_Product(_bytes(experts), values, share))
    return products


@torch.inference_mode()
def _choices(model: Any) -> dict[nn.Module, int]:
    """How many experts a family's own router gives a token. Configs name that in many ways."""
    counts: dict[nn.Module, int] = {}

    def note(module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        counts[module] = (options["top_k_index"] if len(arguments) < 2 else arguments[1]).shape[-1]

    routed = [each for each in model.modules() if isinstance(each, RoutedExperts)]
    with contextlib.ExitStack() as hooks:
        for module in routed:
            hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        if routed:
            model.base_model(
                torch.zeros(1, 2, dtype=torch.int64, device=model.device), use_cache=False
            )
    return counts


def _products(model: Any) -> list[_Product]:
    products, top_k = [], _choices(model)
    for module in model.modules():
        if isinstance(module, layers.FusedMoE):
            count = module.experts._count
            routed = count if module._expert_map is None else len(module._expert_map)
            products += _experts(module, module.routing.top_k / routed)
        elif isinstance(module, RoutedExperts):
            products += _experts(module, top_k[module] / module.num_experts)
        elif isinstance(module, nn.Linear):
            values = module.in_features * module.out_features
            is_head = module in model.get_output_embeddings().modules()
            products.append(_Product(_bytes(module), values, last_token_only=is_head))
    return products


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _floor_seconds(products: list[_Product], tokens: int, machine: Machine) -> float:
    """For one pass over `tokens` evenly routed tokens. Only the weights' products count."""
    return sum(
        machine.floor_seconds(
            product.bytes * (1 - (1 - product.share) ** tokens),
            2 * product.values * product.share * (1 if product.last_token_only else tokens),
        )
        for product in products
    )


def measure_latency(
    model: Any,
    engine: Engine,
    lengths: tuple[int, int],
    machine: Machine,
    *,
    warm_ups: int,
    runs: int,
) -> dict[str, Any]:
    """One row of results for (tokens in, tokens out). Every run has a new random prompt."""
    tokens_in, tokens_out = lengths
    vocabulary, generator = engine.runner.vocabulary, torch.Generator().manual_seed(0)
    prompts = torch.randint(vocabulary, (warm_ups + runs, tokens_in), generator=generator).tolist()
    answers = [complete(engine, Request(0, prompt, tokens_out)) for prompt in prompts]
    totals = [answer.seconds[-1] for answer in answers[warm_ups:]]
    firsts = [answer.seconds[0] for answer in answers[warm_ups:]]
    gaps = [gap for answer in answers[warm_ups:] for gap in answer.gaps]
    products = _products(model)
    first_floor, token_floor = (_floor_seconds(products, each, machine) for each in (tokens_in, 1))
    floor = first_floor + (tokens_out - 1) * token_floor
    return {
        "input_len": tokens_in,
        "output_len": tokens_out,
        "backend": f"{describe_kernels(model)}; {engine.description}",
        "seconds": percentiles(totals),
        "first_token_seconds": percentiles(firsts),
        "output_token_seconds": percentiles(gaps) if gaps else None,
        "floor_seconds": floor,
        "first_token_floor_seconds": first_floor,
        "output_token_floor_seconds": token_floor,
        "share_of_floor": floor / statistics.median(totals),
    }
