"""One token through a full-size MoE layer in AWQ's format, against the memory limit.

    python benchmarks/cpu_layers.py

Every call routes afresh, and copies of the layer take turns, so its weights come from memory.
"""

import argparse
import statistics
import time

import torch
from cpu_support import Bandwidth

import moefuse
from moefuse import formats, layers
from moefuse.formats.random import random_weight

# Experts, hidden width, expert width, experts for each token.
SHAPES = {"Mixtral-8x7B": (8, 4096, 14336, 2), "Qwen3-30B-A3B": (128, 2048, 768, 8)}
AWQ = formats.parse_scheme("int4-g128")
AWQ_BITS = 4 + (16 + 4) / 128  # a code, and a share of a scale and a zero point
CPU = torch.device("cpu")
COLD_BYTES = 1 << 30


def random_layer(count: int, hidden: int, width: int, top_k: int) -> moefuse.FusedMoE:
    shapes = (1, width, hidden), (1, width, hidden), (1, hidden, width)
    expert = [random_weight(shape, AWQ, torch.float16, CPU) for shape in shapes]

    def read(run: slice) -> tuple:
        size = run.stop - run.start
        return tuple(formats.map_tensors(each, lambda t: t.expand(size, -1, -1)) for each in expert)

    return moefuse.FusedMoE(moefuse.Routing(top_k), layers.pack_experts(read, count, CPU))


def seconds_per_call(copies: list[moefuse.FusedMoE], calls: int, shape: tuple[int, ...]) -> float:
    inputs = [(torch.randn(1, shape[1]), torch.randn(1, shape[0])) for _ in range(calls)]
    start = time.perf_counter()
    for call, (x, logits) in enumerate(inputs):
        copies[call % len(copies)](x, logits)
    return (time.perf_counter() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    bandwidth = Bandwidth()
    print("| Layer | Threads | ms | Read, GB/s | Share of the limit |")
    print("| --- " + "| ---: " * 4 + "|")
    for name, shape in SHAPES.items():
        count, hidden, width, top_k = shape
        expert_bytes = 3 * hidden * width * AWQ_BITS / 8
        copies = [random_layer(*shape) for _ in range(int(COLD_BYTES / count / expert_bytes) + 1)]
        calls = int(COLD_BYTES / top_k / expert_bytes) + 1
        for threads in arguments.threads:
            torch.set_num_threads(threads)
            rounds = []
            for _ in range(arguments.rounds):
                read, seconds = bandwidth.bytes_per_second(), seconds_per_call(copies, calls, shape)
                rounds.append((seconds * 1e3, read / 1e9, top_k * expert_bytes / seconds / read))
            milliseconds, read, share = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {threads} | {milliseconds:.2f} | {read:.1f} | {share:.0%} |")


if __name__ == "__main__":
    main()
