"""Keeps the ranks on the same tokens. Parts computed from different inputs would sum to nonsense.

Their logits are equal bit for bit, being joined from the same pieces. What is left to differ is
what the program passes in, the random numbers, and when each rank decides to stop.
"""

import functools
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import StoppingCriteriaList

from moefuse.distributed import group
from moefuse.distributed.group import RankError
from moefuse.hf import internals
from moefuse.spec import Shard


def attach(model: Any, shard: Shard) -> None:
    model._moefuse_shard = shard
    model.base_model.register_forward_pre_hook(_check_inputs, with_kwargs=True)
    stock: type = type(model)
    model.__class__ = _lockstep_class(stock)
    internals.show_ranks(model, group.mesh(model.device))


def shard_of(model: Any) -> Shard:
    return getattr(model, "_moefuse_shard", Shard())


def allows_capture(model: Any) -> bool:
    """Whether the model's collectives, if it has any, can be part of a CUDA graph."""
    return shard_of(model).ranks == 1 or group.can_be_captured()


def worst(model: Any, error: float) -> float:
    """For a check whose verdict must be the same on all of a model's ranks. NaN is the worst."""
    if shard_of(model).ranks == 1:
        return error
    return torch.tensor(group.from_each(error), device="cpu").max().item()


def check_same(settings: Mapping[str, object]) -> None:
    first, *others = group.from_each(dict(settings))
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs.get(name) != value:
                raise ValueError(f"ranks 0 and {rank} differ in {name}; all must load alike")


def fingerprint(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        raw = tensor.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        total = zlib.crc32(str(tensor.shape).encode(), total)
        total = zlib.crc32(raw.view(torch.uint8).numpy().data, total)
    return total


def share_random_state(device: torch.device) -> None:
    """Rank 0's, so that a seed set there gives what it would in one process."""
    on_gpu = device.type == "cuda"
    own = torch.get_rng_state(), torch.cuda.get_rng_state(device) if on_gpu else None
    on_host, on_device = group.from_each(own)[0]
    torch.set_rng_state(on_host)
    if on_device is not None:
        torch.cuda.set_rng_state(on_device, device)


def _agree(tensors: Iterable[Tensor], problem: str, *flags: int) -> list[int]:
    """Raises on every rank unless all have these tensors. Gives the flags that any has set."""
    own = fingerprint(tensors)
    highest, lowest, *any_flags = group.largest([own, -own, *flags])
    if highest != -lowest:
        raise RankError(f"{problem}; every rank must make the same calls with the same arguments")
    return any_flags


def _check_inputs(body: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():
        return
    given = [*arguments, *map(options.get, ("input_ids", "inputs_embeds", "position_ids"))]
    if getattr(mask := options.get("attention_mask"), "ndim", None) == 2:  # others derive from it
        given.append(mask)
    tensors = [each for each in given if isinstance(each, Tensor)]
    if not (any(each.is_cuda for each in tensors) and torch.cuda.is_current_stream_capturing()):
        _agree(tensors, "the ranks were given different inputs")


class _Unanimous(StoppingCriteriaList):
    """A sequence ends on all ranks when it does on one: clocks and callbacks differ."""

    def __call__(self, input_ids: Any, scores: Any, **options: Any) -> Any:
        done = super().__call__(input_ids, scores, **options)
        flags = _agree([input_ids[:, -1:]], "the ranks chose different tokens", *done.tolist())
        return done.new_tensor(flags)


@functools.cache
def _lockstep_class(stock: Any) -> type:
    @functools.wraps(stock.generate)
    def generate(model: Any, *arguments: Any, **options: Any) -> Any:
        share_random_state(model.device)
        with group.together():
            return stock.generate(model, *arguments, **options)

    members = {"generate": generate, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), members | internals.with_stopping_list(stock, _Unanimous))
