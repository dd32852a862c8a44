"""Memory for packed weights, on huge pages where the system offers them.

Decoding streams the weights, and with small pages it waits for a page walk every 4 KiB.
"""

import contextlib
import mmap
import threading

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SLAB = 16 * _HUGE_PAGE
_SMALLEST = _HUGE_PAGE // 32  # tiny weights stay in the processor's caches anyway
_CACHE_LINE = 64


def _map(size: int) -> memoryview:
    """Unmapped once no tensor uses any of it."""
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    start = -torch.frombuffer(mapping, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    # Whole pages only, so that the last one is not paid for and left unused.
    with contextlib.suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memoryview(mapping)[start : start + size]


class Arena:
    """A weight smaller than a few huge pages shares a slab with those packed next to it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free = memoryview(b"")

    def allocate(self, size: int) -> Tensor:
        if size < _SMALLEST or not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        if size > _SLAB // 4:
            return torch.frombuffer(_map(size), dtype=torch.uint8)
        with self._lock:
            free = self._free if size <= len(self._free) else _map(_SLAB)
            self._free = free[size + -size % _CACHE_LINE :]
        return torch.frombuffer(free[:size], dtype=torch.uint8)
