"""Pure functions from a layer's sizes and a token count to grids, tiles and shared memory.

Thresholds come from timing the five layers of docs/performance.md with one choice forced at a time.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from moefuse.backends.gpu.layout import BLOCK_COLUMNS, STRIP_ROWS, geometry
from moefuse.backends.interface import Layout

# These mirror constants in device/.
WIDTHS = (8, 16, 32, 40, 48, 56, 64, 72, 80, 96, 112, 128, 136)
NARROW_TOKENS, NARROW_WARPS = 8, 16
WIDE_THREADS, PIPELINE_BYTES = 640, 19456
MAX_FUSED_TOP_K = 32  # a lane for each choice
_CONSUMERS, _MAX_STAGES, _MAX_CLUSTER, _DECODED_WIDTH = 4, 8, 8, 128

# The narrow kernel starts 3 to 6 µs sooner, but deals its work out in advance. On an H200 the two
# drew level between 350 and 500 million int4 weights; at a billion the wide one led by 9%.
_NARROW_WEIGHTS = 4e8
# Prefetching this much during routing saved up to 2%; twice as much saved nothing more.
_WARM_BYTES = 8 << 20
# Evicting weights from the L2 cache first gained int4 up to 2% at every size. It gained 16-bit
# weights 2% beside 11 MB of activations, and lost 2% beside 19 MB or more.
_CACHED_ACTIVATION_BYTES = 16 << 20
# Drawing an item takes about 1 µs. With no minimum, a width of 256 ran 4% slower.
_ITEM_STAGES = 8
# A dense layer's tiles narrow until its items pass this share of a wave. Of 0, 1/6, 1/3, 1/2, 1 and
# 2, it was the best on five matrices at 48 to 1024 tokens: within 2.5% in 26 of the 30 cases.
_DENSE_WAVES = 1 / 2


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most that one block may use


class Launch(NamedTuple):
    blocks: int
    threads: int
    shared_bytes: int = 0
    cluster: int = 1


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@dataclass(frozen=True)
class Shape:
    """A matrix in the kernels' terms: strips, each a row of pieces `depth` columns deep."""

    rows: int
    parts: int
    strips: int
    pieces: int
    depth: int
    piece_bytes: int
    expert_bytes: int
    has_row_scales: bool
    in_place: bool  # whether the tensor cores can read it as it is
    batch_invariant: bool  # then each sum is one warpgroup's, in the wide kernel

    @staticmethod
    def of(layout: Layout, input_type: str) -> "Shape":
        sizes = geometry(layout)
        halves = 2 if layout.format.bits == 16 else 1
        depth, piece_bytes = BLOCK_COLUMNS // halves, sizes.block_bytes // halves
        pieces = sizes.blocks * halves
        return Shape(
            layout.rows,
            layout.parts,
            sizes.strips,
            pieces,
            depth,
            piece_bytes,
            sizes.expert_bytes,
            layout.format.has_global_scale,
            layout.format.element == input_type,
            layout.batch_invariant,
        )


def _busy_experts(tokens: int, top_k: int, experts: int) -> float:
    """How many get a token, if all are equally popular."""
    return experts * (1 - (1 - min(1, top_k / experts)) ** tokens)


def narrow_tokens(shapes: tuple[Shape, ...], top_k: int, experts: int) -> int:
    """The most tokens that go to the narrow kernel."""
    if top_k > MAX_FUSED_TOP_K or shapes[0].batch_invariant:
        return 0
    weights = sum(STRIP_ROWS * shape.strips * shape.pieces * shape.depth for shape in shapes)
    # 16-bit weights drew level at a third as many.
    limit = _NARROW_WEIGHTS if shapes[0].depth == BLOCK_COLUMNS else _NARROW_WEIGHTS / 3
    counts = range(1, NARROW_TOKENS + 1)
    return sum(_busy_experts(tokens, top_k, experts) * weights < limit for tokens in counts)


class Narrow(NamedTuple):
    launch: Launch
    stages: int


def plan_narrow(shape: Shape, tokens: int, visits: int, card: Card, *, leads: bool) -> Narrow:
    """`visits` is the most experts whose rows are separate units. Only down does not lead."""
    fixed_bytes = 8192  # at least: the kernel's own arrays
    half = card.shared_bytes // 2 - fixed_bytes
    quarter_bytes = shape.piece_bytes // 4 + 64 * shape.has_row_scales
    stage_bytes = NARROW_WARPS * (round_up(quarter_bytes, 128) + tokens * 2 * shape.depth)
    stages = max(2, min(4, (half - 5120) // stage_bytes))
    # A leader asks for just over half of a multiprocessor, and down for the rest. Otherwise two of
    # its blocks may land on one, which made Mixtral's gate and up take 75 µs in place of 50.
    shared_bytes = max(stages * stage_bytes, half + 1024 if leads else 0)
    blocks = min(card.multiprocessors, visits * math.ceil(shape.rows * shape.parts / 16))
    return Narrow(Launch(blocks, 32 * NARROW_WARPS, shared_bytes), stages)


class Cut(NamedTuple):
    """How one product's work is cut; see Phase in device/wide_pipeline.cuh."""

    strips: int
    split: int
    item_strips: int
    row_items: int


class Wide(NamedTuple):
    launch: Launch
    cuts: tuple[Cut, ...]
    tile_rule: tuple[int, int]  # the widest tile, and the blocks in a team
    stages: int
    input_bytes: int
    warm_strips: int
    warm_bytes: int
    spares_cache: bool
    head_start: int
    tiles: int  # an upper bound, as is the next: the counts stay on the device
    padded_slots: int


def choose_split(shape: Shape, waves: float, busiest: float, *, last: bool) -> int:
    """Warpgroups to a strip, given the items per multiprocessor without a split.

    Shorter items fill the device and end more evenly, but must share the stage's room for tokens.
    Joining their sums cost int4 about half a stage, and memory-bound 16-bit weights nothing.
    """
    split = 1
    while split < _CONSUMERS and 2 * split * busiest <= _DECODED_WIDTH:
        stages = shape.pieces / (2 * split)
        starved = waves * split < 0.75 and stages >= 1
        if shape.depth == BLOCK_COLUMNS:
            uneven = last and waves * split < 1.5 and stages >= 16
        else:
            uneven = waves * split < 8 and stages >= 4
        if not (starved or uneven):
            break
        split *= 2
    return split


def _cut(shape: Shape, tiles: float, busiest: float, card: Card, *, last: bool) -> Cut:
    # Down reads all of gate and up's padding, but nothing reads its own.
    strips = math.ceil(shape.rows / STRIP_ROWS) if last else shape.strips
    waves = tiles * strips / _CONSUMERS / card.multiprocessors
    split = 1 if shape.batch_invariant else choose_split(shape, waves, busiest, last=last)
    # An item takes several passes only while each block still gets 3 items, to end evenly. Twice
    # `_ITEM_STAGES` was no faster on an H100, and four times was up to 3% slower.
    passes = max(1, min(_ITEM_STAGES * split // shape.pieces, int(waves * split / 3)))
    item_strips = passes * _CONSUMERS // split
    return Cut(strips, split, item_strips, math.ceil(strips / item_strips))


def choose_team(shape: Shape, load: float) -> int:
    """Long 16-bit products are bound by power, and sharing a weight's copy saves some.

    With 1024 tokens to an expert that gained 3%; with 256 it lost 2%, as it did for int4.
    """
    return 2 if shape.depth < BLOCK_COLUMNS and load >= 512 else 1


def choose_head_start(shape: Shape, load: float, row_items: int, card: Card) -> int | None:
    """The turns by which gate and up lead, if down is to run among them and not after them.

    Mixing them pays where gate and up are bound by multiplying, while down, which writes more, is
    bound by memory. On an H100 it gained narrow int4 experts up to 2% between these loads. Outside
    them it lost 1%, as it did for 16-bit weights and with skewed routing.
    """
    mixes = shape.depth == BLOCK_COLUMNS and 48 <= load <= 96
    return 3 * card.multiprocessors // row_items if mixes else None


def _split_width(widest: int, split: int) -> int:
    return widest if split == 1 else min(widest, _DECODED_WIDTH // split)


def _dense_width(shape: Shape, tokens: int, widest: int, card: Card) -> int:
    """A dense layer may be so small that only narrower, split tiles can fill the device."""
    for split in 1, 2, 4:
        width = _split_width(widest, split)
        items = math.ceil(tokens / width) * shape.strips * split / _CONSUMERS
        if items > _DENSE_WAVES * card.multiprocessors:
            break
    return width


def plan_wide(shapes: tuple[Shape, ...], tokens: int, top_k: int, experts: int, card: Card) -> Wide:
    slots = tokens * top_k
    load = slots / experts
    limit = WIDTHS[-1] if all(shape.in_place for shape in shapes) else _DECODED_WIDTH
    # Narrower tiles would leave room for more stages: that gained 1%, and lost 9% when skewed.
    widest = min(limit, round_up(max(32, tokens), 16))
    if len(shapes) == 1:
        widest = _dense_width(shapes[0], tokens, widest, card)
    likely_tiles = max(_busy_experts(tokens, top_k, experts), slots / widest)
    cuts = tuple(
        _cut(
            shape,
            likely_tiles,
            min(tokens, widest, 1.5 * load),
            card,
            last=index == len(shapes) - 1,
        )
        for index, shape in enumerate(shapes)
    )
    widest = min(_split_width(widest, cut.split) for cut in cuts)
    depth = max(shape.depth * cut.split for shape, cut in zip(shapes, cuts, strict=True))
    stage_bytes = 2 * widest * depth + _CONSUMERS * max(shape.piece_bytes for shape in shapes)
    stages = min(_MAX_STAGES, (card.shared_bytes - PIPELINE_BYTES) // stage_bytes)
    # A leader knows that its partner has read an item's number only from the partner's copies, so
    # no item may be a single strip.
    team = 1 if any(cut.strips % 2 for cut in cuts) else choose_team(shapes[0], load)
    turns = slots // (widest * team) + min(experts, slots)
    blocks = team * min(card.multiprocessors // team, turns * sum(cut.row_items for cut in cuts))

    first, activation_bytes = shapes[0], 2 * slots * sum(shape.rows for shape in shapes)
    warm_strips = min(experts * cuts[0].strips, blocks * _CONSUMERS // cuts[0].split)
    warm_pieces = min(first.pieces, _WARM_BYTES // (warm_strips * first.piece_bytes))
    return Wide(
        launch=Launch(blocks, WIDE_THREADS, PIPELINE_BYTES + stages * stage_bytes, team),
        cuts=cuts,
        tile_rule=(widest, team),
        stages=stages,
        input_bytes=2 * widest * depth,
        warm_strips=warm_strips if warm_pieces and load >= 0.5 else 0,  # else most would be idle
        warm_bytes=warm_pieces * first.piece_bytes,
        spares_cache=first.depth == BLOCK_COLUMNS or activation_bytes < _CACHED_ACTIVATION_BYTES,
        head_start=choose_head_start(first, load, cuts[0].row_items, card) or turns,
        tiles=turns * team,
        padded_slots=slots + 32 * team * min(experts, slots),
    )


def routes_in_dispatch(tokens: int, top_k: int) -> bool:
    """It saves a launch, about 1 µs, for as long as the cluster has a warp for each token."""
    return tokens <= 32 * _MAX_CLUSTER and top_k <= MAX_FUSED_TOP_K


def plan_dispatch(tokens: int, top_k: int, experts: int, routes: bool) -> Launch:
    warps = tokens if routes else math.ceil(tokens * top_k / 32)
    # Routing is bound by instructions: 32 warps to a block were up to 2 µs slower than 4 or 8.
    blocks = min(_MAX_CLUSTER, math.ceil(warps / (8 if routes else 32)))
    threads = max(32 * min(32, math.ceil(warps / blocks)), round_up(experts, 32))
    return Launch(blocks, threads, cluster=blocks)


def plan_reorder(tokens: int, top_k: int, columns: int, card: Card) -> tuple[Launch, int]:
    """Also the places for each block: all of a token's, once the tokens alone fill the device."""
    places = top_k if tokens >= 2 * card.multiprocessors else 1
    threads = min(1024, max(32 * NARROW_TOKENS, round_up(columns // 8, 32))) if places == 1 else 256
    return Launch(tokens * top_k // places, threads, 2 * columns), places


def plan_route(tokens: int) -> Launch:
    return Launch(math.ceil(tokens / 4), 128)


def plan_combine(tokens: int, vectors: int) -> Launch:
    return Launch(math.ceil(tokens * vectors / 128), 128)
