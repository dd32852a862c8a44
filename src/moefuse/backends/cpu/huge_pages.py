"""Memory for packed weights. On small pages, TLB misses cost decoding a tenth of its speed."""

import contextlib
import mmap

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20


def empty_bytes(rows: int, columns: int) -> Tensor:
    """Uninitialized uint8, on transparent huge pages where Linux grants them."""
    size, advice = rows * columns, getattr(mmap, "MADV_HUGEPAGE", None)
    if size < HUGE_PAGE or advice is None:
        return torch.empty(rows, columns, dtype=torch.uint8, device="cpu")
    # A mapping of its own, since malloc would hand back memory that already has small pages.
    try:
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes for packed weights: {error}") from error
    start = -torch.frombuffer(mapping, dtype=torch.uint8).data_ptr() % HUGE_PAGE
    with contextlib.suppress(OSError):  # from a kernel that was built without them
        mapping.madvise(advice, start, size - size % HUGE_PAGE)  # a last one would be part empty
    data = torch.frombuffer(mapping, dtype=torch.uint8, count=size, offset=start)
    return data.view(rows, columns)
