"""The constants that specialize a kernel, and the pure function that picks a product's tiles."""

import math
from dataclasses import dataclass

from moefuse.backends.gpu.layout import BLOCK_COLUMNS, STRIP_ROWS, Geometry

# From forcing each choice on an H100, on the layers of Qwen3-30B, DeepSeek-V3 and Granite.
# Without a sort a layer was 11 to 55% faster at half this load, and up to 33% slower at twice it.
_UNSORTED_LOAD = 0.5
# The small sort saved up to 4 µs below this, drew level at 2048, and lost up to 4 µs at 4096.
_SMALL_SORT_SLOTS = 1024
# The fewest blocks in a split. At 1 token, 2, 4 and 16 were up to 13%, 7% and 6% slower.
_SPLIT_BLOCKS = 8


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
    is_small: bool  # whether the depth might be split, and so the results are few


def plan_sort(slots: int, experts: int) -> tuple[int, int] | None:
    """The slots that a program reads at once, and its warps. None gives each slot its own tile."""
    if slots <= _UNSORTED_LOAD * experts:
        return None
    return (512, 4) if slots <= _SMALL_SORT_SLOTS else (4096, 16)


def plan_product(
    sizes: Geometry, slots: int, experts: int, target: Target, *, may_split: bool
) -> Plan:
    """Measured on an H100, forcing each choice on Mixtral's and Qwen3-30B's int4 layers."""
    load = slots / experts
    # Twice the mean load holds nearly every expert's tokens in one tile. From 1 token to 4096, the
    # best size was never more than 1% faster than this one.
    tokens = next((size for size in (16, 32, 64) if 2 * load <= size), 64 if load <= 64 else 128)
    # One strip was up to 23% slower and never faster. A whole block's depth was 25 to 75% slower.
    rows, depth = 2 * STRIP_ROWS, BLOCK_COLUMNS // 2
    stage_bytes = rows // STRIP_ROWS * sizes.block_bytes * depth // BLOCK_COLUMNS
    stages = min(4, target.shared_bytes // (stage_bytes + 2 * tokens * depth + 1024))

    splits, is_small = 1, may_split and tokens <= 32
    if is_small:  # it halved Mixtral's time at 1 token
        busy_experts = experts * (1 - (1 - 1 / experts) ** slots)
        programs = sizes.strips * STRIP_ROWS / rows * max(busy_experts, slots / tokens)
        most = sizes.blocks // _SPLIT_BLOCKS
        splits = max(1, min(int(6 * target.multiprocessors / programs), most))
    return Plan(
        tiles=Tiles(rows, tokens, depth, stages),
        token_tiles=min(slots, math.ceil(slots / tokens) + experts - 1),
        band=8 if load >= 2 * tokens else 1,  # its gain was within the noise of 5%
        splits=splits,
        is_small=is_small,
    )
