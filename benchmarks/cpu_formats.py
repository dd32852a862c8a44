"""Each weight format in a full-size MoE layer: one token, a prompt, and packing.

    python benchmarks/cpu_formats.py

Every call routes afresh, and copies of the layer take turns, so its weights come from memory.
"""

import argparse
import copy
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


def measure(name: str, shape: tuple[int, ...], bandwidth: Bandwidth, rounds: int) -> str:
    count, hidden, width, top_k = shape
    expert_bytes = 3 * hidden * width * BITS[name] / 8
    experts, packing_seconds = timed_packing(name, count, hidden, width)
    layer = moefuse.FusedMoE(moefuse.Routing(top_k), experts)
    copies = [layer, *(copy.deepcopy(layer) for _ in range(int(COLD_BYTES / count / expert_bytes)))]
    calls, results = int(COLD_BYTES / top_k / expert_bytes) + 1, []
    for _ in range(rounds):
        read, seconds = bandwidth.bytes_per_second(), seconds_per_call(copies, calls, shape)
        results.append((seconds * 1e3, read / 1e9, top_k * expert_bytes / seconds / read))
    milliseconds, read, share = map(statistics.median, zip(*results, strict=True))

    x, logits = torch.randn(PROMPT_TOKENS, hidden), torch.randn(PROMPT_TOKENS, count)
    prompts = []
    for turn in range(3):
        start = time.perf_counter()
        copies[turn % len(copies)](x, logits)
        prompts.append((time.perf_counter() - start) * 1e3)
    packing = count * expert_bytes / packing_seconds / 1e9
    prompt = statistics.median(prompts)
    return f"{milliseconds:.2f} | {read:.0f} | {share:.0%} | {prompt:.0f} | {packing:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layer", choices=SHAPES, default="Qwen3-30B-A3B")
    parser.add_argument("--formats", choices=BITS, nargs="+", default=BITS)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    bandwidth = Bandwidth()
    print(
        "| Format | 1 token, ms | Read, GB/s | Share of the limit "
        f"| {PROMPT_TOKENS} tokens, ms | Packing, GB/s |"
    )
    print("| --- " + "| ---: " * 5 + "|")
    for name in arguments.formats:
        figures = measure(name, SHAPES[arguments.layer], bandwidth, arguments.rounds)
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
