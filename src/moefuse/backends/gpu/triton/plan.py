"""The constants that specialize a kernel, and the pure function that picks a product's tiles."""

import math
from dataclasses import dataclass

from moefuse.backends.gpu.layout import BLOCK_COLUMNS, STRIP_ROWS, Geometry


@dataclass(frozen=True)
class Target:
    """The device that the kernels are compiled for."""

    architecture: int  # 80 for sm_80; 0 for the interpreter, which takes no inline assembly
    multiprocessors: int
    shared_bytes: int  # the most that one program may use


@dataclass(frozen=True)
class Tiles:
    """One program multiplies `rows` of a weight by `tokens`, `depth` columns at a time."""

    rows: int
    tokens: int
    depth: int
    stages: int


@dataclass(frozen=True)
class Plan:
    tiles: Tiles
    token_tiles: int  # an upper bound: the counts stay on the device
    band: int  # token tiles that run side by side, to share a weight through the L2 cache
    splits: int  # programs that share one tile's depth


def plan_product(
    sizes: Geometry, slots: int, experts: int, target: Target, *, may_split: bool
) -> Plan:
    """The thresholds are reasoned, not swept; docs/performance.md has their result on Hopper."""
    load = slots / experts
    # Twice the mean load holds nearly every expert's tokens in one tile.
    tokens = next((size for size in (16, 32, 64) if 2 * load <= size), 64 if load <= 64 else 128)
    busy_experts = experts * (1 - (1 - 1 / experts) ** slots)
    strip_programs = sizes.strips * max(busy_experts, slots / tokens)
    # Taller tiles halve the reads of the activations, once there are enough to fill the device.
    rows = 2 * STRIP_ROWS if strip_programs >= 4 * target.multiprocessors else STRIP_ROWS
    narrow_codes = sizes.code_bytes < STRIP_ROWS * BLOCK_COLUMNS
    depth = BLOCK_COLUMNS if tokens <= 32 and narrow_codes else BLOCK_COLUMNS // 2
    stage_bytes = rows // STRIP_ROWS * sizes.block_bytes * depth // BLOCK_COLUMNS
    stages = min(4, target.shared_bytes // (stage_bytes + 2 * tokens * depth + 1024))

    splits = 1
    if may_split and tokens <= 32:
        programs = strip_programs * STRIP_ROWS / rows
        # Below 8 blocks, filling a program's pipeline costs more than the split saves.
        splits = max(1, min(int(6 * target.multiprocessors / programs), sizes.blocks // 8))
    return Plan(
        tiles=Tiles(rows, tokens, depth, stages),
        token_tiles=min(slots, math.ceil(slots / tokens) + experts - 1),
        band=8 if load >= 2 * tokens else 1,
        splits=splits,
    )
