"""CUDA tensors over memory that they do not own: the host's, or a CUDA graph's."""

import contextlib
import ctypes
import mmap
import weakref
from types import SimpleNamespace

import torch
from torch import Tensor

from moefuse.spec import Unsupported
from moefuse.units import format_bytes

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags


def mapped(table: Tensor, device: torch.device) -> Tensor:
    """A CUDA view of a contiguous host tensor, which is pinned from now on and must outlive it."""
    runtime, address = torch.cuda.cudart(), table.data_ptr()
    with torch.cuda.device(device):
        if not table.is_pinned():
            status = runtime.cudaHostRegister(address, table.nbytes, _PORTABLE_AND_MAPPED)
            if int(status):
                with contextlib.suppress(RuntimeError):  # the next launch reports it once more
                    torch.ones(1, device=device)
                size = format_bytes(table.nbytes)
                raise Unsupported(f"{size} of host memory could not be pinned ({status})")
            # Pinned pages cannot be shared with a forked child, so Linux would copy them all.
            _advise(address, table.nbytes, mmap.MADV_DONTFORK)
            weakref.finalize(table, _unpin, address, table.nbytes).atexit = False
        return borrowed(table)


def _unpin(address: int, size: int) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)
    _advise(address, size, mmap.MADV_DOFORK)  # malloc may use the pages again


def _advise(address: int, size: int, advice: int) -> None:
    """For the pages that lie wholly within."""
    start, end = address + -address % mmap.PAGESIZE, (address + size) & -mmap.PAGESIZE
    if start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


def borrowed(tensor: Tensor) -> Tensor:
    """The same addresses, seen from the current GPU. It keeps nothing alive."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size, data = (last + 1) * tensor.itemsize, (tensor.data_ptr(), False)
    array = {"shape": (size,), "typestr": "|u1", "data": data, "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array))
    return raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
