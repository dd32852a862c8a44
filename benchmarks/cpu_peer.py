"""Granite through `model.generate`, beside llama.cpp, in alternating rounds.

    python benchmarks/cpu_peer.py build/bin/llama-bench Q4_0.gguf Q4_K_M.gguf

Each figure is the median of the rounds. llama.cpp's is that of its fastest file and repacking
setting for the job. To compare AVX2 alone, set MOEFUSE_BACKEND=avx2 and build llama.cpp for it.
"""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from cpu_support import GRANITE, Bandwidth, random_prompts, time_generate

import moefuse
from moefuse.loading import describe_kernels


@dataclass(frozen=True)
class Job:
    batch: int
    prompt: int
    steps: int
    peer_flags: str | None


JOBS = {
    "decode": Job(1, 1, 128, "-p 0 -n 128"),
    "decode-after-2048": Job(1, 2048, 128, "-p 0 -n 128 -d 2048"),
    "prompt": Job(1, 512, 0, "-p 512 -n 0"),
    "decode-8-sequences": Job(8, 1, 128, None),
}


def time_ours(model: Any, job: Job) -> float:
    rates = time_generate(model, random_prompts(model, job.batch, job.prompt), job.steps)
    return rates.decode or rates.prompt


def time_peer(program: Path, file: Path, flags: str) -> float:
    command = [program, "-m", file, *flags.split(), "-r", "1", "-o", "json"]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return result["avg_ts"]


def compare(model: Any, job: Job, buffers: list[Bandwidth], arguments: argparse.Namespace) -> str:
    ours, peers = [], defaultdict(list)
    reads: list[list[float]] = [[] for _ in buffers]
    settings = [(file, repack) for file in arguments.files for repack in arguments.repack]
    for _ in range(arguments.rounds):
        for turn, (file, repack) in enumerate(settings):
            if turn % 2 == 0:
                ours.append(time_ours(model, job))
                for rates, buffer in zip(reads, buffers, strict=True):
                    rates.append(buffer.bytes_per_second() / 1e9)
            if job.peer_flags:
                flags = f"{job.peer_flags} --repack {repack} -t {torch.get_num_threads()}"
                name = f"{file.stem}{', repacked' * repack}"
                peers[name].append(time_peer(arguments.llama_bench, file, flags))
    rate, versus = statistics.median(ours), "| |"
    if peers:
        best, name = max((statistics.median(rates), name) for name, rates in peers.items())
        versus = f"| {best:.1f} ({name}) | {rate / best:.2f}"
    read = " / ".join(f"{statistics.median(rates):.1f}" for rates in reads)
    return f"{rate:.1f} ({min(ours):.0f} to {max(ours):.0f}) {versus} | {read}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("llama_bench", type=Path)
    parser.add_argument("files", type=Path, nargs="+", help="Granite as GGUF")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repack", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = moefuse.load(GRANITE, device="cpu", quantize="int4")
    buffers = [Bandwidth(huge_pages=False), Bandwidth(huge_pages=True)]
    print(describe_kernels(model))
    print("| Job | Threads | moefuse | llama.cpp | Ratio | Read, GB/s: small / huge pages |")
    print("| --- " + "| ---: " * 5 + "|")
    for threads in arguments.threads:
        torch.set_num_threads(threads)
        time_generate(model, random_prompts(model, 1, 8), 2)
        for name in arguments.jobs:
            row = compare(model, JOBS[name], buffers, arguments)
            print(f"| {name} | {threads} | {row} |", flush=True)


if __name__ == "__main__":
    main()
