"""How much memory a process can still get, and the refusal to ask for more.

Every doubt counts as free memory, so that nothing is refused that would have fitted.
"""

import contextlib
import ctypes
import gc
import os
import platform
import resource
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from moefuse import cgroups
from moefuse.distributed import group
from moefuse.units import format_bytes

_PROC = Path("/proc")
# What CUDA takes beside PyTorch's allocator: its context, the kernels and the graphs.
DRIVER_BYTES = 1_000_000_000
# For each GPU, the share that PyTorch was allowed at first, and then each one that is in force.
_shares: dict[torch.device, list[float]] = {}


class NotEnoughMemory(MemoryError, ValueError):
    """Raised in place of an allocation that is sure to fail."""


class Pool(NamedTuple):
    """Memory that processes draw on. All that see the same `key` share it."""

    key: tuple[object, ...]
    free: int
    place: str  # completes "1 GB is free ..."


class Shortage(NamedTuple):
    needed: int
    pool: Pool
    ranks: int  # that share the pool

    def describe(self, subject: str) -> str:
        together = f" for {self.ranks} ranks" * (self.ranks > 1)
        return (
            f"{subject} needs at least {format_bytes(self.needed)} of memory{together}, but only "
            f"{format_bytes(self.pool.free)} is available {self.pool.place}"
        )


def shortage(needed: int, device: torch.device, ranks: int = 1) -> Shortage | None:
    """With several `ranks`, each must call this with its own need. All get the same answer."""
    if _worst_shortage(needed, device, ranks) is None:
        return None
    # A model that was dropped may wait for the collector, and freed memory may stay with malloc.
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    return _worst_shortage(needed, device, ranks)


def seems_to_fit(needed: int, device: torch.device, ranks: int = 1) -> bool:
    """A quicker `shortage`, whose no is not final."""
    return _worst_shortage(needed, device, ranks) is None


def _worst_shortage(needed: int, device: torch.device, ranks: int) -> Shortage | None:
    own = needed, pools(device)
    claims = group.from_each(own) if ranks > 1 else [own]
    totals: Counter[object] = Counter()
    sharers: Counter[object] = Counter()
    for need, drawn_on in claims:
        totals.update({pool.key: need for pool in drawn_on})
        sharers.update(pool.key for pool in drawn_on)
    short = (
        Shortage(totals[pool.key], pool, sharers[pool.key])
        for _, drawn_on in claims
        for pool in drawn_on
        if totals[pool.key] > pool.free
    )
    return max(short, key=lambda each: each.needed - each.pool.free, default=None)


def pinned_shortage(needed: int) -> Shortage | None:
    """Of host memory that cannot be swapped out."""
    shortage(needed, torch.device("cpu"))  # gives back what it can
    machine = _numbers(_PROC / "meminfo") | {"SwapFree": 0}
    pool = min(
        [_machine_pool(machine), *_cgroup_pools(0), *_process_pools()], key=lambda each: each.free
    )
    return Shortage(needed, pool, 1) if needed > pool.free else None


@contextlib.contextmanager
def limited(device: torch.device, most: int | None) -> Iterator[None]:
    """Meanwhile the process takes no more of this GPU: PyTorch's allocator raises instead."""
    if most is None:
        yield
        return
    share = min(max(most - DRIVER_BYTES, 0) / torch.cuda.mem_get_info(device)[1], 1.0)
    shares = _shares.setdefault(device, [])
    if len(shares) <= 1:
        shares[:] = [torch.cuda.get_per_process_memory_fraction(device)]
    shares.append(share)
    try:
        torch.cuda.set_per_process_memory_fraction(min(shares), device)
        torch.cuda.empty_cache()
        yield
    finally:
        shares.remove(share)
        torch.cuda.set_per_process_memory_fraction(min(shares), device)


def is_integrated(device: torch.device) -> bool:
    card: Any = torch.cuda.get_device_properties(device)
    return bool(card.is_integrated)


def free_on(device: torch.device) -> int:
    return min(pool.free for pool in pools(device))


def pools(device: torch.device) -> list[Pool]:
    """A tensor on this device must fit in each."""
    if device.type == "cuda":
        card: Any = torch.cuda.get_device_properties(device)
        if not card.is_integrated:  # else its memory is the host's, and the driver misses caches
            return [_gpu_pool(device, card)]
        return [_machine_pool(_numbers(_PROC / "meminfo"))]
    machine = _numbers(_PROC / "meminfo")
    return [_machine_pool(machine), *_cgroup_pools(machine.get("SwapFree", 0)), *_process_pools()]


def _gpu_pool(device: torch.device, card: Any) -> Pool:
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    reachable = min(free + torch.cuda.memory_reserved(device), allowed)
    room = max(0, reachable - torch.cuda.memory_allocated(device))
    within = " within gpu_memory" * (len(_shares.get(device, ())) > 1 and reachable == allowed)
    return Pool((platform.node(), str(card.uuid)), room, f"on {device} ({card.name}){within}")


def _machine_pool(machine: dict[str, int]) -> Pool:
    key = platform.node(), "machine"
    if "MemAvailable" not in machine:  # macOS frees and compresses whatever it must
        return Pool(key, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "in all")
    swap = machine.get("SwapFree", 0)
    return Pool(
        key, machine["MemAvailable"] + swap, "on this machine" + ", swap included" * (swap > 0)
    )


def _cgroup_pools(swap: int) -> Iterator[Pool]:
    for folder in cgroups.own_folders("memory"):
        # Cached files count as used, but are dropped on demand.
        use = _numbers(folder / "memory.stat")
        if (room := _left(folder, "memory.max", "memory.current")) is not None:
            cached: tuple[str, ...] = "active_file", "inactive_file", "slab_reclaimable"
            swappable = _left(folder, "memory.swap.max", "memory.swap.current")
        elif (room := _left(folder, "memory.limit_in_bytes", "memory.usage_in_bytes")) is not None:
            cached = "total_active_file", "total_inactive_file"
            both = _left(folder, "memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")
            swappable = None if both is None else both - room
        else:
            continue
        room += sum(use.get(name, 0) for name in cached)
        room += swap if swappable is None else min(swap, swappable)
        # Not its path: containers may share a host name, and each sees its own cgroup as the root.
        key = platform.node(), "cgroup", folder.stat().st_ino
        yield Pool(key, max(0, room), "within the cgroup's limit")


def _process_pools() -> Iterator[Pool]:
    status = _numbers(_PROC / "self/status")
    for kind, used, flag in (
        (resource.RLIMIT_AS, "VmSize", "v"),
        (resource.RLIMIT_DATA, "VmData", "d"),
    ):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY and used in status:
            key = platform.node(), os.getpid(), flag
            yield Pool(key, max(0, limit - status[used]), f"within `ulimit -{flag}`")


def _left(folder: Path, limit: str, used: str) -> int | None:
    first, second = (cgroups.read(folder / name).strip() for name in (limit, used))
    return int(first) - int(second) if first.isdigit() and second.isdigit() else None


def _numbers(path: Path) -> dict[str, int]:
    """From lines such as "MemAvailable: 123 kB", in bytes."""
    rows = (line.split() for line in cgroups.read(path).splitlines())
    return {
        row[0].removesuffix(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdigit()
    }
