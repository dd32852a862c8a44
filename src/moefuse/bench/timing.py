"""Times a series of calls: as a replayed CUDA graph on a GPU, and by the clock on a CPU."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], Any]

_ROUNDS = 9


def percentiles(samples: Sequence[float]) -> dict[str, float]:
    shares = {"p10": 0.1, "p50": 0.5, "p90": 0.9, "p99": 0.99}
    values = torch.tensor(samples, dtype=torch.float64)
    return {name: values.quantile(share).item() for name, share in shares.items()}


class CpuSeries:
    """`results` holds what each call returned."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls
        self.results = [call() for call in calls]

    def microseconds(self) -> list[float]:
        """The mean time of a call, in each of several rounds."""
        rounds = []
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            for call in self._calls:
                call()
            rounds.append((time.perf_counter() - start) * 1e6 / len(self._calls))
        return rounds


class GpuSeries:
    """`results` holds what a replay wrote, so a kernel that is missing from the graph shows."""

    def __init__(self, calls: Sequence[Call]) -> None:
        # A plain kernel after each call stops the next from starting early, as a model would.
        self._separator = torch.zeros(1, device="cuda")
        self._count = len(calls)
        self._graph, self.results = self._capture(calls)
        self._separators_alone, _ = self._capture([lambda: ()] * len(calls))
        for result in self.results:
            for tensor in [result] if isinstance(result, Tensor) else result:
                tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
        self._graph.replay()

    def microseconds(self) -> list[float]:
        """The mean time of a call, in each of several replays."""
        overhead = statistics.median(_replay_times(self._separators_alone))
        return [(total - overhead) / self._count for total in _replay_times(self._graph)]

    def _capture(self, calls: Sequence[Call]) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
        def run_all() -> list[Any]:
            return [(call(), self._separator.zero_())[0] for call in calls]

        run_all()  # compiles whatever the calls need
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
            return graph, run_all()


def _replay_times(graph: torch.cuda.CUDAGraph) -> list[float]:
    events = []
    for _ in range(_ROUNDS + 1):  # nothing waits between replays, so the device never idles
        graph.replay()
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()
    events[-1].synchronize()
    return [events[index].elapsed_time(events[index + 1]) * 1e3 for index in range(_ROUNDS)]


def series(calls: Sequence[Call], device: torch.device) -> CpuSeries | GpuSeries:
    """A GPU must be the current device."""
    return GpuSeries(calls) if device.type == "cuda" else CpuSeries(calls)
