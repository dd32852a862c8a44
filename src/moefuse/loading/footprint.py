"""Refuses a model whose weights cannot fit, before any is fetched or allocated."""

import math
import warnings
from collections.abc import Sequence

import torch

from moefuse import formats
from moefuse.checkpoints import Checkpoint, CheckpointError
from moefuse.hf import internals
from moefuse.loading.cuts import Plan
from moefuse.loading.inspection import Record, Survey
from moefuse.loading.options import Options
from moefuse.loading.outline import Outline
from moefuse.runtime import memory


def check_weights_fit(
    checkpoint: Checkpoint, outline: Outline, options: Options, random_weights: bool
) -> None:
    device, ranks = options.device, options.shard.ranks
    dtype = options.dtype_for(outline.config.dtype)
    # Describing every matrix takes a while, and on the hub a request for each file.
    values = sum(each.numel() for each in outline.skeleton.state_dict().values())
    if not outline.host_tables and memory.seems_to_fit(values * dtype.itemsize, device, ranks):
        return
    try:
        survey = Survey(outline, options, None if random_weights else checkpoint, at_least=True)
    except MemoryError:  # safetensors maps a whole file to check it, which `ulimit -v` may forbid
        largest = max(file.stat().st_size for file in checkpoint.folder.glob("*.safetensors"))
        if short := memory.shortage(largest, torch.device("cpu")):
            problem = short.describe(f"opening {checkpoint.name}")
            raise memory.NotEnoughMemory(f"{problem}; raise that limit") from None
        raise
    try:
        tables = sum(record["bytes"] for record in survey.host_tables())
        needed = least_bytes(survey, outline, options) + tables * (device.type == "cpu")
        short = memory.shortage(needed, device, ranks)
    except CheckpointError:
        survey.refuse_as_loading_would()  # which says more about what is wrong
        raise
    if short is not None:
        survey.refuse_as_loading_would()  # the sizes in config.json may be what is wrong
        raise _refusal(short, checkpoint, options)
    if tables and (short := memory.shortage(tables, torch.device("cpu"), ranks)):
        problem = short.describe(f"the n-gram table of {checkpoint.name}")
        raise memory.NotEnoughMemory(f"{problem}; free some memory, or take a smaller model")


def least_bytes(survey: Survey, outline: Outline, options: Options) -> int:
    """What this rank holds once loaded, without padding or host tables."""
    records = list(survey.modules())
    shares = [1.0] * len(records)
    if options.shard.ranks > 1:
        shares = _own_shares(records, outline, options)
    own = (record["bytes"] * share for record, share in zip(records, shares, strict=True))
    return survey.small_bytes() + int(sum(own))


def _own_shares(records: Sequence[Record], outline: Outline, options: Options) -> list[float]:
    def unit_of(name: str) -> int:
        chosen = by_name[name]
        return formats.column_unit(
            (record["group_size"] for record in chosen), chosen[0]["shape"][1]
        )

    by_name: dict[str, list[Record]] = {}
    for record in records:
        by_name.setdefault(record["name"], []).append(record)
    with warnings.catch_warnings(action="ignore"):  # the loader's own plan gives them
        plan = Plan(outline, options.shard, unit_of)
    plan.cut_head(outline.head, outline.skeleton.get_output_embeddings().out_features)

    def share(record: Record) -> float:
        name, shape = record["name"], record["shape"]
        if "experts" not in record:
            own_shape = plan.cuts[name].shard_range.of(shape) if name in plan.cuts else shape
            return math.prod(own_shape) / math.prod(shape)
        layer = name.rpartition(".")[0]
        count, _, width = internals.expert_sizes(outline.large[layer])
        shard = plan.shard_of_experts(layer)
        if shard.by_expert:
            own = range(count)[shard.cut(count)]
            return sum(expert in own for expert in record["experts"]) / len(record["experts"])
        return len(range(width)[shard.cut(width, unit_of(f"{layer}.down_proj"))]) / width

    return list(map(share, records))


def _refusal(short: memory.Shortage, checkpoint: Checkpoint, options: Options) -> MemoryError:
    ways = []
    if checkpoint.quantization is None and not (options.quantize or "").startswith("int4"):
        ways.append("quantize it as it loads (--quantize int4)")
    if options.device.type == "cuda":
        ways += [
            "split it among more GPUs (--tensor-parallel-size)",
            "run it on the CPU (--device cpu)",
        ]
    else:
        ways.append("split it among more machines (torchrun, with --tensor-parallel-size)")
    advice = f"free some memory, {', '.join(ways)}, or take a smaller model"
    return memory.NotEnoughMemory(f"{short.describe(checkpoint.name)}; {advice}")
