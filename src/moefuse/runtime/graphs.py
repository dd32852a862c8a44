"""Records a function's launches as a CUDA graph, and finds out beforehand whether it can."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Result = TypeVar("Result")
# Leaves out cuDNN, which builds a plan for every new length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Besides those whose tags say that values decide their result's shape, or go to the host.
_WITH_HOST = {"item", "is_nonzero", "lift_fresh", "_linalg_check_errors"}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_capturing = threading.Lock()  # threads share the stream, and a capture begins with a device's wait


@contextlib.contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), sdpa_kernel(_ATTENTION):
        yield


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    """Graphs can share memory only if one stream recorded them."""
    return torch.cuda.Stream(device)


# PyTorch's own state for graphs could not be used outside inference mode if it was made inside.
@torch.inference_mode(False)
@torch.no_grad()
def capture(run: Callable[[], Result], pool: Any = None) -> Callable[[], Result]:
    """`run` takes effect twice meanwhile. Each replay overwrites the result of the last.

    The caller must keep every tensor that `run` reads: the graph holds only their addresses.
    """
    graph, stream = torch.cuda.CUDAGraph(), _stream(torch.cuda.current_device())
    with _capturing:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            run()  # libraries set up for each stream, and cannot while captured
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            result = run()

    def replay() -> Result:
        graph.replay()
        return result

    replay()  # the first one uploads the graph
    return replay


class _HostWatch(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.found: str | None = None

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        result = operation(*arguments, **options or {})
        name = operation.__name__.partition(".")[0]
        tensors = [each for each in tree_leaves((arguments, result)) if torch.is_tensor(each)]
        on_device = [each for each in tensors if each.device == self._device]
        if name in ("index", "index_put", "index_put_"):  # a mask's count decides the shape
            waits = any(each is not None and each.dtype == torch.bool for each in arguments[1])
        else:
            is_sized = "output_size" in (options or ())
            waits = name in _WITH_HOST or not (is_sized or _WAITING_TAGS.isdisjoint(operation.tags))
        # A lone number on the host is an argument of a kernel. Anything more must be copied.
        copies = any(each.device != self._device and each.ndim for each in tensors)
        copies |= name in ("_to_copy", "copy_") and len(on_device) < len(tensors)
        if on_device and (waits or copies):
            self.found = self.found or name
        return result


def host_operation(run: Callable[[], object], device: torch.device) -> str | None:
    """Runs it, and names the first of its operations that a graph could not replay."""
    with _HostWatch(device) as watch:
        run()
    return watch.found
