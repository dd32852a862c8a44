"""Host memory that a GPU reads in place."""

import contextlib
import weakref
from types import SimpleNamespace

import torch
from torch import Tensor

from moefuse.spec import Unsupported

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
                raise Unsupported(f"a table in host memory could not be pinned ({status})")
            weakref.finalize(table, runtime.cudaHostUnregister, address)
        array = {"shape": (table.nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        view = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array))
    return view.view(table.dtype).view(table.shape)
