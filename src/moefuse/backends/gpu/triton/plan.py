"""The constants that specialize a kernel, and the pure function that picks a GEMM's tiles."""

import math
from dataclasses import dataclass

from moefuse.backends.gpu.layout import BLOCK_COLUMNS, TILE_M, Geometry

# Thresholds come from forcing each choice on an H100, on the layers of docs/performance.md.
# Up to this load few experts get two slots, so a sort would cost more than it saves.
_UNSORTED_LOAD = 0.5
_SMALL_SORT_SLOTS = 1024
# The fewest blocks in one part of a split-K GEMM.
_SPLIT_BLOCKS = 8


@dataclass(frozen=True)
class Target:
    """The device that the kernels are compiled for."""

    architecture: int  # 80 for sm_80; 0 for the interpreter, which takes no inline assembly
    multiprocessors: int
    shared_bytes: int  # the most that one program may use


@dataclass(frozen=True)
class Tiles:
    """One program multiplies `m` rows of a weight by `n` tokens, `k` columns at a time."""

    m: int
    n: int
    k: int
    stages: int
    warps: int


@dataclass(frozen=True)
class Plan:
    tiles: Tiles
    n_tiles: int  # an upper bound: the counts stay on the device
    raster_group: int  # N tiles that run side by side, to share a weight through the L2 cache
    splits: int  # split-K: programs that share one tile
    is_small: bool  # whether K might be split, and so the results are few


def plan_sort(slots: int, experts: int) -> tuple[int, int] | None:
    """The slots that a program reads at once, and its warps. None gives each slot its own tile."""
    if slots <= _UNSORTED_LOAD * experts:
        return None
    return (512, 4) if slots <= _SMALL_SORT_SLOTS else (4096, 16)


def plan_gemm(
    sizes: Geometry, slots: int, experts: int, target: Target, *, may_split: bool, quantizes: bool
) -> Plan:
    load = slots / experts
    # Twice the mean load holds nearly every expert's tokens in one tile.
    tokens = next((size for size in (16, 32, 64) if 2 * load <= size), 64 if load <= 64 else 128)
    rows, tile_k, input_bytes = 2 * TILE_M, BLOCK_COLUMNS // 2, 2
    if quantizes:
        # A program makes whole groups of hidden values, and keeps a second set of sums.
        rows, tile_k, input_bytes, tokens = rows * sizes.parts, BLOCK_COLUMNS, 1, min(tokens, 64)
    stage_bytes = rows // TILE_M * sizes.block_bytes * tile_k // BLOCK_COLUMNS
    if quantizes and sizes.code_bytes < TILE_M * BLOCK_COLUMNS:
        stage_bytes *= 2  # as compiled, a stage of 4-bit codes then takes twice their size
    stages = min(4, target.shared_bytes // (stage_bytes + input_bytes * tokens * tile_k + 1024))

    splits, is_small = 1, may_split and tokens <= 32
    if is_small:  # too few programs to fill the device
        busy_experts = experts * (1 - (1 - 1 / experts) ** slots)
        programs = sizes.m_tiles * TILE_M / rows * max(busy_experts, slots / tokens)
        most = sizes.blocks // _SPLIT_BLOCKS
        splits = max(1, min(int(6 * target.multiprocessors / programs), most))
    return Plan(
        tiles=Tiles(rows, tokens, tile_k, stages, warps=rows // 32),
        n_tiles=min(slots, math.ceil(slots / tokens) + experts - 1),
        raster_group=8 if load >= 2 * tokens else 1,
        splits=splits,
        is_small=is_small,
    )
