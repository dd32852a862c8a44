"""A model with its experts in host memory, against sending all of its misses one way.

    python benchmarks/offload.py FOLDER --gpu-memory 16GB

The weights are random int4-g128, so only config.json is read, and tokens spread over all experts.
"""

import argparse
import math
from typing import Any

from moefuse import offload
from moefuse.bench.latency import measure_latency
from moefuse.bench.machine import Machine, measure_machine
from moefuse.checkpoints import Checkpoint
from moefuse.hf.planning import lone_engine
from moefuse.loading import Options, load_checkpoint
from moefuse.offload.cache import Costs
from moefuse.offload.warm_up import warm_up
from moefuse.runtime.engine import Engine

PROMPTS = 128, 4096


def compare(model: Any, engine: Engine, machine: Machine, tokens: int, runs: int) -> None:
    cache = offload.cache_of(model)

    def show(name: str, lengths: tuple[int, int]) -> None:
        row = measure_latency(model, engine, lengths, machine, warm_ups=0, runs=runs)
        stage, count = ("output_token", 1) if lengths[1] > 1 else ("first_token", lengths[0])
        seconds, floor = row[f"{stage}_seconds"]["p50"], row[f"{stage}_floor_seconds"]
        print(
            f"{name:<32}{seconds * 1e3:>9.2f} ms{count / seconds:>9.1f} tokens/s"
            f"{floor / seconds:>7.0%} of the floor{row[f'{stage}_miss_rate']:>6.0%} missed"
        )

    warm_up(cache, model.dtype)
    print(cache.costs[0])
    show("Decoding", (2, tokens))
    for length in PROMPTS:
        show(f"A prompt of {length}", (length, 1))
    cache.set_costs([Costs()] * len(cache.pools))
    show("Decoding, every miss fetched", (2, tokens))
    cache.worker.clear()
    cache.set_costs([Costs(fetch=math.inf, compute=1)] * len(cache.pools))
    show("Decoding, all on the CPU", (2, tokens))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("--gpu-memory", default="16GB")
    arguments = parser.parse_args()
    options = Options(quantize="int4-g128", gpu_memory=arguments.gpu_memory)
    machine = measure_machine(options.device)
    model = load_checkpoint(Checkpoint(arguments.model, None), options, random_weights=True)
    if offload.cache_of(model) is None:
        parser.error("the model fits the GPU; lower --gpu-memory")
    engine = lone_engine(model, max(PROMPTS) + 1, max(PROMPTS) + 1)
    for length in PROMPTS:  # compiles
        measure_latency(model, engine, (length, 1), machine, warm_ups=0, runs=1)
    compare(model, engine, machine, tokens=32, runs=3)


if __name__ == "__main__":
    main()
