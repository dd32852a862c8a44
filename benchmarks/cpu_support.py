"""What the CPU benchmarks share: the machine's read bandwidth, and a timed `generate`."""

import ctypes
import functools
import mmap
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

_READER = """
#if defined(__AVX512F__)
typedef long Vector __attribute__((vector_size(64)));
#elif defined(__AVX2__)
typedef long Vector __attribute__((vector_size(32)));
#else
typedef long Vector __attribute__((vector_size(16)));
#endif

long read_all(const Vector* data, long bytes, int threads) {
  long total = 0, stream = bytes / sizeof(Vector) / threads / 4;
#pragma omp parallel for num_threads(threads) reduction(+ : total)
  for (int thread = 0; thread < threads; ++thread) {
    const Vector* first = data + 4 * stream * thread;
    Vector a = {}, b = {}, c = {}, d = {};
    for (const Vector* at = first; at < first + stream; ++at) {
      a += at[0], b += at[stream], c += at[2 * stream], d += at[3 * stream];
    }
    a += b + c + d;
    for (int lane = 0; lane < sizeof a / sizeof(long); ++lane) total += a[lane];
  }
  return total;
}
"""


@functools.cache
def _reader() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "reader.so")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-x", "c", "-"]
        subprocess.run(["cc", *flags, "-o", library], input=_READER, text=True, check=True)
        return ctypes.CDLL(str(library)).read_all


class Bandwidth:
    """Reads a buffer far larger than the caches, in four interleaved streams for each thread."""

    def __init__(self, *, huge_pages: bool = True, size: int = 1 << 30) -> None:
        mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if huge_pages:
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._buffer = torch.frombuffer(mapping, dtype=torch.uint8).fill_(1)

    def bytes_per_second(self) -> float:
        read, buffer = _reader(), self._buffer
        span = ctypes.c_void_p(buffer.data_ptr()), ctypes.c_long(len(buffer))
        start = time.perf_counter()
        read(*span, torch.get_num_threads())
        return len(buffer) / (time.perf_counter() - start)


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
