"""Records a function's launches as a CUDA graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Result = TypeVar("Result")
# Leaves out cuDNN, which builds a plan for every new length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@contextlib.contextmanager
def running_on(device: torch.device) -> Iterator[None]:
    index = device.index if device.type == "cuda" else -1  # -1 changes nothing
    with torch.cuda.device(index), sdpa_kernel(_ATTENTION):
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
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()  # libraries set up for each stream, and cannot while captured
    with torch.cuda.graph(graph, pool, stream):
        result = run()

    def replay() -> Result:
        graph.replay()
        return result

    replay()  # the first one uploads the graph
    return replay
