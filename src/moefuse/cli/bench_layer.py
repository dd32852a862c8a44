"""`moefuse bench layer`."""

import itertools
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from moefuse import choices, progress, spec
from moefuse.cli import flags
from moefuse.cli.bench_output import Json, Output, Plot, parse_counts, parse_list

_MODES = ("fused", "apart", "routing")
_COLUMNS = "{:<23}{:<10}{:<8}{:>5}{:>7}{:>11}{:>11}{:>11}{:>11}{:>7}{:>9}"
_HEADINGS = "weights,dtype,mode,skew,tokens,median µs,p10,p90,floor,share,error"


def layer(
    models: Annotated[
        list[str] | None,
        Argument(
            metavar="MODEL", help="Any number of folders or hub ids, read for their config alone."
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(metavar="E,K,H,I", help="Experts, top-k, hidden width, expert width. Repeatable."),
    ] = None,
    tokens: Annotated[str, Option(help="Token counts.")] = "1,4,16,64,256",
    quantize: Annotated[
        str,
        Option(
            help="Schemes (add -shuffled for act-order), fp8, fp8-channel, mxfp4, nvfp4, or none "
            "for floats."
        ),
    ] = "int4-g128",
    dtype: Annotated[str, Option(help="Types of the activations and of float weights.")] = "auto",
    mode: Annotated[
        str,
        Option(help="fused (FusedMoE), apart (routing, then fused_experts) or routing (alone)."),
    ] = "fused",
    skew: Annotated[str, Option(help="Spreads of the experts' popularity, such as 1.")] = "0",
    device: flags.Device = None,
    activation_dtype: flags.ActivationDtype = None,
    batch_invariant: flags.BatchInvariant = False,
    threads: flags.Threads = None,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Time one MoE layer with random weights, beside the machine's floor.

    --tokens, --quantize, --dtype, --mode and --skew take lists with commas; every combination runs.
    """
    output = Output(as_json, plot)
    shapes = {text: _parse_shape(text) for text in shape or ()}
    if not shapes and not models:
        raise ValueError("give a MODEL, or a --shape such as 8,2,4096,14336")
    combinations = itertools.product(
        parse_list("--mode", mode, lambda name: _MODES[_MODES.index(name)], " or ".join(_MODES)),
        parse_list("--skew", skew, _finite, "numbers"),
        parse_counts("--tokens", tokens),
    )
    schemes = [None if name == "none" else name for name in quantize.replace(" ", "").split(",")]
    for scheme in filter(None, schemes):
        choices.check_random_format(scheme)
    for name in dtype.split(","):
        flags.check(device, name.strip(), activation_dtype=activation_dtype)
    for model in models or ():
        flags.check_sources(model)
    flags.import_libraries("bench.layer", *["loading"] * bool(models))
    from moefuse.bench.layer import Storage, Workload, sweep
    from moefuse.bench.machine import in_eight_bits, measure_machine
    from moefuse.formats import parse_activations
    from moefuse.layers import placement
    from moefuse.layers.packing import check_activations

    target = flags.use_device(device, threads)
    workloads = [Workload(count, way, spread) for way, spread, count in combinations]
    dtypes = [placement.choose_dtype(name.strip(), target) for name in dtype.split(",")]
    activations = parse_activations(activation_dtype)
    check_activations(activations, target)
    pairs = itertools.product(schemes, dtypes)
    storages = [Storage(*pair, activations, batch_invariant) for pair in pairs]
    shapes = _read_shapes(models or []) | shapes

    with progress.stage("Measuring the machine"):
        machine = measure_machine(target)
        if target.type == "cuda" and activations and activations.is_quantized:
            machine = in_eight_bits(machine, target)
    output.show_machine(machine)
    for name, each in shapes.items():
        sizes = {"experts": each.experts, "top_k": each.routing.top_k}
        sizes |= {"hidden": each.hidden, "width": each.width}
        rows = sweep(each, storages, workloads, machine, target)
        for index, row in enumerate(progress.each_of(f"Timing {name}", rows)):
            if index == 0:
                listed = ", ".join(f"{key} {size}" for key, size in sizes.items())
                output.show(f"\n{name} ({listed}) on {row['backend']}")
                output.show(_COLUMNS.format(*_HEADINGS.split(",")))
            output.rows.append({"shape": name, **sizes, **row})
            output.show(_format_row(row))
    output.finish(machine, batch_invariant=batch_invariant)
    if plot is not None:
        with progress.stage("Drawing"):
            from moefuse.bench.plots import plot_layers

            plot_layers(output.rows, machine.name, plot)


def _finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise ValueError(text)
    return float(text)


def _parse_shape(text: str) -> spec.LayerShape:
    sizes = parse_counts("--shape", text)
    if len(sizes) != 4:
        raise ValueError(f"--shape must be experts,top-k,hidden,width, not {text!r}")
    experts, top_k, hidden, width = sizes
    if top_k > experts:
        raise ValueError(f"--shape: top_k={top_k} is more than the {experts} experts")
    return spec.LayerShape(experts, hidden, width, spec.Routing(top_k))


def _read_shapes(models: list[str]) -> dict[str, spec.LayerShape]:
    if not models:
        return {}  # spares the seconds that importing transformers takes
    from moefuse.checkpoints import Checkpoint
    from moefuse.loading import describe_layer

    short = len({Path(model).name for model in models}) == len(models)
    return {
        (short and Path(model).name) or model: describe_layer(Checkpoint(model, None))
        for model in models
    }


def _format_row(row: dict[str, Any]) -> str:
    times = *(row["microseconds"][key] for key in ("p50", "p10", "p90")), row["floor_microseconds"]
    return _COLUMNS.format(
        *(row["weights"] or "-", row["dtype"], row["mode"], f"{row['skew']:g}", row["tokens"]),
        *(f"{time:.1f}" for time in times),
        *(f"{row['share_of_floor']:.0%}", f"{row['error']:.1e}"),
    )
