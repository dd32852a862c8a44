"""The processes that hold one model together, and what they tell each other."""

import atexit
import contextlib
import datetime
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh

from moefuse.checkpoints.errors import one_line
from moefuse.distributed.watch import Watch
from moefuse.ops.gradients import refuse_gradients
from moefuse.spec import RENDEZVOUS, Shard

# A rank may wait for another's download, or for a server's next request. The watch finds the dead.
_NO_TIMEOUT = datetime.timedelta(days=3650)

_Value = TypeVar("_Value")


class RankError(RuntimeError):
    """Another rank has failed, or does not do what this one does."""

    __module__ = "moefuse"


@dataclass(frozen=True)
class _Group:
    world: Any
    # Two groups on the host, since a model may run on one thread while another shares requests.
    checks: Any
    messages: Any
    watch: Watch | None


_joined: _Group | None = None


def find_shard(ranks: int, by_expert: bool) -> Shard:
    """This process's place among `ranks`, as its launcher has set it."""
    if not isinstance(ranks, int) or isinstance(ranks, bool):
        raise TypeError(f"tensor_parallel_size must be an int, not {type(ranks).__name__}")
    if not isinstance(by_expert, bool):
        raise TypeError(f"expert_parallel must be a bool, not {type(by_expert).__name__}")
    if ranks < 1:
        raise ValueError(f"tensor_parallel_size must be at least 1, not {ranks}")
    if ranks == 1:
        return Shard()
    if distributed.is_initialized():
        rank, started = distributed.get_rank(), distributed.get_world_size()
    else:
        rank, started = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if started != ranks:
        raise ValueError(
            f"tensor_parallel_size is {ranks}, but the job has {started} "
            f"process{'es' * (started > 1)}; start it with `torchrun --nproc-per-node {ranks}`"
        )
    return Shard(rank, ranks, by_expert)


def join(shard: Shard, device: torch.device) -> None:
    """Uses the program's own process group, if it has made one. Joining twice does nothing."""
    global _joined
    if device.type == "cuda":
        torch.cuda.set_device(device)
    folder = os.environ.get(RENDEZVOUS)
    if not distributed.is_initialized():
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            init_method=f"file://{folder}/store" if folder else "env://",
            rank=shard.rank,
            world_size=shard.ranks,
        )
        if device.type == "cpu":  # NCCL would wait here for CUDA graphs that are still alive
            atexit.register(_dissolve)
    world: Any = distributed.group.WORLD
    if _joined is not None and _joined.world is world:
        return
    leave()
    # Our own launcher sees a rank die, and ends the others itself.
    watch = None if folder else Watch(world.get_group_store(), shard.rank, shard.ranks)
    checks, messages = (distributed.new_group(None, _NO_TIMEOUT, "gloo") for _ in range(2))
    _joined = _Group(world, checks, messages, watch)
    if watch is not None:
        watch.start()


def _dissolve() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def leave(failure: str | None = None) -> None:
    """For a program that reports its own errors, just before it exits."""
    if _joined is not None and _joined.watch is not None:
        _joined.watch.end(failure)


@contextlib.contextmanager
def together() -> Iterator[None]:
    """For long work that the others would go on with, unaware, if this rank exited within it."""
    try:
        yield
    except SystemExit:
        leave("it exited in the middle of a call")
        raise


def _group() -> _Group:
    if _joined is None or _joined.world is not distributed.group.WORLD:
        raise RankError("the process group that this model was loaded in has been destroyed")
    return _joined


def _lost(error: RuntimeError) -> RankError:
    watch = _group().watch
    cause = None if watch is None else watch.explain()
    return RankError(cause or f"the ranks could not communicate: {one_line(error)}")


@contextlib.contextmanager
def _step() -> Iterator[_Group]:
    group = _group()
    if group.watch is not None:
        group.watch.steps += 1
    try:
        yield group
    except RuntimeError as error:
        raise _lost(error) from error


def add_up(part: Tensor) -> Tensor:
    """The sum of every rank's `part`, which it may overwrite. All ranks get the same bits."""
    refuse_gradients(part)
    part = part.contiguous()
    try:
        distributed.all_reduce(part)
    except RuntimeError as error:
        raise _lost(error) from error
    return part


def side_by_side(part: Tensor, widths: Sequence[int]) -> Tensor:
    """Every rank's `part`, joined along the last axis."""
    refuse_gradients(part)
    padded = torch.nn.functional.pad(part, (0, max(widths) - part.shape[-1])).contiguous()
    parts = [torch.empty_like(padded) for _ in widths]
    try:
        distributed.all_gather(parts, padded)
    except RuntimeError as error:
        raise _lost(error) from error
    return torch.cat([each[..., :width] for each, width in zip(parts, widths, strict=True)], -1)


def mesh(device: torch.device) -> DeviceMesh:
    return DeviceMesh.from_group(_group().world, device.type, mesh_dim_names=("tp",))


def can_be_captured() -> bool:
    """Whether `add_up` and `side_by_side` stay on the GPU."""
    return "nccl" in distributed.get_backend_config()


def largest(numbers: Sequence[int]) -> list[int]:
    """Of each number, the largest that any rank has."""
    values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    with _step() as group:
        distributed.all_reduce(values, distributed.ReduceOp.MAX, group.checks)
    return values.tolist()


def from_each(value: _Value) -> list[_Value]:
    values: list[Any] = [None] * distributed.get_world_size()
    with _step() as group:
        distributed.all_gather_object(values, value, group.checks)
    return values


def share(value: _Value) -> _Value:
    """Rank 0's `value`, for which the others wait however long it takes."""
    box = [value]
    with _step() as group:
        distributed.broadcast_object_list(box, 0, group.messages)
    return box[0]
