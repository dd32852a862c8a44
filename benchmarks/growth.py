"""How an MoE layer's time and memory grow with its batch. Fails unless both grow linearly.

python benchmarks/growth.py [--device cpu]
"""

import argparse
import ctypes
import functools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import moefuse
from moefuse import backends, layers
from moefuse.formats.random import random_named
from moefuse.layers.placement import choose_device, choose_dtype

# Experts, hidden, width and top-k: Qwen3-30B-A3B's layer on a GPU, Granite 3.1 1B's on a CPU.
SHAPES = {"cuda": (128, 2048, 768, 8), "cpu": (32, 1024, 512, 8)}
ROUNDS = {"cuda": 9, "cpu": 2}
TOKENS = (4096, 10240, 20480, 40960)
MOST_GROWTH = 1.2  # of a token's cost, from the shortest batch to any other


def make_layer(device: torch.device) -> moefuse.FusedMoE:
    count, hidden, width, top_k = SHAPES[device.type]

    def read(run: slice) -> tuple:
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return tuple(
            random_named((run.stop - run.start, *shape), "int4-g128", torch.bfloat16, device)
            for shape in shapes
        )

    return moefuse.FusedMoE(moefuse.Routing(top_k), layers.pack_experts(read, count, device))


def resident_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def measure(call: Callable[[], torch.Tensor], device: torch.device) -> tuple[float, int]:
    """Seconds, and the most memory that the call took, its result included."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse pages that already count
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident_bytes("VmRSS")
    start = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize()
        return time.perf_counter() - start, torch.cuda.max_memory_allocated() - before
    return time.perf_counter() - start, resident_bytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default, the GPU if there is one")
    device = choose_device(parser.parse_args().device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    layer, (count, hidden, _, _) = make_layer(device), SHAPES[device.type]
    x = torch.randn(TOKENS[-1], hidden, device=device, dtype=choose_dtype(None, device))
    logits = torch.randn(TOKENS[-1], count, device=device)
    calls = [functools.partial(layer, x[:tokens], logits[:tokens]) for tokens in TOKENS]
    calls[0]()  # compiles the kernels
    # The sizes take turns, so that a change in the machine's speed falls on all alike.
    rounds = [[measure(call, device) for call in calls] for _ in range(ROUNDS[device.type])]

    print(f"{backends.select(device).description}: {layer.experts.extra_repr()}")
    print(f"{'tokens':>7} {'ms':>9} {'µs a token':>11} {'peak MB':>8} {'kB a token':>11}")
    costs = []
    for tokens, samples in zip(TOKENS, zip(*rounds, strict=True), strict=True):
        seconds, peak = min(each[0] for each in samples), max(each[1] for each in samples)
        costs.append((seconds / tokens, peak / tokens))
        print(
            f"{tokens:7} {seconds * 1e3:9.2f} {seconds / tokens * 1e6:11.3f} "
            f"{peak / 1e6:8.1f} {peak / tokens / 1e3:11.2f}"
        )
    for name, (first, *others) in zip(("time", "memory"), zip(*costs, strict=True), strict=True):
        if max(others) > MOST_GROWTH * first:
            sys.exit(f"a token's {name} grew {max(others) / first:.2f} times with the batch")


if __name__ == "__main__":
    main()
