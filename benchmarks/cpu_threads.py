"""Speed against the number of threads, for Granite's shapes with random int4 weights.

    python benchmarks/cpu_threads.py --threads 1 2 4 8 16
    python benchmarks/cpu_threads.py --threads 1 2 8 --neighbours 1

Needs no network. A neighbour is a process that keeps one core busy throughout.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from cpu_support import Bandwidth, random_prompts, time_generate

from moefuse.checkpoints import Checkpoint
from moefuse.loading import Options, describe_kernels, load_checkpoint

CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "attention_multiplier": 0.015625,
    "residual_multiplier": 0.22,
    "tie_word_embeddings": True,
    "eos_token_id": 0,
    "pad_token_id": 0,
}


def random_model() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        options = Options(device="cpu", quantize="int4")
        return load_checkpoint(Checkpoint(folder, None), options, random_weights=True)


@contextlib.contextmanager
def busy_neighbours(count: int) -> Iterator[None]:
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def measure(model: Any, bandwidth: Bandwidth) -> list[Any]:
    return [
        bandwidth.bytes_per_second() / 1e9,
        time_generate(model, random_prompts(model, 1, 512), 0).prompt,
        time_generate(model, random_prompts(model, 1, 1), 32).decode,
        time_generate(model, random_prompts(model, 8, 1), 8).decode,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2, 4, 8, 12, 16])
    parser.add_argument("--neighbours", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model, bandwidth = random_model(), Bandwidth()
    print(f"{describe_kernels(model)}; {len(os.sched_getaffinity(0))} CPUs")
    print("| Threads | Read, GB/s | Prompt of 512 | Decode | Decode, 8 sequences |")
    print("| ---: " * 5 + "|")
    with busy_neighbours(arguments.neighbours):
        for threads in arguments.threads:
            torch.set_num_threads(threads)
            time_generate(model, random_prompts(model, 1, 8), 2)
            rounds = [measure(model, bandwidth) for _ in range(arguments.rounds)]
            medians = (f"{statistics.median(column):.0f}" for column in zip(*rounds, strict=True))
            print(f"| {threads} | {' | '.join(medians)} |", flush=True)


if __name__ == "__main__":
    main()
