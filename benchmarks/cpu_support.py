"""What the CPU benchmarks share: the machine's read bandwidth, and a timed `generate`."""

import mmap
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moefuse.bench.machine import read_on_cpu

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


class Bandwidth:
    """Reads a buffer far larger than the caches, in four interleaved streams for each thread."""

    def __init__(self, *, huge_pages: bool = True, size: int = 1 << 30) -> None:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if huge_pages:
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._buffer = torch.frombuffer(mapping, dtype=torch.int32).fill_(1)

    def bytes_per_second(self) -> float:
        start = time.perf_counter()
        read_on_cpu(self._buffer)
        return self._buffer.nbytes / (time.perf_counter() - start)


@dataclass(frozen=True)
class Rates:
    """Tokens per second, over the whole batch."""

    prompt: float  # from the call to the first new token
    decode: float | None  # from the first new token to the last


class _Clock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_generate(model: Any, prompts: Tensor, steps: int) -> Rates:
    """A greedy `generate` that reads `prompts` and then takes `steps` single-token steps."""
    clock, start = _Clock(), time.perf_counter()
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=steps + 1,
        min_new_tokens=steps + 1,
        do_sample=False,
        streamer=clock,
    )
    first, last = clock.times[1], clock.times[-1]  # the streamer gets the prompt too
    decode = len(prompts) * steps / (last - first) if steps else None
    return Rates(prompts.numel() / (first - start), decode)


def random_prompts(model: Any, batch: int, tokens: int) -> Tensor:
    """Random tokens, as llama-bench uses."""
    return torch.randint(1, model.config.vocab_size, (batch, tokens))
