"""The limits that a container or a service manager puts on this process. It imports no torch."""

import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def own_folders(controller: str) -> Iterator[Path]:
    """With their parents, whose limits also bind. A container sees its own as the root."""
    for line in read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            inner = Path(path.lstrip("/"))
            yield from (_ROOT / controllers / each for each in (inner, *inner.parents))


def cpu_quota() -> int | None:
    """In whole cores, rounded down: threads that overdraw it are all paused for up to 0.1 s."""
    quotas = []
    for folder in own_folders("cpu"):
        files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # of version 2, then of 1
        match " ".join(read(folder / name) for name in files).split():
            case [time, period] if time.isdigit():
                quotas.append(max(1, int(time) // int(period)))
    return min(quotas, default=None)


def usable_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min(cores, cpu_quota() or cores)


def read(path: Path) -> str:
    """Empty where the system has no such file."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
