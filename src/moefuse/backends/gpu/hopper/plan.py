"""Pure functions from a layer's sizes and a token count to grids, tiles and shared memory.

Thresholds come from timing the five layers of docs/performance.md with one choice forced at a time.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from moefuse.backends.gpu.layout import BLOCK_COLUMNS, TILE_M, geometry
from moefuse.backends.interface import Layout

# These mirror constants in device/.
TILE_N_SIZES = (8, 16, 32, 40, 48, 56, 64, 72, 80, 96, 112, 128, 136, 144, 152, 160)
SMALL_BATCH_TOKENS, SMALL_BATCH_WARPS = 8, 16
PIPELINE_BYTES = 19456
QUANTIZED_TOKEN_BYTES = BLOCK_COLUMNS + 4  # in a K tile, with its scale
MAX_FUSED_TOP_K = 32  # a lane for each choice
_CONSUMERS, _MAX_STAGES, _MAX_CLUSTER = 4, 8, 8
_REGISTER_TILE_N, _SHARED_TILE_N, _MAX_TILE_N = 128, 136, 160

# The small-batch GEMM starts 3 to 6 µs sooner, but deals its work out in advance, so beyond about
# this many weights the grouped GEMM is ahead.
_SMALL_BATCH_WEIGHTS = 4e8
# With 8-bit activations it is ahead up to this many weights times tokens, and this many tokens.
_QUANTIZING_WEIGHTS, _QUANTIZING_TOKENS = 7e8, 4
# About what memory delivers while routing runs.
_WARM_BYTES = 8 << 20
# Evicting 16-bit weights from the L2 cache first pays only while the activations then fit in it.
_CACHED_ACTIVATION_BYTES = 16 << 20
# Discarding the slots' results takes about 1 µs. It pays if there are enough, if most are still in
# that cache, and if so many weights pass through it that they would be written out.
_DISCARDED_BYTES, _EVICTING_BYTES = range(4 << 20, 64 << 20), 128 << 20
# Drawing a work item takes about 1 µs, which an item of this many stages hides.
_ITEM_STAGES = 8
# A dense layer's N tiles shrink until its items pass this share of a wave.
_DENSE_WAVES = 1 / 2


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most that one CTA may use


class Launch(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def scaling_of(layout: Layout) -> str:
    if layout.format.group_size is None:
        return "rows"
    return "blocks" if layout.block_scales else "groups"


@dataclass(frozen=True)
class Shape:
    """A weight in the kernels' terms: M tiles of 64 rows, cut into K tiles of `tile_k` columns."""

    rows: int
    parts: int
    m_tiles: int
    k_tiles: int
    tile_k: int
    k_tile_bytes: int
    expert_bytes: int
    has_row_scales: bool
    from_shared: bool  # whether the tensor cores can read it as it is
    batch_invariant: bool  # then each sum is one warpgroup's, in the grouped GEMM
    quantizes: bool  # its input, to 8 bits
    element: str
    scaling: str  # what a scale covers; see Scaling in device/gemm.cuh

    @property
    def hidden_value_bytes(self) -> int:
        """Between the two small-batch GEMMs."""
        return 4 if self.quantizes else 2

    @staticmethod
    def of(layout: Layout, input_type: str) -> "Shape":
        sizes = geometry(layout)
        halves = 2 if layout.format.bits == 16 else 1
        tile_k, k_tile_bytes = BLOCK_COLUMNS // halves, sizes.block_bytes // halves
        k_tiles = sizes.blocks * halves
        return Shape(
            layout.rows,
            layout.parts,
            sizes.m_tiles,
            k_tiles,
            tile_k,
            k_tile_bytes,
            sizes.expert_bytes,
            layout.format.has_global_scale,
            layout.format.element == input_type,
            layout.batch_invariant,
            layout.activations.is_quantized,
            layout.format.element,
            scaling_of(layout),
        )


def _busy_experts(tokens: int, top_k: int, experts: int) -> float:
    """How many get a token, if all are equally popular."""
    return experts * (1 - (1 - min(1, top_k / experts)) ** tokens)


def small_batch_tokens(shapes: tuple[Shape, ...], top_k: int, experts: int) -> int:
    """The most tokens that go to the small-batch GEMM."""
    if top_k > MAX_FUSED_TOP_K or shapes[0].batch_invariant:
        return 0
    weights = sum(TILE_M * shape.m_tiles * shape.k_tiles * shape.tile_k for shape in shapes)
    if shapes[0].quantizes:  # then each token adds work, and shortens the pipeline
        return sum(
            tokens * _busy_experts(tokens, top_k, experts) * weights < _QUANTIZING_WEIGHTS
            for tokens in range(1, _QUANTIZING_TOKENS + 1)
        )
    # 16-bit weights drew level at a third as many.
    limit = _SMALL_BATCH_WEIGHTS if shapes[0].tile_k == BLOCK_COLUMNS else _SMALL_BATCH_WEIGHTS / 3
    counts = range(1, SMALL_BATCH_TOKENS + 1)
    return sum(_busy_experts(tokens, top_k, experts) * weights < limit for tokens in counts)


class SmallBatch(NamedTuple):
    launch: Launch
    stages: int


def plan_small_batch(
    shape: Shape, tokens: int, active: int, card: Card, *, leads: bool
) -> SmallBatch:
    """`active` is the most experts whose rows are separate units. Only down does not lead."""
    fixed_bytes = 8192  # at least: the kernel's own arrays
    half = card.shared_bytes // 2 - fixed_bytes
    warp_tile_bytes = shape.k_tile_bytes // 4 + 64 * shape.has_row_scales
    token_bytes = shape.tile_k * (2 if leads else shape.hidden_value_bytes)
    stage_bytes = SMALL_BATCH_WARPS * (round_up(warp_tile_bytes, 128) + tokens * token_bytes)
    stages = max(2, min(4, (half - 5120) // stage_bytes))
    # A leader asks for just over half of a multiprocessor, and down for the rest. Otherwise two of
    # its CTAs may land on one, and take half as long again.
    shared_bytes = max(stages * stage_bytes, half + 1024 if leads else 0)
    blocks = min(card.multiprocessors, active * math.ceil(shape.rows * shape.parts / 16))
    return SmallBatch(Launch(blocks, 32 * SMALL_BATCH_WARPS, shared_bytes), stages)


class Partition(NamedTuple):
    """How one GEMM is cut into work items; see Problem in device/grouped_pipeline.cuh."""

    m_tiles: int
    split_k: int
    item_m_tiles: int
    row_items: int


class Grouped(NamedTuple):
    launch: Launch
    partitions: tuple[Partition, ...]
    tile_rule: tuple[int, int]  # the largest N tile, and the CTAs in a cluster
    stages: int
    input_bytes: int
    warm_m_tiles: int
    warm_bytes: int
    spares_cache: bool
    head_start: int
    halved_items: int
    paired: bool  # see device/paired_consumers.cuh
    tiles: int  # an upper bound, as is the next: the counts stay on the device
    padded_slots: int


def consumers_of(quantizes: bool) -> int:
    """Warpgroups. With 8-bit activations, sums take twice the registers."""
    return 2 if quantizes else _CONSUMERS


def grouped_threads(consumers: int) -> int:
    return 128 * (consumers + 1)


def may_pair(shapes: tuple[Shape, ...]) -> bool:
    """Two consumers hide less of their epilogues than four, so they need long mainloops.

    Only 4-bit weights leave room for three stages of their N tiles.
    """
    return len(shapes) > 1 and all(
        shape.element in ("int4", "fp4") and not shape.quantizes and shape.k_tiles >= 32
        for shape in shapes
    )


def choose_pairs(load: float) -> bool:
    """Their larger N tiles must save one for an expert that is a little busier than the mean."""
    busy = 1.1 * load
    return math.ceil(busy / _MAX_TILE_N) < math.ceil(busy / _REGISTER_TILE_N)


def choose_halved_items(shape: Shape, partition: Partition, card: Card) -> int:
    """One wave of down's. Four consumers would gain little, as two of them would idle."""
    is_even = partition.item_m_tiles >= 4 and partition.m_tiles % partition.item_m_tiles == 0
    return card.multiprocessors if shape.quantizes and is_even else 0


def choose_split_k(shape: Shape, waves: float, busiest: float, *, last: bool) -> int:
    """Warpgroups to an M tile, given the items per multiprocessor without a split.

    Shorter items fill the device and end more evenly, but must share the stage's room for tokens.
    Reducing their sums costs int4 about half a stage, and memory-bound 16-bit weights nothing.
    """
    split_k = 1
    while split_k < _CONSUMERS and 2 * split_k * busiest <= _REGISTER_TILE_N:
        stages = shape.k_tiles / (2 * split_k)
        starved = waves * split_k < 0.75 and stages >= 1
        if shape.tile_k == BLOCK_COLUMNS:
            uneven = last and waves * split_k < 1.5 and stages >= 16
        else:
            uneven = waves * split_k < 8 and stages >= 4
        if not (starved or uneven):
            break
        split_k *= 2
    return split_k


def halves_items(waves: float) -> bool:
    """With 8-bit activations there is no split-K, so this is what fills the device."""
    return waves < 1.5


def _partition(shape: Shape, tiles: float, busiest: float, card: Card, *, last: bool) -> Partition:
    # Down reads all of gate and up's padding, but nothing reads its own.
    m_tiles = math.ceil(shape.rows / TILE_M) if last else shape.m_tiles
    waves = tiles * m_tiles / _CONSUMERS / card.multiprocessors
    may_split = not (shape.batch_invariant or shape.quantizes)
    split_k = choose_split_k(shape, waves, busiest, last=last) if may_split else 1
    # An item takes several passes only while each CTA still gets 3 items, to end evenly.
    passes = max(1, min(_ITEM_STAGES * split_k // shape.k_tiles, int(waves * split_k / 3)))
    item_m_tiles = passes * _CONSUMERS // split_k
    if shape.quantizes and shape.parts == 1 and halves_items(waves):
        item_m_tiles = _CONSUMERS // 2
    return Partition(m_tiles, split_k, item_m_tiles, math.ceil(m_tiles / item_m_tiles))


def choose_cluster_size(shape: Shape, load: float) -> int:
    """Long GEMMs of 16-bit weights are bound by power, and multicasting saves some."""
    return 2 if shape.tile_k < BLOCK_COLUMNS and load >= 512 else 1


def choose_head_start(shape: Shape, load: float, row_items: int, card: Card) -> int | None:
    """The cluster tiles by which gate and up lead, if down is to run among them.

    Mixing them pays where gate and up are bound by multiplying, while down, which writes more, is
    bound by memory: for quantized experts between these loads.
    """
    mixes = shape.tile_k == BLOCK_COLUMNS and not shape.quantizes and 48 <= load <= 96
    return 3 * card.multiprocessors // row_items if mixes else None


def _split_tile_n(max_tile_n: int, split_k: int) -> int:
    return max_tile_n if split_k == 1 else min(max_tile_n, _REGISTER_TILE_N // split_k)


def _dense_tile_n(shape: Shape, tokens: int, max_tile_n: int, card: Card) -> int:
    """A dense layer may be so small that only small N tiles with split-K can fill the device."""
    for split_k in 1, 2, 4:
        tile_n = _split_tile_n(max_tile_n, split_k)
        items = math.ceil(tokens / tile_n) * shape.m_tiles * split_k / _CONSUMERS
        if items > _DENSE_WAVES * card.multiprocessors:
            break
    return tile_n


def _max_tile_n(shapes: tuple[Shape, ...], tokens: int, card: Card) -> int:
    if shapes[0].quantizes:
        return _REGISTER_TILE_N
    limit = _SHARED_TILE_N if all(shape.from_shared for shape in shapes) else _REGISTER_TILE_N
    # Not sized by the mean load: under skewed routing, busy experts need the largest tiles.
    max_tile_n = min(limit, round_up(max(32, tokens), 16))
    return max_tile_n if len(shapes) > 1 else _dense_tile_n(shapes[0], tokens, max_tile_n, card)


def _input_bytes(shape: Shape, split_k: int, tile_n: int) -> int:
    """In a stage. The swizzle repeats every 1024."""
    token_bytes = QUANTIZED_TOKEN_BYTES if shape.quantizes else 2 * shape.tile_k * split_k
    return round_up(tile_n * token_bytes, 1024)


def plan_grouped(
    shapes: tuple[Shape, ...], tokens: int, top_k: int, experts: int, card: Card
) -> Grouped:
    slots = tokens * top_k
    load = slots / experts
    paired = may_pair(shapes) and choose_pairs(load)
    max_tile_n = _MAX_TILE_N if paired else _max_tile_n(shapes, tokens, card)
    likely_tiles = max(_busy_experts(tokens, top_k, experts), slots / max_tile_n)
    busiest = max_tile_n if paired else min(tokens, max_tile_n, 1.5 * load)  # which bars split-K
    partitions = tuple(
        _partition(shape, likely_tiles, busiest, card, last=index == len(shapes) - 1)
        for index, shape in enumerate(shapes)
    )
    splits = [partition.split_k for partition in partitions]
    max_tile_n = _split_tile_n(max_tile_n, max(splits))
    input_bytes = max(map(_input_bytes, shapes, splits, itertools.repeat(max_tile_n)))
    stage_bytes = input_bytes + _CONSUMERS * max(shape.k_tile_bytes for shape in shapes)
    stages = min(_MAX_STAGES, (card.shared_bytes - PIPELINE_BYTES) // stage_bytes)
    # A leader knows that its partner has read an item's number only from the partner's copies, so
    # no item may be a single M tile.
    has_single = any(partition.m_tiles % 2 for partition in partitions)
    cluster_size = 1 if has_single else choose_cluster_size(shapes[0], load)
    cluster_tiles = slots // (max_tile_n * cluster_size) + min(experts, slots)
    items = cluster_tiles * sum(partition.row_items for partition in partitions)
    blocks = cluster_size * min(card.multiprocessors // cluster_size, items)

    first, activation_bytes = shapes[0], 2 * slots * sum(shape.rows for shape in shapes)
    threads = grouped_threads(2 if paired else consumers_of(first.quantizes))
    warm_m_tiles = min(experts * partitions[0].m_tiles, blocks * _CONSUMERS // splits[0])
    warm_k_tiles = min(first.k_tiles, _WARM_BYTES // (warm_m_tiles * first.k_tile_bytes))
    return Grouped(
        launch=Launch(blocks, threads, PIPELINE_BYTES + stages * stage_bytes, cluster_size),
        partitions=partitions,
        tile_rule=(max_tile_n, cluster_size),
        stages=stages,
        input_bytes=input_bytes,
        warm_m_tiles=warm_m_tiles if warm_k_tiles and load >= 0.5 else 0,  # else most would be idle
        warm_bytes=warm_k_tiles * first.k_tile_bytes,
        spares_cache=first.tile_k == BLOCK_COLUMNS or activation_bytes < _CACHED_ACTIVATION_BYTES,
        head_start=choose_head_start(first, load, partitions[0].row_items, card) or cluster_tiles,
        halved_items=choose_halved_items(shapes[-1], partitions[-1], card),
        paired=paired,
        tiles=cluster_tiles * cluster_size,
        padded_slots=slots + 32 * cluster_size * min(experts, slots),
    )


def quantizing_pays(shapes: tuple[Shape, ...], tokens: int, top_k: int, experts: int) -> bool:
    """Whether 8-bit activations are faster than 16-bit ones. `experts` counts all ranks' too."""
    if any(shape.scaling == "groups" for shape in shapes):  # twice the work for each sum
        return False
    is_fp8, rows = shapes[0].element == "fp8", shapes[0].rows
    if len(shapes) == 1:  # quantizing the input is paid for by the rows, and there is no split-K
        return tokens >= 128 and rows >= 2048 and rows * tokens > (1 << 20 if is_fp8 else 1 << 22)
    least_load = 16 if is_fp8 else 192 if shapes[0].k_tiles >= 16 else 512
    return tokens * top_k >= least_load * experts


def plan_quantize(rows: int, k_tiles: int, card: Card) -> Launch:
    """One wave, which leaves room for the dispatch kernel."""
    return Launch(min(math.ceil(rows * k_tiles / 32), 6 * card.multiprocessors), 256)


def routes_in_dispatch(tokens: int, top_k: int) -> bool:
    """It saves a launch, about 1 µs, for as long as the cluster has a warp for each token."""
    return tokens <= 32 * _MAX_CLUSTER and top_k <= MAX_FUSED_TOP_K


def plan_dispatch(tokens: int, top_k: int, experts: int, routes: bool) -> Launch:
    warps = tokens if routes else math.ceil(tokens * top_k / 32)
    # Routing is bound by instructions, so it is spread over more multiprocessors.
    blocks = min(_MAX_CLUSTER, math.ceil(warps / (8 if routes else 32)))
    threads = max(32 * min(32, math.ceil(warps / blocks)), round_up(experts, 32))
    return Launch(blocks, threads, cluster=blocks)


def plan_reorder(tokens: int, top_k: int, columns: int, card: Card) -> tuple[Launch, int]:
    """Also the places for each CTA: all of a token's, once the tokens alone fill the device."""
    places = top_k if tokens >= 2 * card.multiprocessors else 1
    threads = (
        min(1024, max(32 * SMALL_BATCH_TOKENS, round_up(columns // 8, 32))) if places == 1 else 256
    )
    return Launch(tokens * top_k // places, threads, 2 * columns), places


def plan_route(tokens: int) -> Launch:
    return Launch(math.ceil(tokens / 4), 128)


def discards_slots(shapes: tuple[Shape, ...], slots: int, experts: int) -> bool:
    columns, weight_bytes = shapes[-1].rows, experts * sum(shape.expert_bytes for shape in shapes)
    pays = 2 * slots * columns in _DISCARDED_BYTES and weight_bytes > _EVICTING_BYTES
    return pays and columns % 64 == 0  # only whole lines can be discarded


def plan_combine(tokens: int, vectors: int) -> Launch:
    return Launch(math.ceil(tokens * vectors / 128), 128)
