"""`moefuse bench latency`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from moefuse.cli import flags, ranks
from moefuse.cli.bench_output import Json, Output, Plot, parse_counts
from moefuse.spec import check_choice

_COLUMNS = "{:<24}{:>10}{:>10}{:>10}{:>10}{:>10}{:>7}"
_LINES = (
    ("whole answer (s)", "seconds", "floor_seconds", 1),
    ("first token (ms)", "first_token_seconds", "first_token_floor_seconds", 1e3),
    ("per output token (ms)", "output_token_seconds", "output_token_floor_seconds", 1e3),
)


def latency(
    model: flags.Model,
    input_len: Annotated[str, Option(help="Tokens in the prompt.")] = "128",
    output_len: Annotated[str, Option(help="Tokens in the answer.")] = "128",
    num_iters: Annotated[int, Option(min=1, help="Timed runs.")] = 5,
    num_iters_warmup: Annotated[int, Option(min=0, help="Runs before those.")] = 1,
    load_format: Annotated[
        str, Option(help="auto, or dummy for random weights from the config alone.")
    ] = "auto",
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    quantize: flags.Quantize = None,
    activation_dtype: flags.ActivationDtype = None,
    revision: flags.Revision = None,
    max_model_len: flags.MaxModelLen = None,
    threads: flags.Threads = None,
    tensor_parallel_size: flags.TensorParallelSize = 1,
    expert_parallel: flags.ExpertParallel = False,
    as_json: Json = False,
    plot: Plot = None,
) -> None:
    """Time whole answers to random prompts, one at a time, beside the machine's floor.

    --input-len and --output-len take lists with commas, which are read in pairs.
    """
    output = Output(as_json, plot)
    check_choice("--load-format", load_format, ("auto", "dummy"))
    pairs = _pair(parse_counts("--input-len", input_len), parse_counts("--output-len", output_len))
    rank = ranks.start(tensor_parallel_size, device)
    from moefuse import engines
    from moefuse.bench.latency import measure_latency
    from moefuse.bench.machine import measure_machine
    from moefuse.checkpoints import Checkpoint

    target = flags.use_device(device, threads, tensor_parallel_size)
    options = engines.Options(
        device=target,
        dtype=dtype,
        quantize=quantize,
        activation_dtype=activation_dtype,
        tensor_parallel_size=tensor_parallel_size,
        expert_parallel=expert_parallel,
    )
    checkpoint = Checkpoint(model, revision)
    longest, limit = max(map(sum, pairs)), flags.token_limit(checkpoint.config, max_model_len)
    if limit is not None and longest > limit:
        raise ValueError(f"{longest} tokens are more than {limit}; raise --max-model-len")
    machine = measure_machine(target)
    output.show_machine(machine)
    loaded = engines.load_checkpoint(checkpoint, options, random_weights=load_format == "dummy")
    for pair in pairs:
        row = measure_latency(loaded, pair, machine, warm_ups=num_iters_warmup, runs=num_iters)
        output.rows.append(row)
        output.show(format_latency(row))
    split = {"tensor_parallel_size": tensor_parallel_size, "expert_parallel": expert_parallel}
    output.finish(machine, model=model, quantize=quantize, load_format=load_format, **split)
    if plot is not None and rank == 0:
        from moefuse.bench.plots import plot_latency

        plot_latency(output.rows, f"{Path(model).name} on {machine.name}", plot)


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
    return "\n".join(lines)
