"""The Hopper planner's choices stay within what its kernels can take. Needs no GPU."""

import itertools
import math
from dataclasses import replace

import pytest

from moefuse.backends import Layout
from moefuse.backends.gpu.hopper import plan
from moefuse.formats import Format

CARDS = [plan.Card(132, 232448), plan.Card(78, 232448)]
FORMATS = [
    Format("int4", group_size=128, scale_type="float16", has_zeros=True),
    Format("int8", group_size=32, scale_type="float32", has_zeros=True),
    Format("bfloat16"),
]
LAYERS = [(8, 2, 4096, 14336), (512, 10, 2048, 512), (1, 1, 67, 13), (1024, 40, 2880, 2880)]
TOKENS = [1, 2, 7, 8, 9, 31, 33, 100, 256, 257, 512, 5000]


def shapes_of(first, second, hidden, width):
    layouts = Layout("hopper", first, 2, width, hidden), Layout("hopper", second, 1, hidden, width)
    return tuple(plan.Shape.of(layout, "bfloat16") for layout in layouts)


def tiles_of(count, max_tile_n, cluster_size):
    return cluster_size * math.ceil(count / (max_tile_n * cluster_size))


def padded(count, tiles):
    """At least the slots that one expert's tiles take up; see device/tiles.cuh."""
    return max(plan.round_up(count, 16), 32 * tiles * (tiles > 1))


@pytest.mark.parametrize(("experts", "top_k", "hidden", "width"), LAYERS)
def test_grouped_plans_fit_the_kernel(experts, top_k, hidden, width):
    for card, first, second, tokens in itertools.product(CARDS, FORMATS, FORMATS, TOKENS):
        layer = shapes_of(first, second, hidden, width)
        for shapes, k, count in (layer, top_k, experts), (layer[1:], 1, 1):
            grouped = plan.plan_grouped(shapes, tokens, k, count, card)
            max_tile_n, cluster_size = grouped.tile_rule
            assert grouped.launch.cluster == cluster_size
            assert grouped.launch.blocks % cluster_size == 0
            assert max_tile_n in ((160,) if grouped.paired else (*range(32, 129, 16), 136))
            assert plan.may_pair(shapes) or not grouped.paired
            assert not grouped.halved_items
            assert grouped.stages >= 2 + grouped.paired
            assert grouped.launch.shared_bytes <= card.shared_bytes
            assert 1 <= grouped.launch.blocks <= card.multiprocessors
            assert grouped.input_bytes % 1024 == 0
            assert grouped.warm_m_tiles <= count * shapes[0].m_tiles
            assert grouped.warm_bytes <= shapes[0].k_tiles * shapes[0].k_tile_bytes
            for shape, partition in zip(shapes, grouped.partitions, strict=True):
                largest = 160 if grouped.paired else 136 if shape.from_shared else 128
                assert max_tile_n * partition.split_k <= (
                    largest if partition.split_k == 1 else 128
                )
                assert grouped.input_bytes >= 2 * max_tile_n * partition.split_k * shape.tile_k
                assert partition.item_m_tiles * partition.split_k % 4 == 0
                assert cluster_size == 1 or (
                    partition.m_tiles % 2 == 0 and shape.k_tiles >= partition.split_k
                )
                assert partition.item_m_tiles * partition.row_items * 64 >= shape.rows * shape.parts


@pytest.mark.parametrize(("experts", "top_k", "hidden", "width"), LAYERS)
def test_scratch_holds_the_most_wasteful_routing(experts, top_k, hidden, width):
    for format, tokens in itertools.product(FORMATS, TOKENS):
        shapes, slots = shapes_of(format, format, hidden, width), tokens * top_k
        grouped = plan.plan_grouped(shapes, tokens, top_k, experts, CARDS[0])
        for each in 1, 9, 17, math.prod(grouped.tile_rule) + 1, slots:
            counts = [each] * min(experts - 1, slots // each)
            counts.append(slots - sum(counts))
            tiles = [tiles_of(count, *grouped.tile_rule) for count in counts]
            assert sum(map(padded, counts, tiles)) <= grouped.padded_slots
            assert sum(tiles) <= grouped.tiles


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_leading_small_batch_block_leaves_no_room_for_a_second(format):
    card, shape = CARDS[0], shapes_of(format, format, 4096, 1024)[0]
    for tokens in range(1, plan.SMALL_BATCH_TOKENS + 1):
        small_batch = plan.plan_small_batch(shape, tokens, 4, card, leads=True)
        assert 2 <= small_batch.stages <= 4
        assert (
            card.shared_bytes / 2
            < small_batch.launch.shared_bytes + 8192
            < card.shared_bytes - 4096
        )


@pytest.mark.parametrize("experts", [1, 60, 1024])
def test_dispatch_has_a_thread_for_each_expert_and_a_warp_for_each_routed_token(experts):
    for tokens, top_k in itertools.product(TOKENS, (1, 8, 40)):
        routes = plan.routes_in_dispatch(tokens, top_k)
        launch = plan.plan_dispatch(tokens, top_k, experts, routes)
        assert experts <= launch.threads <= 1024
        assert launch.cluster == launch.blocks <= 8
        assert not routes or launch.blocks * launch.threads >= 32 * tokens


@pytest.mark.parametrize(("experts", "top_k", "hidden", "width"), LAYERS)
def test_w8a8_plans_fit_the_kernel(experts, top_k, hidden, width):
    format = Format("int8", 128, "float32", has_zeros=True)  # the largest K tiles
    layer = [replace(shape, quantizes=True) for shape in shapes_of(format, format, hidden, width)]
    for tokens in range(1, plan.small_batch_tokens(layer, top_k, experts) + 1):
        down = plan.plan_small_batch(layer[1], tokens, 1, CARDS[0], leads=False)
        assert down.stages * 16 * tokens * 4 * 128 < down.launch.shared_bytes < 216 << 10
    for card, tokens in itertools.product(CARDS, TOKENS):
        for shapes, k, count in (layer, top_k, experts), (layer[1:], 1, 1):
            grouped = plan.plan_grouped(shapes, tokens, k, count, card)
            assert grouped.tile_rule[0] == 128
            assert grouped.stages >= 4
            assert grouped.launch.shared_bytes <= card.shared_bytes
            assert grouped.input_bytes >= 128 * (128 + 4)
            assert grouped.input_bytes % 1024 == 0
            for shape, partition in zip(shapes, grouped.partitions, strict=True):
                assert partition.split_k == 1
                # An item of gate and up makes whole groups of 128 hidden values.
                assert partition.item_m_tiles % (2 * shape.parts) == 0
            last = grouped.partitions[-1]
            if grouped.halved_items:  # no half may be empty, or a single M tile
                assert last.m_tiles % last.item_m_tiles == last.item_m_tiles % 4 == 0


def test_only_whole_lines_of_results_are_discarded():
    for hidden, discards in (2048, True), (2056, False):
        assert plan.discards_slots(shapes_of(*FORMATS[:2], hidden, 768), 8192, 128) == discards
