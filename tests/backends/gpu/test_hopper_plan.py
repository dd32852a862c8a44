"""The Hopper planner's choices stay within what its kernels can take. Needs no GPU."""

import itertools
import math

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
TOKENS = [1, 2, 7, 8, 9, 31, 33, 100, 256, 257, 5000]


def shapes_of(first, second, hidden, width):
    layouts = Layout("hopper", first, 2, width, hidden), Layout("hopper", second, 1, hidden, width)
    return tuple(plan.Shape.of(layout, "bfloat16") for layout in layouts)


def tiles_of(count, widest, team):
    return team * math.ceil(count / (widest * team))


def padded(count, tiles):
    """At least the slots that one expert's tiles take up; see device/tiles.cuh."""
    return max(plan.round_up(count, 16), 32 * tiles * (tiles > 1))


@pytest.mark.parametrize(("experts", "top_k", "hidden", "width"), LAYERS)
def test_wide_plans_fit_the_kernel(experts, top_k, hidden, width):
    for card, first, second, tokens in itertools.product(CARDS, FORMATS, FORMATS, TOKENS):
        layer = shapes_of(first, second, hidden, width)
        for shapes, k, count in (layer, top_k, experts), (layer[1:], 1, 1):
            wide = plan.plan_wide(shapes, tokens, k, count, card)
            widest, team = wide.tile_rule
            assert wide.launch.cluster == team
            assert wide.launch.blocks % team == 0
            assert widest in (*range(32, 129, 16), 136)
            assert wide.stages >= 2
            assert wide.launch.shared_bytes <= card.shared_bytes
            assert 1 <= wide.launch.blocks <= card.multiprocessors
            assert wide.input_bytes % 1024 == 0
            assert wide.warm_strips <= count * shapes[0].strips
            assert wide.warm_bytes <= shapes[0].pieces * shapes[0].piece_bytes
            for shape, cut in zip(shapes, wide.cuts, strict=True):
                assert widest * cut.split <= (136 if shape.in_place and cut.split == 1 else 128)
                assert wide.input_bytes >= 2 * widest * cut.split * shape.depth
                assert cut.item_strips * cut.split % 4 == 0
                assert team == 1 or (cut.strips % 2 == 0 and shape.pieces >= cut.split)
                assert cut.item_strips * cut.row_items * 64 >= shape.rows * shape.parts


@pytest.mark.parametrize(("experts", "top_k", "hidden", "width"), LAYERS)
def test_scratch_holds_the_most_wasteful_routing(experts, top_k, hidden, width):
    for format, tokens in itertools.product(FORMATS, TOKENS):
        shapes, slots = shapes_of(format, format, hidden, width), tokens * top_k
        wide = plan.plan_wide(shapes, tokens, top_k, experts, CARDS[0])
        for each in 1, 9, 17, math.prod(wide.tile_rule) + 1, slots:
            counts = [each] * min(experts - 1, slots // each)
            counts.append(slots - sum(counts))
            tiles = [tiles_of(count, *wide.tile_rule) for count in counts]
            assert sum(map(padded, counts, tiles)) <= wide.padded_slots
            assert sum(tiles) <= wide.tiles


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_leading_narrow_block_leaves_no_room_for_a_second(format):
    card, shape = CARDS[0], shapes_of(format, format, 4096, 1024)[0]
    for tokens in range(1, plan.NARROW_TOKENS + 1):
        narrow = plan.plan_narrow(shape, tokens, 4, card, leads=True)
        assert 2 <= narrow.stages <= 4
        assert card.shared_bytes / 2 < narrow.launch.shared_bytes + 8192 < card.shared_bytes - 4096


@pytest.mark.parametrize("experts", [1, 60, 1024])
def test_dispatch_has_a_thread_for_each_expert_and_a_warp_for_each_routed_token(experts):
    for tokens, top_k in itertools.product(TOKENS, (1, 8, 40)):
        routes = plan.routes_in_dispatch(tokens, top_k)
        launch = plan.plan_dispatch(tokens, top_k, experts, routes)
        assert experts <= launch.threads <= 1024
        assert launch.cluster == launch.blocks <= 8
        assert not routes or launch.blocks * launch.threads >= 32 * tokens
