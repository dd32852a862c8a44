"""Keeps the ranks on the same tokens. Parts computed from different inputs would sum to nonsense.

Their logits are equal bit for bit, being joined from the same pieces. What is left to differ is
what the program passes in, the random numbers, and when each rank decides to stop.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from moefuse.distributed import group
from moefuse.distributed.group import RankError
from moefuse.spec import Shard


def shard_of(model: Any) -> Shard:
    return getattr(model, "_moefuse_shard", Shard())


def allows_capture(model: Any) -> bool:
    """Whether the model's collectives, if it has any, can be part of a CUDA graph."""
    return shard_of(model).ranks == 1 or group.can_be_captured()


def worst(shard: Shard, error: float) -> float:
    """For a check whose verdict must be the same on all of a model's ranks. NaN is the worst."""
    if shard.ranks == 1:
        return error
    return torch.tensor(group.from_each(error), device="cpu").max().item()


def least(shard: Shard, number: int) -> int:
    return min(group.from_each(number)) if shard.ranks > 1 else number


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


def agree_on(value: object, problem: str) -> None:
    """For one whose `repr` says all of it."""
    agree([torch.tensor(zlib.crc32(repr(value).encode()), device="cpu")], problem)


def agree(tensors: Iterable[Tensor], problem: str, *flags: int) -> list[int]:
    """Raises on every rank unless all have these tensors. Gives the flags that any has set."""
    own = fingerprint(tensors)
    highest, lowest, *any_flags = group.largest([own, -own, *flags])
    if highest != -lowest:
        raise RankError(f"{problem}; every rank must make the same calls with the same arguments")
    return any_flags
