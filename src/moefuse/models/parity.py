"""Compares a runner with the installed transformers, whose layers are code and can change.

Each layer is given the stock model's input, so that rounding cannot grow from one to the next, and
all of it is compared: attention, router and experts. A near tie between two experts falls the
other way for the odd token, and a fault moves most of them.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moefuse import layers
from moefuse.distributed import lockstep
from moefuse.spec import Unsupported

TOKENS = 28
# A prompt's first chunk; short ones, which a lost state would spoil whole; and single tokens.
_PHASES = 12, 8, 8
# Rounding to int8 or bfloat16 at other places moves a layer's update by up to about 0.02.
_LARGEST_DISTANCE = 0.05
# In FP8 such a difference changes codes, so that two right runs differ by up to about 0.08.
_LARGEST_DISTANCE_IN_FP8 = 0.12
_RESIDUAL_ROUNDINGS = 16  # where an update is smaller than so many, they are its yardstick


@dataclass(frozen=True)
class Trace:
    """The residual stream after each layer, [layers, T, width]."""

    forced: Tensor
    seen: Tensor

    def exchange(self, layer: int, residual: Tensor) -> Tensor:
        self.seen[layer] = residual.reshape(self.seen.shape[1:])
        return self.forced[layer].view(residual.shape).to(residual.dtype, copy=True)


def decoder_layers(model: Any) -> nn.ModuleList:
    lists = (each for each in model.modules() if isinstance(each, nn.ModuleList))
    if (found := max(lists, key=lambda each: len(list(each.modules())), default=None)) is None:
        raise Unsupported("the model has no list of layers")
    return found


@contextlib.contextmanager
def _after_each_layer(model: Any, call: Callable[[int, Tensor, Tensor], Tensor]) -> Iterator[None]:
    """`call` gets a layer's number, input and output, and gives the output to go on with."""
    numbers = itertools.count()

    def hook(layer: nn.Module, arguments: Any, options: Any, output: Any) -> Any:
        given = arguments[0] if arguments else options["hidden_states"]
        if isinstance(output, Tensor):
            return call(next(numbers), given, output)
        return call(next(numbers), given, output[0]), *output[1:]

    with contextlib.ExitStack() as hooks:
        for layer in decoder_layers(model):
            hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        yield


def traced(model: Any, trace: Trace | None) -> contextlib.AbstractContextManager[None]:
    """For one pass of a runner that calls the model's own layers."""
    if trace is None:
        return contextlib.nullcontext()
    return _after_each_layer(model, lambda layer, given, output: trace.exchange(layer, output))


def _always_in_fp8(model: Any) -> bool:
    modules = list(model.modules())
    weights = [each._packed() for each in modules if isinstance(each, layers.Linear)]
    weights += [each._packed()[0].down for each in modules if isinstance(each, layers.Experts)]
    layouts = (each.layout for each in weights if each.layout.activations.element == "fp8")
    return any(each.batch_invariant or not each.activations.optional for each in layouts)


class Parity:
    """What the stock layers of `model` give for `ids`."""

    def __init__(self, model: Any) -> None:
        vocabulary = model.get_input_embeddings().num_embeddings
        self._shard, pairs = lockstep.shard_of(model), []
        self._limit = _LARGEST_DISTANCE_IN_FP8 if _always_in_fp8(model) else _LARGEST_DISTANCE
        self.ids = torch.linspace(0, vocabulary - 1, TOKENS + 2)[1:-1].long().tolist()

        def record(layer: int, given: Tensor, output: Tensor) -> Tensor:
            pairs.append(
                torch.stack([each.reshape(TOKENS, -1).float() for each in (given, output)])
            )
            return output

        with _after_each_layer(model, record):
            ids = torch.tensor([self.ids], device=model.device)
            self._logits = model(ids, use_cache=False, return_dict=True).logits[0].float()
        inputs, self._outputs = torch.stack(pairs, 1)
        floor = _RESIDUAL_ROUNDINGS * torch.finfo(model.dtype).eps * self._outputs.norm(dim=2)
        self._yardsticks = (self._outputs - inputs).norm(dim=2) + floor

    def check(self, run: Callable[[int, int, Trace], Tensor], resumes: bool = True) -> None:
        """`run` takes the tokens from a start to an end, and gives the logits of the last."""
        first, prompt = _PHASES[0], TOKENS - _PHASES[2]
        edges = [0, *range(first if resumes else prompt, prompt, 2), *range(prompt, TOKENS + 1)]
        seen, logits = [], []
        for start, end in itertools.pairwise(edges):
            forced = self._outputs[:, start:end].contiguous()
            seen.append(torch.full_like(forced, torch.nan))
            logits.append(run(start, end, Trace(forced, seen[-1]))[0].to(torch.float32, copy=True))
        errors = _errors(torch.cat(seen, 1), self._outputs, self._yardsticks)
        phases = errors.split(_PHASES, 1)
        typical = [errors.median(1).values, *(each.quantile(0.25, 1) for each in phases)]
        expected = self._logits[[end - 1 for end in edges[1:]]]
        of_logits = _errors(torch.stack(logits), expected, expected.norm(dim=1)).median()
        distances = torch.cat([torch.stack(typical).amax(0), of_logits[None]])
        distance = lockstep.worst(self._shard, distances.max().item())
        if distance > self._limit:
            worst = int(distances.argmax())
            place = "its head" if worst == len(errors) else f"its layer {worst}"
            raise Unsupported(f"{place} differs from transformers' by {distance:.2g}")


def _errors(ours: Tensor, stock: Tensor, yardsticks: Tensor) -> Tensor:
    """Where the stock layers themselves overflow or give zeros, there is nothing to go by."""
    errors = ((ours - stock).norm(dim=-1) / yardsticks).nan_to_num(1e9, 1e9)
    return errors.where(yardsticks.isfinite() & (yardsticks > 0), 0)
