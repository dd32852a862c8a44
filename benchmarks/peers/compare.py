"""Time moefuse and its peers on this GPU, from router logits to a layer's output.

Rows go to standard output as JSON Lines, or to --json, and progress to standard error. The exit
status is 1 if a result was wrong or a shape failed.
"""

import argparse
import json
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.peers import adapters, cases, fetch, measure, rows
from benchmarks.peers.adapters.vllm_kernels import VllmKernels
from benchmarks.peers.rows import Row
from moefuse.bench.machine import in_eight_bits, measure_machine


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds, shapes = list(cases.BYTES_PER_VALUE), list(cases.SHAPES)
    parser.add_argument(
        "--weights", nargs="+", choices=kinds, help="default: int4, or none with --routing"
    )
    parser.add_argument("--routing", action="store_true", help="time DeepSeek-V3's routing alone")
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--tokens", nargs="+", type=int, default=cases.TOKENS)
    parser.add_argument(
        "--skew", type=float, default=0.0, help="standard deviation of the experts' mean logits"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="add the rows to this file")
    parser.add_argument(
        "--wheels", type=Path, default=fetch.DEFAULT_FOLDER, help="the folder that fetch filled"
    )
    arguments = parser.parse_args()
    arguments.weights = arguments.weights or ([] if arguments.routing else ["int4"])
    arguments.wheels = arguments.wheels.resolve()
    if min(arguments.tokens) < 1:
        parser.error("--tokens must be at least 1")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")
    if missing := fetch.missing_packages(arguments.wheels):
        parser.error(
            f"{arguments.wheels} lacks {' and '.join(missing)}: "
            "run `python -m benchmarks.peers.fetch`, or name another folder with --wheels"
        )
    if not torch.cuda.is_available():
        parser.error("the peers need an NVIDIA GPU; on a CPU, use `moefuse bench layer`")
    return arguments


def _plan(
    arguments: argparse.Namespace, vllm: VllmKernels, sweep: measure.Sweep
) -> Iterator[tuple[str, str, Iterator[Row]]]:
    """Weights, a shape's name, and its cells, which are measured as they are read."""
    if arguments.routing:
        name = cases.ROUTING_SHAPE
        cells = measure.measure_routing(cases.SHAPES[name], adapters.routers(vllm), sweep)
        yield rows.ROUTING, name, cells
    for weights in arguments.weights:
        builders = adapters.layer_builders(weights, vllm)
        own = sweep
        if weights in rows.ACTIVATIONS:
            own = replace(sweep, machine=in_eight_bits(sweep.machine, sweep.device))
        for name in arguments.shapes:
            cells = measure.measure_layers(cases.SHAPES[name], weights, builders, own)
            yield weights, name, cells


def _publish(row: Row, path: Path | None) -> None:
    """Each row is written at once, so a run that is cut short keeps what it measured."""
    if path is None:
        print(json.dumps(row), flush=True)
    else:
        with path.open("a") as file:
            file.write(json.dumps(row) + "\n")
    times, ratio = rows.correct_times(row), rows.speedup(row)
    parts = [f"{row['weights']} {row['shape']:<16} {row['tokens']:>4}", f"floor {row['floor']:.1f}"]
    for name, error in row["error"].items():
        parts.append(f"{name} {times[name]:.1f}" if name in times else f"{name} WRONG {error:.2g}")
    print(*parts, f"{ratio:.2f}x" if ratio else "", sep="  ", file=sys.stderr)


@torch.inference_mode()
def compare(arguments: argparse.Namespace, device: torch.device) -> bool:
    """Whether every cell was measured, and every result correct."""
    # For Humming and DeepGEMM, which are imported as usual.
    sys.path += [str(arguments.wheels), str(arguments.wheels / "vllm/third_party")]
    vllm = VllmKernels(arguments.wheels)
    machine = measure_machine(device)
    print(
        f"{machine.name}: {machine.bytes_per_second / 1e12:.2f} TB/s, "
        f"{machine.operations_per_second / 1e12:.0f} TFLOP/s; times in microseconds",
        file=sys.stderr,
    )
    sweep = measure.Sweep(tuple(arguments.tokens), arguments.skew, machine, device)
    sound = True
    for weights, shape, cells in _plan(arguments, vllm, sweep):
        heading = {"card": machine.name, "weights": weights, "skew": sweep.skew, "shape": shape}
        try:
            for cell in cells:
                _publish(heading | cell, arguments.json)
                sound &= len(rows.correct_times(heading | cell)) == len(cell["us"])
        except Exception:  # the remaining shapes are still worth their minutes of compiling
            print(f"{weights} {shape} failed:\n{traceback.format_exc()}", file=sys.stderr)
            sound = False
        torch.cuda.empty_cache()
    return sound


if __name__ == "__main__":
    sys.exit(0 if compare(parse_arguments(), torch.device("cuda")) else 1)
