"""Each weight format in a full-size MoE layer: one token, a prompt, and packing.

    python benchmarks/cpu_formats.py

Every call routes afresh, and copies of the layer take turns, so its weights come from memory.
The formats alternate in each round, so all are held at once: about 6 GB.
"""

import argparse
import statistics
import time

import torch
from cpu_layers import COLD_BYTES, CPU, SHAPES, seconds_per_call
from cpu_support import Bandwidth

import moefuse
from moefuse import formats, layers
from moefuse.formats.random import random_named

# The bits that a checkpoint spends on a weight: its code, and its share of scales and zero points.
BITS = {
    "int4-g128": 4 + 20 / 128,
    "int4-g128-shuffled": 4 + 20 / 128,
    "mxfp4": 4 + 8 / 32,
    "nvfp4": 4 + 8 / 16,
    "int8": 8 + 16 / 128,
    "fp8": 8,
    "bfloat16": 16,
}
PROMPT_TOKENS = 512


def timed_packing(name: str, count: int, hidden: int, width: int) -> tuple[moefuse.Experts, float]:
    scheme = None if name == "bfloat16" else name
    gate_up, down = (
        random_named((1, *sizes), scheme, torch.bfloat16, CPU)
        for sizes in ((2, width, hidden), (1, hidden, width))
    )

    def read(run: slice) -> tuple:
        def part(weight: formats.Weight, index: int) -> formats.Weight:
            size = run.stop - run.start
            return formats.map_tensors(weight, lambda tensor: tensor[:, index].expand(size, -1, -1))

        return part(gate_up, 0), part(gate_up, 1), part(down, 0)

    start = time.perf_counter()
    return layers.pack_experts(read, count, CPU), time.perf_counter() - start


class Case:
    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        count, hidden, width, top_k = self._shape = shape
        expert_bytes = 3 * hidden * width * BITS[name] / 8
        self._token_bytes = top_k * expert_bytes
        copies = int(COLD_BYTES / 2 / count / expert_bytes) + 1
        packed = [timed_packing(name, count, hidden, width) for _ in range(copies)]
        self._copies = [moefuse.FusedMoE(moefuse.Routing(top_k), each) for each, _ in packed]
        self._packing = count * expert_bytes / packed[-1][1] / 1e9
        self._rounds: list[tuple[float, ...]] = []

    def time_round(self, bandwidth: Bandwidth) -> None:
        count, hidden, *_ = self._shape
        calls, read = int(COLD_BYTES / self._token_bytes) + 1, bandwidth.bytes_per_second()
        seconds = seconds_per_call(self._copies, calls, self._shape)
        x, logits = torch.randn(PROMPT_TOKENS, hidden), torch.randn(PROMPT_TOKENS, count)
        start = time.perf_counter()
        self._copies[0](x, logits)
        prompt = time.perf_counter() - start
        share = self._token_bytes / seconds / read
        self._rounds.append((seconds * 1e3, read / 1e9, share, prompt * 1e3))

    def figures(self) -> str:
        token, read, share, prompt = map(statistics.median, zip(*self._rounds, strict=True))
        return f"{token:.2f} | {read:.0f} | {share:.0%} | {prompt:.0f} | {self._packing:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layer", choices=SHAPES, default="Qwen3-30B-A3B")
    parser.add_argument("--formats", choices=BITS, nargs="+", default=BITS)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    bandwidth = Bandwidth()
    cases = {name: Case(name, SHAPES[arguments.layer]) for name in arguments.formats}
    for _ in range(arguments.rounds):
        for case in cases.values():
            case.time_round(bandwidth)
    print(
        "| Format | 1 token, ms | Read, GB/s | Share of the limit "
        f"| {PROMPT_TOKENS} tokens, ms | Packing, GB/s |"
    )
    print("| --- " + "| ---: " * 5 + "|")
    for name, case in cases.items():
        print(f"| {name} | {case.figures()} |")


if __name__ == "__main__":
    main()
