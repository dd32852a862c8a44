"""A row of results: every contender's time and error in one cell. Needs no torch."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# The keys of `_CELL`, "floor" in microseconds, and "us" and "error" by contender.
Row = dict[str, Any]

OURS = "moefuse"
OURS_IN_8_BITS = "moefuse_8_bits"  # at every token count, and not only where that is faster
OURS_IN_16_BITS = "moefuse_16_bits"
ALL_OURS = OURS_IN_16_BITS, OURS_IN_8_BITS, OURS
ROUTING = "routing"  # the "weights" of a row that times routing alone
ACTIVATIONS = {"fp8": "fp8", "fp8-channel": "fp8", "int4-int8": "int8"}  # by a row's "weights"

# Shown, but never the fastest peer: the last two change the weights.
_ASIDE = *ALL_OURS, "humming_indexed_rounded", "humming_grouped_rounded"
_CELL = "card", "weights", "skew", "shape", "tokens"
_ALIASES = {"candidate": OURS}
_LABELS = {
    "marlin": "Marlin",
    "humming_indexed": "Humming, indexed",
    "humming_grouped": "Humming, grouped",
    "humming_indexed_rounded": "Humming, indexed, rounded scales",
    "humming_grouped_rounded": "Humming, grouped, rounded scales",
    "deep_gemm": "DeepGEMM",
    OURS_IN_8_BITS: "moefuse, always 8 bits",
    OURS_IN_16_BITS: "moefuse, always 16 bits",
    "vllm_triton_bf16": "vLLM Triton",
    "vllm_triton_fp8": "vLLM Triton",
    "cutlass_bf16": "CUTLASS",
    "vllm_grouped_topk": "vLLM fused",
    "pytorch": "plain PyTorch",
}


def largest_error(weights: str) -> float:
    """Relative, of the worst token. Rounding gives about 0.006, 0.03 in int8, and 0.06 in FP8."""
    return {"fp8": 0.12, "int8": 0.08}.get(ACTIVATIONS.get(weights, ""), 0.02)


def label(contender: str) -> str:
    return _LABELS.get(contender, contender)


def contenders(rows: Iterable[Row]) -> list[str]:
    """In order of appearance, but with ours last."""
    names = dict.fromkeys(name for row in rows for name in row["us"])
    return sorted(names, key=lambda name: name == OURS)


def correct_times(row: Row) -> dict[str, float]:
    limit = largest_error(row["weights"])
    return {name: time for name, time in row["us"].items() if row["error"][name] < limit}


def speedup(row: Row, peer: str | None = None, ours: str = OURS) -> float | None:
    """A peer's time over ours, by default the fastest peer's. Wrong results have no time."""
    times = correct_times(row)
    rivals = (time for name, time in times.items() if name not in _ASIDE)
    theirs = times.get(peer) if peer else min(rivals, default=None)
    return theirs / times[ours] if ours in times and theirs else None


def read(paths: Iterable[Path]) -> list[Row]:
    """One row for each cell. Repeated runs give their median time and their worst error."""
    runs: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
    for path in paths:
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if not line.strip():
                continue
            try:
                row = _parse(line)
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"{path}:{number} is not a row of results: {error!r}") from None
            runs[tuple(row[key] for key in _CELL)].append(row)
    return [_merge(repeats) for repeats in runs.values()]


def _parse(line: str) -> Row:
    given = json.loads(line)
    row = {key: given[key] for key in (*_CELL, "floor")} | {"us": {}, "error": {}}
    for name in given["us"]:
        known, error = _ALIASES.get(name, name), given["error"][name]
        row["us"][known] = float(given["us"][name])
        row["error"][known] = math.inf if math.isnan(error) else error  # max() can lose a NaN
    return row


def _merge(repeats: list[Row]) -> Row:
    def values(key: str, name: str) -> list[float]:
        return [row[key][name] for row in repeats if name in row[key]]

    names = contenders(repeats)
    return repeats[0] | {
        "floor": statistics.median(row["floor"] for row in repeats),
        "us": {name: statistics.median(values("us", name)) for name in names},
        "error": {name: max(values("error", name)) for name in names},
    }
