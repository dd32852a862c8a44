"""Finds room for a model's weights or refuses it, before any is fetched or allocated."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from moefuse import formats
from moefuse.checkpoints import Checkpoint, CheckpointError
from moefuse.hf import internals
from moefuse.loading import placement
from moefuse.loading.cuts import Plan
from moefuse.loading.inspection import Record, Survey
from moefuse.loading.options import Options
from moefuse.loading.outline import Outline
from moefuse.loading.placement import Placement
from moefuse.runtime import memory

_PADDING = 1.05  # which a way out must leave room for
_MACHINE_COUNTS = (2, 3, 4, 6, 8, 12, 16)


def place_weights(
    checkpoint: Checkpoint, outline: Outline, options: Options, random_weights: bool
) -> Placement | None:
    """None if all of them go to the model's device."""
    device, ranks = options.device, options.shard.ranks
    dtype = options.dtype_for(outline.config.dtype)
    # Describing every matrix takes a while, and on the hub a request for each file.
    values = sum(each.numel() for each in outline.skeleton.state_dict().values())
    most = values * dtype.itemsize
    is_plain = not outline.host_tables and not placement.would_offload(most, outline, options)
    if is_plain and memory.seems_to_fit(most, device, ranks):
        return None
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
        needs = placement.needs_to_offload(list(survey.modules()), needed, outline, options)
    except CheckpointError:
        survey.refuse_as_loading_would()  # which says more about what is wrong
        raise
    placed, obstacle = (None, "") if needs is None else placement.find(needs, tables, options)
    if placed is not None:
        return placed
    if short is not None:
        if ranks > 1 and device.type == "cuda":
            obstacle = "experts can stay in host memory only with a single rank"
        survey.refuse_as_loading_would()  # the sizes in config.json may be what is wrong
        ways = _WaysOut(survey, outline, options, short).that_fit(checkpoint.quantization is None)
        advice = ", ".join(["free some memory", *ways, "or take a smaller model"])
        raise memory.NotEnoughMemory(
            "; ".join(filter(None, [short.describe(checkpoint.name), obstacle, advice]))
        )
    if needs is not None:  # the weights fit, but little else
        problem = (
            f"{checkpoint.name} leaves the GPU too little for a context and a step; {obstacle}"
        )
        if options.serves:
            raise memory.NotEnoughMemory(f"{problem}; free some memory, or take a smaller model")
        warnings.warn(problem, stacklevel=2)
    if tables and (short := memory.shortage(tables, torch.device("cpu"), ranks)):
        problem = short.describe(f"the n-gram table of {checkpoint.name}")
        raise memory.NotEnoughMemory(f"{problem}; free some memory, or take a smaller model")
    return None


def least_bytes(survey: Survey, outline: Outline, options: Options) -> int:
    """What this rank holds once loaded, without padding or host tables."""
    records = list(survey.modules())
    shares = [1.0] * len(records)
    if options.shard.ranks > 1:
        shares = _own_shares(records, outline, options)
    own = (record["bytes"] * share for record, share in zip(records, shares, strict=True))
    adapter = outline.adapter_values() * options.dtype_for(outline.config.dtype).itemsize
    return survey.small_bytes() + int(sum(own)) + adapter // options.shard.ranks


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


class _WaysOut:
    """Other options under which the model would load and answer, each with its own estimate."""

    def __init__(
        self, survey: Survey, outline: Outline, options: Options, short: memory.Shortage
    ) -> None:
        self._survey, self._outline, self._options = survey, outline, options
        self._free = short.pool.free // short.ranks

    def that_fit(self, may_quantize: bool) -> Iterator[str]:
        """Quantizing is named beside another way only if that needs it."""
        options, schemes = self._options, ["int8", "int4"] * may_quantize
        for scheme in schemes:
            here = options.device, options.shard.ranks, self._free
            if self._fits(scheme, *here) or self._fits_offloaded(scheme):
                yield f"quantize it as it loads (--quantize {scheme})"
                break
        for places in self._more_ranks(), self._host():
            fitting = (
                f"{way} ({flags}{f' --quantize {scheme}' * (scheme != options.quantize)})"
                for way, flags, device, ranks, free in places
                for scheme in [options.quantize, *schemes]
                if self._fits(scheme, device, ranks, free)
            )
            yield from itertools.islice(fitting, 1)

    def _more_ranks(self) -> Iterator[tuple[str, str, torch.device, int, int]]:
        """A way, its flags, and each rank's device, their count and each one's free bytes."""
        device, ranks = self._options.device, self._options.shard.ranks
        gpus = torch.cuda.device_count() if device.type == "cuda" else 0
        if ranks == 1:  # else the other cards are this job's own, and filling up
            for count in range(2, gpus + 1):
                free = min(memory.free_on(torch.device("cuda", index)) for index in range(count))
                flag = f"--tensor-parallel-size {count}"
                yield f"split it among {count} GPUs", flag, device, count, free
        like = "GPUs like this one" if gpus else "machines like this one"
        for count in _MACHINE_COUNTS:
            if count > max(ranks, gpus):
                flag = f"torchrun, with --tensor-parallel-size {count}"
                yield f"split it among {count} {like}", flag, device, count, self._free

    def _host(self) -> Iterator[tuple[str, str, torch.device, int, int]]:
        if self._options.device.type == "cuda" and self._options.shard.ranks == 1:
            cpu = torch.device("cpu")
            yield "run it on the CPU", "--device cpu", cpu, 1, memory.free_on(cpu)

    def _fits_offloaded(self, quantize: str) -> bool:
        options = self._options.supposing(quantize, self._options.device, self._options.shard)
        survey = self._survey.at_most(options)
        weights = least_bytes(survey, self._outline, options)
        needs = placement.needs_to_offload(list(survey.modules()), weights, self._outline, options)
        tables = sum(each["bytes"] for each in survey.host_tables())
        return needs is not None and placement.find(needs, tables, options)[0] is not None

    def _fits(self, quantize: str | None, device: torch.device, ranks: int, free: int) -> bool:
        shard = replace(self._options.shard, rank=0, ranks=ranks)  # which gets the larger pieces
        options = self._options.supposing(quantize, device, shard)
        survey = self._survey.at_most(options)
        tables = sum(each["bytes"] for each in survey.host_tables()) * (device.type == "cpu")
        needed = least_bytes(survey, self._outline, options) + tables
        return needed * _PADDING + placement.WORKING_BYTES <= free
