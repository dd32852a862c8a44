"""Times whole answers through the engine that `moefuse generate` uses."""

import contextlib
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from moefuse import layers, offload, ops
from moefuse.bench.machine import Machine, read_on_cpu
from moefuse.bench.timing import percentiles
from moefuse.loading import describe_kernels
from moefuse.models.modules import RoutedExperts
from moefuse.runtime.completion import complete
from moefuse.runtime.engine import Engine
from moefuse.runtime.requests import Request

_READ_LAYERS = 8


@dataclass(frozen=True)
class _Product:
    """One of a model's matrices, or one layer's experts."""

    bytes: int
    values: int
    share: float = 1.0  # that a token uses
    last_token_only: bool = False
    is_routed: bool = False

    def bytes_read(self, tokens: int) -> float:
        """By so many evenly routed tokens."""
        return self.bytes * (1 - (1 - self.share) ** tokens)


def _experts(module: nn.Module, share: float) -> list[_Product]:
    """Those that this rank holds, which may be none."""
    products = []
    for experts in (each for each in module.modules() if isinstance(each, layers.Experts)):
        bank = experts._packed()[0]
        parts, down = sum(each.layout.parts for each in bank.matrices), bank.down.layout
        values = experts._count * parts * down.rows * down.columns
        tensors = ops.flatten_banks(experts._packed())[0]
        size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        products.append(_Product(size, values, share, is_routed=True))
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
            product.bytes_read(tokens),
            2 * product.values * product.share * (1 if product.last_token_only else tokens),
        )
        for product in products
    )


def _routed_bytes(products: list[_Product], tokens: int) -> float:
    return sum(product.bytes_read(tokens) for product in products if product.is_routed)


def _host_bytes_per_second(cache: Any) -> float:
    """The best of all threads' plain reads of the experts themselves, a layer at a time."""
    rates = []
    for layer in cache.layers[-_READ_LAYERS:]:
        words, start = layer.on_host.gate_up.data.flatten().view(torch.int32), time.perf_counter()
        read_on_cpu(words[: len(words) // 64 * 64])
        rates.append(words.nbytes / (time.perf_counter() - start))
    return max(rates)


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
    answers, cache = [], offload.cache_of(model)
    for run, prompt in enumerate(prompts):
        if run == warm_ups and cache is not None:
            cache.take_tallies()
        answers.append(complete(engine, Request(0, prompt, tokens_out)))
    totals = [answer.seconds[-1] for answer in answers[warm_ups:]]
    firsts = [answer.seconds[0] for answer in answers[warm_ups:]]
    gaps = [gap for answer in answers[warm_ups:] for gap in answer.gaps]
    products = _products(model)
    first_floor, token_floor = (_floor_seconds(products, each, machine) for each in (tokens_in, 1))
    miss_rates: list[float | None] = [None, None]
    if cache is not None:
        single, several = cache.take_tallies()
        tallies = several if tokens_in > 1 else single, single
        miss_rates = [each.missed / each.used if each.used else None for each in tallies]
        # A missed byte is read from the host's memory, and not from the GPU's.
        slower = 1 / _host_bytes_per_second(cache) - 1 / machine.bytes_per_second
        first_floor += (miss_rates[0] or 0) * _routed_bytes(products, tokens_in) * slower
        token_floor += (miss_rates[1] or 0) * _routed_bytes(products, 1) * slower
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
        "first_token_miss_rate": miss_rates[0],
        "output_token_miss_rate": miss_rates[1],
        "share_of_floor": floor / statistics.median(totals),
    }
