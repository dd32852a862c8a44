"""A model with its experts in host memory: its speed, beside sending all of its misses one way.

    python benchmarks/offload.py FOLDER --gpu-memory 16GB --clients 1 4 16

The weights are random int4-g128, so only config.json is read, and tokens spread over all experts.
"""

import argparse
import itertools
import math
import os
import resource
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from moefuse import offload
from moefuse.bench.latency import measure_latency
from moefuse.bench.machine import Machine, measure_machine, read_on_cpu
from moefuse.checkpoints import Checkpoint
from moefuse.hf.planning import lone_engine, serving_engine
from moefuse.loading import Options, load_checkpoint
from moefuse.offload.cache import Costs, ExpertCache
from moefuse.offload.warm_up import fill, warm_up
from moefuse.runtime.engine import Engine
from moefuse.runtime.loop import EngineLoop
from moefuse.runtime.requests import Limits, Request, Token, Update

PROMPTS = 128, 4096
CLIENT_PROMPT = 1000
COPY_BYTES, COPIES, READS = 64 << 20, 128, 15


def show_rates(cache: ExpertCache) -> None:
    """Plain reads of the experts. If the rates do not add up, bus and cores share the memory's."""
    stacks = [layer.on_host.gate_up.data.flatten() for layer in cache.layers]
    pieces = itertools.cycle(piece for each in stacks for piece in each.split(COPY_BYTES))
    layers = itertools.cycle(reversed(stacks))
    target = torch.empty(COPY_BYTES, dtype=torch.uint8, device=cache.device)

    def read() -> float:
        stack, start = next(layers), time.perf_counter()
        read_on_cpu(stack[: len(stack) // 256 * 256].view(torch.int32))
        return len(stack) / (time.perf_counter() - start) / 1e9

    def copy(meanwhile: Callable[[], float]) -> tuple[float, float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        chosen = list(itertools.islice(pieces, COPIES))
        start.record()
        for piece in chosen:
            target[: len(piece)].copy_(piece, non_blocking=True)
        end.record()
        others = [meanwhile()]
        while not end.query():
            others.append(meanwhile())
        return sum(map(len, chosen)) / start.elapsed_time(end) / 1e6, statistics.median(others)

    rounds = [
        (copy(lambda: 0)[0], *copy(read), statistics.median(read() for _ in range(READS)))
        for _ in range(3)
    ]
    bus, *both, cores = map(statistics.median, zip(*rounds, strict=True))
    print(f"GB/s: the bus {bus:.1f}, the cores {cores:.1f}; at once {both[0]:.1f} + {both[1]:.1f}")


def show_latency(name: str, rows: Sequence[dict[str, Any]]) -> None:
    is_prompt = rows[0]["output_len"] == 1
    stage, count = ("first_token", rows[0]["input_len"]) if is_prompt else ("output_token", 1)
    seconds = sorted(row[f"{stage}_seconds"]["p50"] for row in rows)
    floor = statistics.median(row[f"{stage}_floor_seconds"] for row in rows)
    missed = statistics.mean(row[f"{stage}_miss_rate"] for row in rows)
    median = statistics.median(seconds)
    print(
        f"{name:<30}{count / median:>8.1f} tokens/s ({count / seconds[-1]:.1f} to "
        f"{count / seconds[0]:.1f}), {floor / median:.0%} of the floor, {missed:.0%} missed"
    )


def compare(model: Any, engine: Engine, machine: Machine, tokens: int, rounds: int) -> None:
    """In turns, since a host's rate drifts."""
    cache, rows = offload.cache_of(model), defaultdict(list)

    def measure(name: str, *lengths: int) -> None:
        rows[name].append(measure_latency(model, engine, lengths, machine, warm_ups=0, runs=1))

    for _ in range(rounds):
        warm_up(cache, model.dtype)  # as a load does
        measure("Decoding", 2, tokens)
        for length in PROMPTS:
            measure(f"A prompt of {length}", length, 1)
        fill(cache, model.dtype)
        measure("Decoding, every miss fetched", 2, tokens)
        cache.worker.clear()
        cache.set_costs([Costs(fetch=math.inf, compute=1)] * len(cache.pools))
        measure("Decoding, all on the CPU", 2, tokens)
    warm_up(cache, model.dtype)
    for name, own in rows.items():
        show_latency(name, own)


def serve(engine: Engine, clients: int, tokens: int) -> None:
    """The server's loop without HTTP. All the requests come at once."""
    prompts = torch.randint(engine.runner.vocabulary, (clients, CLIENT_PROMPT)).tolist()
    loop, arrivals, start = EngineLoop(engine), defaultdict(list), time.perf_counter()

    def deliver(updates: list[Update]) -> None:
        for update in updates:
            assert isinstance(update, Token), update
            arrivals[update.request].append(time.perf_counter() - start)
        if sum(map(len, arrivals.values())) == clients * tokens:
            loop.stop()

    loop.submit([Request(number, prompt, tokens) for number, prompt in enumerate(prompts)])
    loop.run(deliver)
    firsts = [own[0] for own in arrivals.values()]
    gap = statistics.median(b - a for own in arrivals.values() for a, b in itertools.pairwise(own))
    batch = min(clients, engine.sizes.max_num_seqs)
    print(
        f"{clients:>3} clients: first tokens after {min(firsts):.2f} to {max(firsts):.2f} s, then "
        f"{gap * 1e3:.1f} ms between tokens, {batch / gap:.0f} tokens/s in a batch of {batch}"
    )


def host_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def show_memory(cache: ExpertCache, host_before: int) -> None:
    print(
        f"Host: {(host_peak() - host_before) / 1e9:.2f} GB more than before the load at the peak, "
        f"for {cache.host_bytes / 1e9:.2f} GB of experts"
    )
    query = "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"
    listing = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True).stdout
    used = dict(line.split(", ") for line in listing.splitlines()).get(str(os.getpid()), "")
    beside = "an unknown amount"  # in a container, the driver may know other process ids
    if used.isdigit():
        beside = f"{((int(used) << 20) - torch.cuda.memory_reserved()) / 1e9:.2f} GB"
    peak = torch.cuda.max_memory_reserved() / 1e9
    print(f"GPU: {peak:.2f} GB in PyTorch's allocator at the peak, and {beside} for the driver")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("--gpu-memory", default="16GB")
    parser.add_argument("--tokens", type=int, default=32, help="in each answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clients", type=int, nargs="*", default=[], help="also time a server")
    arguments = parser.parse_args()
    serves = bool(arguments.clients)
    options = Options(quantize="int4-g128", gpu_memory=arguments.gpu_memory, serves=serves)
    machine, host_before = measure_machine(options.device), host_peak()
    checkpoint, longest = Checkpoint(arguments.model, None), max(PROMPTS) + 1
    model = load_checkpoint(checkpoint, options.needing(longest), random_weights=True)
    if (cache := offload.cache_of(model)) is None:
        parser.error("the model fits the GPU; lower --gpu-memory")
    engine = lone_engine(model, longest, longest)
    for length in 2, *PROMPTS:  # compiles
        measure_latency(model, engine, (length, 1), machine, warm_ups=0, runs=1)
    show_rates(cache)
    compare(model, engine, machine, arguments.tokens, arguments.rounds)
    if serves:
        del engine
        engine = serving_engine(model, Limits())
        for clients in arguments.clients:
            serve(engine, clients, arguments.tokens)
    show_memory(cache, host_before)


if __name__ == "__main__":
    main()
