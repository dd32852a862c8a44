"""Pure functions from a layer's sizes and a token count to grids, tiles and shared memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from moefuse.backends.gpu.layout import BLOCK_COLUMNS, STRIP_ROWS, geometry
from moefuse.backends.interface import Layout

# These mirror constants in device/.
WIDTHS = (8, 16, 32, 48, 64, 80, 96, 112, 128)
NARROW_TOKENS, NARROW_WARPS = 8, 16
WIDE_THREADS, PIPELINE_BYTES = 640, 19456
MAX_FUSED_TOP_K = 32  # a lane for each choice
_CONSUMERS, _MAX_STAGES, _MAX_CLUSTER = 4, 12, 8

KNOBS: dict = {}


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

    @staticmethod
    def of(layout: Layout) -> "Shape":
        sizes = geometry(layout)
        halves = 2 if layout.format.bits == 16 else 1
        depth, piece_bytes = BLOCK_COLUMNS // halves, sizes.block_bytes // halves
        pieces = sizes.blocks * halves
        return Shape(layout.rows, layout.parts, sizes.strips, pieces, depth, piece_bytes)


class Narrow(NamedTuple):
    launch: Launch
    stages: int
    warm_bytes: int


def is_narrow(tokens: int, top_k: int) -> bool:
    return tokens <= KNOBS.get("narrow", NARROW_TOKENS) and top_k <= MAX_FUSED_TOP_K


def plan_narrow(shape: Shape, tokens: int, visits: int, card: Card) -> Narrow:
    """`visits` is the most experts whose rows are separate units."""
    stage_bytes = NARROW_WARPS * (round_up(shape.piece_bytes // 4, 128) + tokens * 2 * shape.depth)
    stages = max(2, min(4, (card.shared_bytes // 2 - 10240) // stage_bytes))
    stages = KNOBS.get("narrow_stages", stages)
    blocks = min(card.multiprocessors * KNOBS.get("narrow_waves", 1), visits * math.ceil(shape.rows * shape.parts / 16))
    warm_bytes = min(shape.strips * shape.pieces * shape.piece_bytes, KNOBS.get("dense_warm", 0)) // blocks // 16 * 16
    return Narrow(Launch(blocks, 32 * NARROW_WARPS, stages * stage_bytes), stages, warm_bytes)


class Cut(NamedTuple):
    """How one product's work is cut; see Phase in device/wide_pipeline.cuh."""

    strips: int
    split: int
    item_strips: int
    row_items: int


class Wide(NamedTuple):
    launch: Launch
    cuts: tuple[Cut, ...]
    rule: tuple[int, int]  # the widest tile, and the blocks in a team
    band: int
    stages: int
    input_bytes: int
    warm_strips: int
    warm_bytes: int
    tiles: int  # an upper bound, as is the next: the counts stay on the device
    padded_slots: int


def plan_wide(shapes: tuple[Shape, ...], tokens: int, top_k: int, experts: int, card: Card) -> Wide:
    slots = tokens * top_k
    load = slots / experts
    busy = experts * (1 - (1 - min(1, top_k / experts)) ** tokens)
    widest = next((width for width in WIDTHS if width >= max(32, tokens)), WIDTHS[-1])
    splits = []
    for index, shape in enumerate(shapes):
        split = 1
        while (
            split < _CONSUMERS
            and max(busy, slots / widest) * shape.strips * split / _CONSUMERS < 0.75 * card.multiprocessors
            and min(tokens, 1.5 * load) * 2 * split <= WIDTHS[-1]
            and shape.pieces >= 2 * split
        ):
            split *= 2
        splits.append(KNOBS.get(f"split{index}", split))
    widest = min(widest, WIDTHS[-1] // max(splits), KNOBS.get("widest", 128))
    cuts = []
    for index, (shape, split) in enumerate(zip(shapes, splits, strict=True)):
        last = index == len(shapes) - 1
        strips = math.ceil(shape.rows / STRIP_ROWS) if last else shape.strips
        side_by_side = _CONSUMERS // split
        passes = max(1, KNOBS.get("item_stages", 8) * split // shape.pieces)
        single = max(busy, slots / widest) * strips / side_by_side
        passes = max(1, min(passes, int(single / (3 * card.multiprocessors))))
        item_strips = side_by_side * passes
        cuts.append(Cut(strips, split, item_strips, math.ceil(strips / item_strips)))
    input_bytes = max(2 * widest * shape.depth * split for shape, split in zip(shapes, splits, strict=True))
    stage_bytes = input_bytes + _CONSUMERS * max(shape.piece_bytes for shape in shapes)
    stages = min(KNOBS.get("stages", _MAX_STAGES), (card.shared_bytes - PIPELINE_BYTES) // stage_bytes)
    team = KNOBS.get("team", 2 if load > widest and shapes[0].piece_bytes >= 8192 else 1)
    turns = slots // (widest * team) + min(experts, slots)
    blocks = team * min(card.multiprocessors // team, turns * sum(cut.row_items for cut in cuts))
    first = shapes[0]
    warm_strips = min(experts * first.strips, blocks * _CONSUMERS // splits[0]) if load >= 0.5 else 0
    warm_pieces = min(first.pieces, KNOBS.get("warm", 8 << 20) // max(1, warm_strips * first.piece_bytes))
    return Wide(
        launch=Launch(blocks, WIDE_THREADS, PIPELINE_BYTES + stages * stage_bytes, team),
        cuts=tuple(cuts),
        rule=(widest, team),
        band=KNOBS.get("band", 16) // team,
        stages=stages,
        input_bytes=input_bytes,
        warm_strips=warm_strips if warm_pieces else 0,
        warm_bytes=warm_pieces * first.piece_bytes,
        tiles=turns * team,
        padded_slots=slots + 64 * min(experts, slots),
    )


def routes_in_dispatch(tokens: int, top_k: int, routed: int) -> bool:
    few = tokens <= 32 * _MAX_CLUSTER and tokens * routed <= KNOBS.get("fused_route", 1 << 14)
    return few and top_k <= MAX_FUSED_TOP_K


def plan_dispatch(tokens: int, top_k: int, experts: int, routes: bool) -> Launch:
    warps = tokens if routes else math.ceil(tokens * top_k / 32)
    blocks = min(_MAX_CLUSTER, math.ceil(warps / KNOBS.get("dispatch_warps", 8 if routes else 32)))
    threads = max(32 * min(32, math.ceil(warps / blocks)), round_up(experts, 32))
    return Launch(blocks, threads, cluster=blocks)


def plan_route(tokens: int) -> Launch:
    warps = 4
    return Launch(math.ceil(tokens / warps), 32 * warps)


def plan_combine(tokens: int, vectors: int) -> Launch:
    threads = KNOBS.get("combine_threads", 128)
    return Launch(math.ceil(tokens * vectors / threads), threads)
