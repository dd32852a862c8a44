"""Times every contender on the same inputs, and checks what the timed calls wrote."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from benchmarks.peers import cases
from benchmarks.peers.cases import Builder, Case, Router
from benchmarks.peers.rows import ROUTING, Row, largest_error
from moefuse import formats
from moefuse.bench import timing
from moefuse.bench.layer import COLD_BYTES
from moefuse.bench.layer_check import Checker
from moefuse.bench.machine import Machine
from moefuse.spec import LayerShape

# A short call needs many repeats in a graph: its time depends on how many experts it happens to
# touch, and is small beside the cost of a replay.
_MANY_CALLS, _FEW_CALLS = 32, 4
_MOST_TOKENS_OF_A_SHORT_CALL = 64


@dataclass(frozen=True)
class Sweep:
    """What a run's shapes have in common."""

    tokens: tuple[int, ...]
    skew: float  # the spread of the experts' mean logits
    machine: Machine
    device: torch.device


def measure_layers(
    shape: LayerShape, weights: str, builders: dict[str, Builder], sweep: Sweep
) -> Iterator[Row]:
    """The tokens, floor, times and errors of each cell of one shape."""
    torch.manual_seed(0)  # a shape's cells do not depend on which shapes ran before
    device = sweep.device
    popularity = sweep.skew * torch.randn(shape.experts, device=device)
    case = cases.random_case(shape, weights, sweep.tokens, device)
    checker = _checker(case)
    expert_values = 3 * shape.hidden * shape.width
    expert_bytes = expert_values * cases.BYTES_PER_VALUE[weights]
    copies = max(2, math.ceil(COLD_BYTES / (shape.experts * expert_bytes)))
    layers = {name: [build(case) for _ in range(copies)] for name, build in builders.items()}
    for tokens in sweep.tokens:
        count = max(copies, _MANY_CALLS if tokens <= _MOST_TOKENS_OF_A_SHORT_CALL else _FEW_CALLS)
        x = torch.randn(count, tokens, shape.hidden, dtype=torch.bfloat16, device=device)
        logits = popularity + torch.randn(count, tokens, shape.experts, device=device)
        touched = statistics.mean(checker.route(each)[1].unique().numel() for each in logits)
        floor = sweep.machine.floor_seconds(
            touched * expert_bytes + 2 * x[0].nbytes,
            2 * tokens * shape.routing.top_k * expert_values,
        )
        times, errors, check = {}, {}, checker.layer_check(_ends(x), _ends(logits))
        for name, forwards in layers.items():
            calls = [partial(forwards[at % copies], x[at], logits[at]) for at in range(count)]
            series = timing.series(calls, device)
            times[name] = statistics.median(series.microseconds())
            errors[name] = _error(weights, check, series.results)
            del series  # its graph holds every call's scratch memory
        yield {"tokens": tokens, "floor": floor * 1e6, "us": times, "error": errors}


def measure_routing(shape: LayerShape, routers: dict[str, Router], sweep: Sweep) -> Iterator[Row]:
    """Like `measure_layers`, from the logits to each token's experts and weights."""
    torch.manual_seed(0)
    device = sweep.device
    popularity = sweep.skew * torch.randn(shape.experts, device=device)
    bias = cases.random_bias(shape, device)
    checker = Checker(shape, bias, None)
    for tokens in sweep.tokens:
        logits = popularity + torch.randn(_MANY_CALLS, tokens, shape.experts, device=device)
        floor = sweep.machine.floor_seconds(logits[0].nbytes, 0)
        times, errors = {}, {}
        for name, route in routers.items():
            calls = [partial(route, each, shape.routing, bias) for each in logits]
            series = timing.series(calls, device)
            times[name] = statistics.median(series.microseconds())
            weights, ids = zip(*series.results, strict=True)
            errors[name] = _error(ROUTING, checker.routing_error, logits, weights, ids)
            del series
        yield {"tokens": tokens, "floor": floor * 1e6, "us": times, "error": errors}


def _checker(case: Case) -> Checker:
    gate_up = formats.map_tensors(case.gate_up, lambda tensor: tensor.unflatten(1, (2, -1)))
    down = formats.map_tensors(case.down, lambda tensor: tensor.unsqueeze(1))
    return Checker(case.shape, case.bias, (gate_up, down))


def _ends(by_call: Tensor | Sequence[Tensor]) -> Tensor:
    """The tokens of the first call and of the last, which are those that are checked."""
    return torch.cat([by_call[0], by_call[-1]])


def _error(weights: str, check: Callable[..., float], *by_call: Tensor | Sequence[Tensor]) -> float:
    ends = [_ends(each) for each in by_call]
    error = check(*ends)
    # The checker finds routing ties by a random nudge, which can miss one. A fault shows twice.
    return error if error < largest_error(weights) else check(*ends)
