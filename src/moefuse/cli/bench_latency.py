"""`moefuse bench latency`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from moefuse import progress
from moefuse.cli import flags
from moefuse.cli.bench_output import Json, Output, Plot, parse_counts
from moefuse.cli.loading import Loading, loads_a_model

_COLUMNS = "{:<24}{:>10}{:>10}{:>10}{:>10}{:>10}{:>7}"
_REPORTED = ("model", "quantize", "tensor_parallel_size", "expert_parallel", "batch_invariant")
_LINES = (
    ("whole answer (s)", "seconds", "floor_seconds", 1),
    ("first token (ms)", "first_token_seconds", "first_token_floor_seconds", 1e3),
    ("per output token (ms)", "output_token_seconds", "output_token_floor_seconds", 1e3),
)


@loads_a_model
def latency(
    loading: Loading,
    input_len: Annotated[str, Option(help="Tokens in the prompt.")] = "128",
    output_len: Annotated[str, Option(help="Tokens in the answer.")] = "128",
    num_iters: Annotated[int, Option(min=1, help="Timed runs.")] = 5,
    num_iters_warmup: Annotated[int, Option(min=0, help="Runs before those.")] = 1,
    load_format: flags.LoadFormat = flags.Weights.auto,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Time whole answers to random prompts, one at a time, beside the machine's floor.

    --input-len and --output-len take lists with commas, which are read in pairs.
    """
    output = Output(as_json, plot)
    pairs = _pair(parse_counts("--input-len", input_len), parse_counts("--output-len", output_len))
    longest = max(map(sum, pairs))
    _check_length(longest, loading.max_model_len)
    rank = loading.start_ranks()
    flags.import_libraries("loading", "hf.planning", "bench.latency")
    from moefuse.bench.latency import measure_latency
    from moefuse.bench.machine import measure_machine
    from moefuse.hf.planning import lone_engine
    from moefuse.loading import load_checkpoint
    from moefuse.runtime.memory import limited

    checkpoint, options = loading.open()
    _check_length(longest, loading.token_limit(checkpoint))
    with progress.stage("Measuring the machine"), limited(options.device, options.gpu_memory):
        machine = measure_machine(options.device)
    output.show_machine(machine)
    is_random = load_format == "dummy"
    loaded = load_checkpoint(checkpoint, options.needing(longest), random_weights=is_random)
    engine = lone_engine(loaded, longest, longest)
    for pair in pairs:
        with progress.stage("Timing"):
            row = measure_latency(
                loaded, engine, pair, machine, warm_ups=num_iters_warmup, runs=num_iters
            )
        output.rows.append(row)
        output.show(format_latency(row))
    settings = {name: getattr(loading, name) for name in _REPORTED}
    output.finish(machine, **settings, load_format=load_format)
    if plot is not None and rank == 0:
        with progress.stage("Drawing"):
            from moefuse.bench.plots import plot_latency

            plot_latency(output.rows, f"{Path(loading.model).name} on {machine.name}", plot)


def _check_length(tokens: int, limit: int | None) -> None:
    if limit is not None and tokens > limit:
        raise ValueError(f"{tokens} tokens are more than {limit}; raise --max-model-len")


def _pair(inputs: list[int], outputs: list[int]) -> list[tuple[int, int]]:
    count = max(len(inputs), len(outputs))
    if {len(inputs), len(outputs)} - {1, count}:
        raise ValueError("--input-len and --output-len must list equally many lengths, or one")
    return [(inputs[at % len(inputs)], outputs[at % len(outputs)]) for at in range(count)]


def format_latency(row: dict[str, Any]) -> str:
    lines = [
        f"\n{row['input_len']} tokens in, {row['output_len']} out, on {row['backend']}",
        _COLUMNS.format("", "median", "p10", "p90", "p99", "floor", "share"),
    ]
    for label, key, floor_key, unit in _LINES:
        if (times := row[key]) is not None:
            values = *(times[name] for name in ("p50", "p10", "p90", "p99")), row[floor_key]
            cells = (f"{value * unit:.3f}" for value in values)
            lines.append(_COLUMNS.format(label, *cells, f"{row[floor_key] / times['p50']:.0%}"))
    rates = {
        "first token": row["first_token_miss_rate"],
        "output tokens": row["output_token_miss_rate"],
    }
    if shown := [f"{rate:.0%} for the {name}" for name, rate in rates.items() if rate is not None]:
        lines.append(f"Experts that missed the GPU's cache: {', '.join(shown)}")
    return "\n".join(lines)
