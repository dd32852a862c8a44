"""What a device can do at best, measured: the floor under every other timing."""

import platform
import re
import statistics
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from moefuse import backends, layers
from moefuse.bench import timing


@dataclass(frozen=True)
class Machine:
    name: str
    bytes_per_second: float
    operations_per_second: float  # a multiplication and an addition count as two

    def floor_seconds(self, bytes_read: float, operations: float) -> float:
        return max(bytes_read / self.bytes_per_second, operations / self.operations_per_second)


def measure_machine(device: torch.device) -> Machine:
    return _gpu(device) if device.type == "cuda" else _cpu(device)


def _rate(amount: int, call: timing.Call, device: torch.device, repeats: int = 1) -> float:
    times = timing.series([call] * repeats, device).microseconds()
    # A GPU's first replays run at a clock it cannot keep; a CPU's slow rounds are other programs.
    return amount * 1e6 / (statistics.median(times) if device.type == "cuda" else min(times))


def _gpu(device: torch.device) -> Machine:
    from moefuse.bench.gpu_read import largest_of_each_run  # a CPU install has no Triton

    words = torch.randint(1 << 30, (1 << 29,), dtype=torch.int32, device=device)
    size = 8192
    left, right = torch.randn(2, size, size, dtype=torch.bfloat16, device=device)
    return Machine(
        torch.cuda.get_device_name(device),
        _rate(words.nbytes, lambda: largest_of_each_run(words), device, 4),
        _rate(2 * size**3, lambda: left @ right.T, device, 2),
    )


def in_eight_bits(machine: Machine, device: torch.device) -> Machine:
    """A GPU with its rate for FP8 or, if it has none, for int8. Cards with both have one rate."""
    size = 8192
    left, right = torch.randn(2, size, size, device=device)
    if torch.cuda.get_device_capability(device) >= (8, 9):
        left, right, one = (
            left.to(torch.float8_e4m3fn),
            right.to(torch.float8_e4m3fn),
            left.new_ones(()),
        )
        options: dict[str, Any] = {"out_dtype": torch.bfloat16, "use_fast_accum": True}
        product = partial(torch._scaled_mm, left, right.T, one, one, **options)
    else:
        product = partial(torch._int_mm, (30 * left).char(), (30 * right).char().T)
    return replace(machine, operations_per_second=_rate(2 * size**3, product, device, 2))


def read_on_cpu(words: torch.Tensor) -> int:
    """The sum of int32 words, in four streams a thread. PyTorch's sum is 30% slower on Zen 2."""
    from moefuse.backends.cpu.core import _core  # an install for a GPU may lack it

    return _core.kernels_named(_core.fastest_kernels()).sum_words(words)


def _cpu(device: torch.device) -> Machine:
    """Products are the best of several ways, since none is the fastest on every processor."""
    words = torch.ones(1 << 27, dtype=torch.int32)
    size = 1024
    floats = torch.randn(size, size)
    products = [lambda: floats @ floats.T]
    if torch.backends.cpu.get_cpu_capability() == "AVX512":  # elsewhere a call takes a second
        integers = (floats * 30).to(torch.int8)
        products.append(lambda: torch._int_mm(integers, integers.T))
    if "int8" in backends.select(device).activation_elements(device):
        packed = layers.Linear.from_dense(floats, quantize="int4-g128")
        products.append(lambda: packed(floats))
    threads = torch.get_num_threads()
    return Machine(
        f"{_cpu_name()}, {threads} thread{'s' * (threads > 1)}",
        _rate(words.nbytes, lambda: read_on_cpu(words), device),
        max(_rate(2 * size**3, product, device) for product in products),
    )


def _cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", listing.read_text() if listing.exists() else "")
    return found[1] if found else platform.machine()
