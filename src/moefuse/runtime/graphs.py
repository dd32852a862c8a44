"""Records a function's launches as a CUDA graph, and finds out beforehand whether it can."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from moefuse.layers.mapping import borrowed

if TYPE_CHECKING:
    from moefuse.offload.cache import ExpertCache

Result = TypeVar("Result")
# Leaves out cuDNN, which builds a plan for every new length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Besides those whose tags say that values decide their result's shape, or go to the host.
_WITH_HOST = {"item", "is_nonzero", "lift_fresh", "_linalg_check_errors"}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_capturing = threading.Lock()  # threads share the stream, and a capture begins with a device's wait


@contextlib.contextmanager
def running_on(device: torch.device, experts: "ExpertCache | None" = None) -> Iterator[None]:
    with experts.turn() if experts else contextlib.nullcontext():
        if device.type != "cuda":
            yield
            return
        with torch.cuda.device(device), sdpa_kernel(_ATTENTION):
            yield


@functools.cache
def _stream(device: int, is_branch: bool = False) -> torch.cuda.Stream:
    """Graphs can share memory only if one stream recorded them."""
    return torch.cuda.Stream(device)


def side_by_side(
    first: Callable[[], Result], second: Callable[[], Result]
) -> tuple[Result, Result]:
    """In a graph, as two branches. Eagerly, the host is too slow for them to overlap."""
    trunk, device = torch.cuda.current_stream(), torch.cuda.current_device()
    if trunk != _stream(device):
        return first(), second()
    branch = _stream(device, True)
    branch.wait_stream(trunk)
    with torch.cuda.stream(branch):
        other = second()
    own = first()
    trunk.wait_stream(branch)
    return own, other


class Recorder:
    """Records one function as a CUDA graph or, if it asks for `outside` calls, as several."""

    def __init__(self, pool: Any = None) -> None:
        self._pool = pool
        self._pieces: list[Callable[[], object]] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def outside(self, call: Callable[..., None], *tensors: torch.Tensor) -> None:
        """Every replay calls this between two graphs, with tensors that lie where these do."""
        if self._graph is None:
            return call(*tensors)
        self._end()
        # Held, they would take memory for each layer. Replays reuse it just as this run does.
        self._pieces.append(functools.partial(call, *map(borrowed, tensors)))
        self._begin()

    # PyTorch's own state for graphs could not be used outside inference mode if made inside.
    @torch.inference_mode(False)
    @torch.no_grad()
    def record(self, run: Callable[[], Result]) -> Callable[[], Result]:
        """`run` takes effect twice meanwhile. Each replay overwrites the result of the last.

        The caller must keep every tensor that `run` reads: a graph holds only their addresses.
        """
        stream, pieces = _stream(torch.cuda.current_device()), self._pieces
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with _capturing:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                run()  # libraries set up for each stream, and cannot while captured
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
                self._begin()
                try:
                    result = run()
                finally:
                    self._end()

        def replay() -> Result:
            for piece in pieces:
                piece()
            return result

        replay()  # the first one uploads the graphs
        return replay

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            graph.capture_end()
            self._pieces.append(graph.replay)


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
