"""`moefuse inspect`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from moefuse.cli import flags
from moefuse.terminal import printable
from moefuse.units import format_bytes

Record = dict[str, Any]


def inspect(
    model: flags.Model,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every module.")] = False,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = None,
    revision: flags.Revision = None,
    adapter: flags.Adapter = None,
    max_model_len: flags.MaxModelLen = None,
    gpu_memory: flags.GpuMemory = None,
) -> None:
    """Show a model's routing, formats and memory, without reading or downloading its weights."""
    flags.check(device, dtype, quantize, gpu_memory=gpu_memory)
    flags.check_sources(model, revision, adapter)
    flags.import_libraries("loading")
    from moefuse.checkpoints import Checkpoint
    from moefuse.loading import Options, inspect_checkpoint
    from moefuse.runtime.requests import Limits

    limits = Limits(max_model_len)
    options = Options(
        device=device, dtype=dtype, quantize=quantize, gpu_memory=gpu_memory, limits=limits
    )
    report = inspect_checkpoint(Checkpoint(model, revision, adapter=adapter), options)
    if as_json:
        print(json.dumps(report))
        return
    for label, text in _summary(report):
        print(f"{label:<12}{printable(text)}")
    print()
    rows = [("Module", "Layers", "Shape", "Memory", "Format"), *_rows(report["modules"])]
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    for name, layers, shape, size, format in rows:
        print(
            f"{name:<{widths[0]}}  {layers:<{widths[1]}}  {shape:>{widths[2]}}  "
            f"{size:>{widths[3]}}  {format}"
        )


def _summary(report: Record) -> Iterator[tuple[str, str]]:
    yield "Model", f"{report['model']} ({report['model_type']})"
    estimate = "; a config alone, so formats and sizes are estimates" * report["config_alone"]
    yield "Checkpoint", (report["quantization"] or "unquantized") + estimate
    if report["adapter"]:
        yield "Adapter", f"{report['adapter']} (LoRA)"
    if moe := report["moe"]:
        layers = f"{moe['layers']} layer{'s' * (moe['layers'] > 1)}"
        sizes = f"hidden {moe['hidden']}, width {moe['width']}"
        yield "Experts", f"{moe['experts']} in {layers}; {sizes}; {_activation(moe)}"
        yield "Routing", _routing(moe["routing"]) if moe["routing"] else "the model's own router"
    active = report["active_parameters"]
    yield "Parameters", f"{report['parameters']:,}" + (f"; {active:,} active" if active else "")
    size, free = format_bytes(report["bytes"]), format_bytes(report["free_bytes"])
    yield "Memory", f"about {size} for the weights, of {free} that is available"
    if placed := report["placement"]:
        yield "Placement", _placement(placed)
    if (served := report["serving_placement"]) and served != placed:
        yield "Serve, chat", _placement(served)
    if cache := report["cache"]:
        yield "Cache", _cache(cache)
        yield "Context", _context(cache["context"], report["max_context"])
    yield "Backend", f"{report['backend']}, on {report['device']} in {report['dtype']}"


def _placement(placed: Record) -> str:
    from moefuse.loading.placement import Placement

    return Placement(**placed).describe()


def _cache(cache: Record) -> str:
    parts = {"for each token": cache["token_bytes"]}
    for window in cache["windows"]:
        parts[f"for each of the last {window['tokens']:,} tokens"] = window["token_bytes"]
    parts["of state for each sequence"] = cache["state_bytes"]
    return "; ".join(f"{format_bytes(size)} {what}" for what, size in parts.items() if size)


def _context(fits: int, longest: int | None) -> str:
    if not fits:
        return "none, as the weights leave no room"
    if fits == longest:
        return f"all of the model's {fits:,} tokens fit"
    return f"{fits:,} tokens fit" + (f", of the model's {longest:,}" if longest else "")


def _activation(moe: Record) -> str:
    activation = moe["activation"]
    notes = {
        activation["kind"]: True,
        f"clamped at {activation['limit']}": activation["limit"] is not None,
        "no gate": not moe["gated"],
        "with biases": moe["biases"],
    }
    return ", ".join(note for note, applies in notes.items() if applies)


def _routing(routing: Record) -> str:
    groups, kept = routing["groups"], routing["top_groups"]
    notes = {
        f"top {routing['top_k']} by {routing['scoring']}": True,
        "with a selection bias": routing["selection_bias"],
        f"from the best {kept} of {groups} groups": kept is not None and kept < groups,
        "renormalized": routing["renormalize"],
        f"times {routing['routed_scale']}": routing["routed_scale"] != 1,
    }
    return ", ".join(note for note, applies in notes.items() if applies)


def _rows(modules: list[Record]) -> Iterator[tuple[str, str, str, str, str]]:
    """One for each module that is stored alike in several layers."""
    alike = defaultdict(list)
    for module in modules:
        in_layer = re.fullmatch(r".*?\.(\d+)\.(.*)", module["name"])
        layer, name = (int(in_layer[1]), in_layer[2]) if in_layer else (None, module["name"])
        count = [len(module["experts"])] if "experts" in module else []
        shape = " x ".join(map(str, count + module["shape"]))
        alike[name, shape, module["format"]].append((layer, module["bytes"]))
    for (name, shape, format), members in alike.items():
        layers = _ranges([layer for layer, _ in members if layer is not None])
        yield name, layers, shape, format_bytes(sum(size for _, size in members)), format


def _ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(shown) if len(shown) <= 4 else f"{shown[0]},{shown[1]},...,{shown[-1]}"
