"""Write a full-size quantized checkpoint with random weights, load it from disk, and time both.

    python benchmarks/full_checkpoint.py benchmarks/configs/qwen3-30b-a3b
    python benchmarks/full_checkpoint.py benchmarks/configs/qwen3-30b-a3b --format fp8 --layers 8

The files were just written, so they are read from the file cache if memory allows.
"""

import argparse
import functools
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import moefuse
from moefuse.bench.latency import measure_latency
from moefuse.bench.machine import measure_machine
from moefuse.checkpoints import Checkpoint
from moefuse.cli.bench_latency import format_latency
from moefuse.cli.flags import use_device
from moefuse.hf import configs, internals
from moefuse.hf.planning import lone_engine
from moefuse.loading import describe_kernels

SHARD_BYTES = 2 << 30

Parts = dict[str, Tensor]


def quantized_shapes(skeleton: Any) -> dict[str, tuple[int, int]]:
    """The layers that a quantizer packs, each with its [out, in]."""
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

    def __init__(self, size: int) -> None:
        pool = torch.empty(size // 8 + 1, dtype=torch.int64).random_(-(1 << 63), None)
        self._bytes, self._next = pool.view(torch.uint8), 0

    def take(self, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
        """Views that are alive together do not overlap, which safetensors would refuse."""
        count = rows * columns * dtype.itemsize
        if self._next + count > len(self._bytes):
            self._next = 0
        self._next += count
        return self._bytes[self._next - count : self._next].view(dtype).view(rows, columns)


def filled(value: float, dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.full(shape, value, dtype=dtype)


def awq(noise: Noise, rows: int, columns: int, group_size: int) -> Parts:
    groups = columns // group_size
    return {
        "qweight": noise.take(torch.int32, columns, rows // 8),
        # Zero points of 7 and 8 in turn, so that the weights centre on 0.
        "qzeros": filled(0x78787878, torch.int32, groups, rows // 8),
        "scales": filled(0.2 * columns**-0.5, torch.half, groups, rows),
    }


def gptq(noise: Noise, rows: int, columns: int, group_size: int) -> Parts:
    groups = columns // group_size
    return {
        "qweight": noise.take(torch.int32, columns // 8, rows),
        "qzeros": filled(0x77777777, torch.int32, groups, rows // 8),
        "scales": filled(0.2 * columns**-0.5, torch.half, groups, rows),
        "g_idx": torch.arange(columns, dtype=torch.int32) // group_size,
    }


def act_order(noise: Noise, rows: int, columns: int, group_size: int) -> Parts:
    parts = gptq(noise, rows, columns, group_size)
    return parts | {"g_idx": parts["g_idx"][torch.randperm(columns)]}


def compressed(noise: Noise, rows: int, columns: int, group_size: int, bits: int = 4) -> Parts:
    scale = 3.2 / 2**bits * columns**-0.5
    return {
        "weight_packed": noise.take(torch.int32, rows, columns * bits // 32),
        "weight_scale": filled(scale, torch.bfloat16, rows, columns // group_size),
        "weight_shape": torch.tensor([rows, columns]),
    }


def fp8(noise: Noise, rows: int, columns: int, group_size: int) -> Parts:
    codes = noise.take(torch.uint8, rows, columns).bitwise_and_(0xBF)  # below 2, and never NaN
    blocks = -(-rows // 128), -(-columns // 128)
    return {
        "weight": codes.view(torch.float8_e4m3fn),
        "weight_scale_inv": filled(columns**-0.5, torch.float32, *blocks),
    }


def nvfp4(noise: Noise, rows: int, columns: int, group_size: int) -> Parts:
    return {
        "weight_packed": noise.take(torch.uint8, rows, columns // 2),
        "weight_scale": filled(1, torch.float8_e4m3fn, rows, columns // 16),
        "weight_global_scale": torch.tensor([3 * columns**0.5]),
    }


def mxfp4(noise: Noise, rows: int, columns: int, group_size: int) -> Parts:
    return {
        "weight_packed": noise.take(torch.uint8, rows, columns // 2),
        "weight_scale": filled(120, torch.uint8, rows, columns // 32),
    }


WRITERS: dict[str, Callable[[Noise, int, int, int], Parts]] = {
    "awq": awq,
    "gptq": gptq,
    "act-order": act_order,
    "w4a16": compressed,
    "w8a16": functools.partial(compressed, bits=8),
    "fp8": fp8,
    "nvfp4": nvfp4,
    "mxfp4": mxfp4,
}


def quantization_config(format: str, group_size: int) -> dict[str, Any]:
    grouped = {"bits": 4, "group_size": group_size}
    if format == "awq":
        return {"quant_method": "awq", "zero_point": True, **grouped}
    if format in ("gptq", "act-order"):
        return {"quant_method": "gptq", "sym": True, "desc_act": format == "act-order", **grouped}
    if format == "fp8":
        return {"quant_method": "fp8", "weight_block_size": [128, 128]}
    weights = {
        "type": "float" if format.endswith("fp4") else "int",
        "num_bits": 8 if format == "w8a16" else 4,
        "group_size": {"nvfp4": 16, "mxfp4": 32}.get(format, group_size),
        "symmetric": True,
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


def tensors(
    skeleton: Any, shapes: dict[str, tuple[int, int]], format: str, group_size: int
) -> Iterator[tuple[str, Tensor]]:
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

    sizes = [rows * columns for rows, columns in shapes.values()]
    noise = Noise(min(sum(sizes), SHARD_BYTES + 3 * max(sizes)))
    for name, shape in shapes.items():
        for part, tensor in WRITERS[format](noise, *shape, group_size).items():
            yield f"{name}.{part}", tensor


def write(config_folder: str, folder: Path, format: str, layers: int | None) -> None:
    checkpoint = Checkpoint(config_folder, None)
    if layers is not None:
        checkpoint.config["num_hidden_layers"] = layers
    skeleton = configs.skeleton(configs.model_config(checkpoint))
    shapes = quantized_shapes(skeleton)
    group_size = next(
        size for size in (128, 64, 32) if all(shape[1] % size == 0 for shape in shapes.values())
    )
    config = checkpoint.config | {"quantization_config": quantization_config(format, group_size)}
    (folder / "config.json").write_text(json.dumps(config))

    weight_map: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        file = f"model-{len(set(weight_map.values())):05}.safetensors"
        save_file(shard, folder / file)
        weight_map.update(dict.fromkeys(shard, file))
        shard.clear()

    size = 0
    for name, tensor in tensors(skeleton, shapes, format, group_size):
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


def held_bytes(module: torch.nn.Module) -> int:
    storages = (each.untyped_storage() for each in (*module.parameters(), *module.buffers()))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def time_plain_read(folder: Path) -> float:
    """The floor of any loader. In a virtual machine, most of it can be first touches of pages."""

    def read(piece: tuple[Path, int]) -> bytes:
        with piece[0].open("rb", buffering=0) as file:
            return os.pread(file.fileno(), step, piece[1])

    step, files = 1 << 26, folder.glob("*.safetensors")
    pieces = [(path, start) for path in files for start in range(0, path.stat().st_size, step)]
    start = time.perf_counter()
    with ThreadPoolExecutor(torch.get_num_threads()) as readers:
        held = list(readers.map(read, pieces))
    seconds = time.perf_counter() - start
    del held  # only now, since freeing is no part of reading
    return seconds


def measure(folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    device = use_device(arguments.device, None)
    on_gpu = device.type == "cuda"
    torch.zeros(1, device=device)  # starting CUDA is no part of loading
    host_before, start = peak_host_bytes(), time.perf_counter()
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
        report["resident_bytes"] = held_bytes(model)
    peak = report["peak_gpu_bytes"] if on_gpu else report["peak_host_bytes"] - host_before
    report["extra_bytes"] = peak - report["resident_bytes"]
    report["layer_bytes"] = max(map(held_bytes, model.model.layers))
    show_load(report, describe_kernels(model))
    if arguments.load_only:
        report["read_seconds"] = time_plain_read(folder)
        print(f"  only reading the files into new memory: {report['read_seconds']:.1f} s")
        return report
    machine = measure_machine(device)
    report["machine"], report["latency"] = vars(machine), []
    for lengths in zip(arguments.input_len, arguments.output_len, strict=True):
        engine = lone_engine(model, sum(lengths), sum(lengths))
        row = measure_latency(model, engine, lengths, machine, warm_ups=1, runs=arguments.num_iters)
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
    extra, layer = report["extra_bytes"], report["layer_bytes"]
    print(f"  extra while loading: {extra / 1e9:.2f} GB, {extra / layer:.0%} of a layer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("config", help="a folder with a config.json, or a hub id")
    parser.add_argument("--format", choices=WRITERS, default="awq")
    parser.add_argument("--layers", type=int, help="fewer layers than the config has")
    parser.add_argument(
        "--load-only", action="store_true", help="time a plain read, not generating"
    )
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
            options = arguments.format, arguments.layers
            writer.submit(write, arguments.config, Path(folder), *options).result()
        print(f"Wrote {arguments.config} in {time.perf_counter() - start:.1f} s", flush=True)
        report = measure(Path(folder), arguments)
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"config": arguments.config, "format": arguments.format, **report})
        )


if __name__ == "__main__":
    main()
