"""Write a full-size AWQ checkpoint with random weights, load it from disk, and time both.

    python benchmarks/full_checkpoint.py benchmarks/configs/qwen3-30b-a3b

The files were just written, so they are read from the file cache if memory allows.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import moefuse
from moefuse import engines
from moefuse.bench.latency import measure_latency
from moefuse.bench.machine import measure_machine
from moefuse.checkpoints import Checkpoint
from moefuse.cli.bench_latency import format_latency
from moefuse.cli.flags import use_device
from moefuse.engines import configs, internals

SHARD_BYTES = 2 << 30


def quantized_shapes(skeleton: Any) -> dict[str, tuple[int, int]]:
    """The layers that AutoAWQ packs, each with its [out, in]."""
    shapes = {}
    for name, module in internals.large_modules(skeleton).items():
        if internals.is_experts(module):
            count, hidden, width = module.down_proj.shape
            for expert in range(count):
                shapes[f"{name}.{expert}.gate_proj"] = width, hidden
                shapes[f"{name}.{expert}.up_proj"] = width, hidden
                shapes[f"{name}.{expert}.down_proj"] = hidden, width
        elif ".layers." in name and module.out_features % 8 == 0:
            shapes[name] = module.out_features, module.in_features
    return shapes


class Noise:
    """Cuts tensors out of one pool, since drawing every value would take minutes."""

    def __init__(self, values: Tensor) -> None:
        self._values, self._next = values, 0

    def take(self, *shape: int) -> Tensor:
        """Views that are alive together do not overlap, which safetensors would refuse."""
        count = shape[0] * shape[1]
        if self._next + count > len(self._values):
            self._next = 0
        self._next += count
        return self._values[self._next - count : self._next].view(shape)


def tensors(skeleton: Any, shapes: dict[str, tuple[int, int]], group_size: int) -> Iterator[Any]:
    def normal(shape: tuple[int, ...], deviation: float) -> Tensor:
        return (torch.randn(shape) * deviation).half()

    for name, stock in skeleton.state_dict().items():
        module = name.rpartition(".")[0]
        if (module in shapes and name.endswith("weight")) or f"{module}.0.up_proj" in shapes:
            continue
        if stock.ndim == 1:
            yield name, torch.full(stock.shape, float(name.endswith("weight")), dtype=torch.half)
        else:
            yield name, normal(stock.shape, 1 if "embed" in name else stock.shape[1] ** -0.5)

    largest = max(rows * columns for rows, columns in shapes.values()) // 8
    total = sum(rows * columns for rows, columns in shapes.values()) // 8
    pool = torch.empty(min(total, SHARD_BYTES // 4 + 3 * largest) // 2 + 1, dtype=torch.int64)
    words = Noise(pool.random_(-(1 << 63), None).view(torch.int32))
    for name, (rows, columns) in shapes.items():
        groups = columns // group_size
        yield f"{name}.qweight", words.take(columns, rows // 8)
        # Zero points of 7 and 8 in turn, so that the weights centre on 0.
        yield f"{name}.qzeros", torch.full((groups, rows // 8), 0x78787878, dtype=torch.int32)
        yield f"{name}.scales", torch.full((groups, rows), 0.2 * columns**-0.5, dtype=torch.half)


def write(config_folder: str, folder: Path) -> None:
    checkpoint = Checkpoint(config_folder, None)
    skeleton = configs.skeleton(configs.model_config(checkpoint))
    shapes = quantized_shapes(skeleton)
    group_size = next(
        size for size in (128, 64, 32) if all(shape[1] % size == 0 for shape in shapes.values())
    )
    scheme = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group_size}
    config = checkpoint.config | {"quantization_config": scheme | {"zero_point": True}}
    (folder / "config.json").write_text(json.dumps(config))

    weight_map: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        file = f"model-{len(set(weight_map.values())):05}.safetensors"
        save_file(shard, folder / file)
        weight_map.update(dict.fromkeys(shard, file))
        shard.clear()

    size = 0
    for name, tensor in tensors(skeleton, shapes, group_size):
        if size >= SHARD_BYTES:
            flush()
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    flush()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def measure(folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    device = use_device(arguments.device, None)
    on_gpu = device.type == "cuda"
    torch.zeros(1, device=device)  # starting CUDA is no part of loading
    start = time.perf_counter()
    model = moefuse.load(folder, device=device)
    torch.zeros(1, device=device).item()
    report: dict[str, Any] = {
        "load_seconds": time.perf_counter() - start,
        "checkpoint_bytes": sum(path.stat().st_size for path in folder.glob("*.safetensors")),
        "peak_host_bytes": peak_host_bytes(),
    }
    if on_gpu:
        report["peak_gpu_bytes"] = torch.cuda.max_memory_allocated()
        report["resident_bytes"] = torch.cuda.memory_allocated()
    else:
        report["resident_bytes"] = sum(
            each.nbytes for each in (*model.parameters(), *model.buffers())
        )
    show_load(report, engines.describe_kernels(model))
    machine = measure_machine(device)
    report["machine"], report["latency"] = vars(machine), []
    for lengths in zip(arguments.input_len, arguments.output_len, strict=True):
        row = measure_latency(model, lengths, machine, warm_ups=1, runs=arguments.num_iters)
        report["latency"].append(row)
        print(format_latency(row), flush=True)
    return report


def show_load(report: dict[str, Any], backend: str) -> None:
    size, seconds = report["checkpoint_bytes"], report["load_seconds"]
    rate = size / seconds / 1e9
    print(f"Loaded {size / 1e9:.2f} GB in {seconds:.1f} s ({rate:.2f} GB/s) for {backend}")
    for key in ("resident_bytes", "peak_gpu_bytes", "peak_host_bytes"):
        if key in report:
            label = key.removesuffix("_bytes").replace("_", " ")
            print(f"  {label}: {report[key] / 1e9:.2f} GB, {report[key] / size:.1%} of the files")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config", help="a folder with a config.json, or a hub id")
    parser.add_argument("--device")
    parser.add_argument("--input-len", type=int, nargs="*", default=[128, 512])
    parser.add_argument("--output-len", type=int, nargs="*", default=[512, 128])
    parser.add_argument("--num-iters", type=int, default=2)
    parser.add_argument("--scratch", help="where the files go; they are removed afterwards")
    parser.add_argument("--json", type=Path, help="write the results to this file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        start = time.perf_counter()
        # In a process of its own, so that its memory does not count as the loader's peak.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as writer:
            writer.submit(write, arguments.config, Path(folder)).result()
        print(f"Wrote {arguments.config} in {time.perf_counter() - start:.1f} s", flush=True)
        report = measure(Path(folder), arguments)
    if arguments.json:
        arguments.json.write_text(json.dumps({"config": arguments.config, **report}))


if __name__ == "__main__":
    main()
