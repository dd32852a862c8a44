"""Every tile that a planner can choose, forced in turn on a real GPU."""

import copy
import dataclasses
import itertools

import pytest
import torch

import moefuse
from tests.support.cases import (
    ACT_ORDER,
    FP8,
    INT4,
    MXFP4,
    NVFP4,
    Kind,
    Layer,
    tolerance,
    worst_row_error,
)
from tests.support.rounding import MAIN_PAIRS, PAIRS, TOLERANCE, rounding_error

pytestmark = pytest.mark.gpu


def uneven_call(layer, counts, dtype=torch.bfloat16):
    """Expert e gets counts[e] tokens."""
    ids = torch.repeat_interleave(torch.tensor(counts)).cuda()
    ids = ids[torch.randperm(len(ids))].int()[:, None]
    x, weights, _ = layer.inputs(len(ids), 1, dtype)
    return x, weights, ids


# Each N alone, full and not; then two tiles, three uneven ones, and more than one raster group.
COUNTS = [1, 8, 9, 16, 17, 33, 41, 49, 57, 64, 65, 73, 81, 97, 113, 128]
COUNTS += [0, 129, 137, 265, 330, 4500]
HOPPER_KINDS = [INT4, Kind("int4", 32), Kind("int8", 64, True), Kind("bfloat16"), Kind("float16")]
HOPPER_KINDS += [FP8, NVFP4, MXFP4, ACT_ORDER]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", HOPPER_KINDS, ids=str)
def test_each_hopper_tile_and_split_k(force_backend, monkeypatch, kind, dtype):
    force_backend("hopper")
    from moefuse.backends.gpu.hopper import backend, plan

    # 9 and 5 blocks deep, and 18 M tiles for down: no split and no pass divides them evenly.
    layer = Layer(kind, (len(COUNTS), 1100, 600), "cuda")
    x, weights, ids = uneven_call(layer, COUNTS, dtype)
    expected = layer.expected(x, weights, ids)
    for *splits, cluster_size, lead in itertools.product((1, 2, 4), (1, 2, 4), (1, 2), (None, 1)):
        monkeypatch.setattr(plan, "choose_head_start", lambda *_, lead=lead: lead)
        monkeypatch.setattr(plan, "choose_cluster_size", lambda *_, size=cluster_size: size)
        monkeypatch.setattr(plan, "choose_split_k", lambda *_, last, splits=splits: splits[last])
        backend._layer_launcher.cache_clear()
        experts = copy.deepcopy(layer.experts)  # which has no launcher yet
        y = moefuse.fused_experts(x, experts, weights, ids)
        assert worst_row_error(y, expected) < tolerance(dtype), splits
        assert torch.equal(y, moefuse.fused_experts(x, experts, weights, ids)), splits
    backend._layer_launcher.cache_clear()


@pytest.mark.parametrize("kind", [INT4, ACT_ORDER, Kind("bfloat16"), Kind("float16")], ids=str)
def test_few_blocks_reuse_every_stage(force_backend, monkeypatch, kind):
    """Small enough for compute-sanitizer. On a whole card, no CTA would lap its ring."""
    force_backend("hopper")
    from moefuse.backends.gpu.hopper import backend, driver, plan

    device = driver.device(0)
    monkeypatch.setattr(device, "card", device.card._replace(multiprocessors=8))
    counts = [1, 9, 33, 49, 0, 137, *[3] * 13]
    layer = Layer(kind, (len(counts), 328, 392), "cuda")
    x, weights, ids = uneven_call(layer, counts)
    expected = layer.expected(x, weights, ids)
    for split_k, cluster_size, lead in (1, 1, 1), (1, 2, None), (2, 1, None), (4, 2, 1):
        monkeypatch.setattr(plan, "choose_cluster_size", lambda *_, size=cluster_size: size)
        monkeypatch.setattr(plan, "choose_split_k", lambda *_, last, split_k=split_k: split_k)
        monkeypatch.setattr(plan, "choose_head_start", lambda *_, lead=lead: lead)
        backend._layer_launcher.cache_clear()
        y = moefuse.fused_experts(x, copy.deepcopy(layer.experts), weights, ids)
        assert worst_row_error(y, expected) < tolerance(x.dtype), (split_k, cluster_size)
    backend._layer_launcher.cache_clear()


def check_pairs(monkeypatch, kind, dtype, counts, sizes):
    """Two consumers and four make each sum alike."""
    from moefuse.backends.gpu.hopper import backend, plan

    monkeypatch.setattr(plan, "may_pair", lambda *_: True)
    layer = Layer(kind, (len(counts), *sizes), "cuda", batch_invariant=True)
    x, weights, ids = uneven_call(layer, counts, dtype)
    results = []
    for pairs, lead in itertools.product((False, True), (None, 1)):
        monkeypatch.setattr(plan, "choose_pairs", lambda *_, pairs=pairs: pairs)
        monkeypatch.setattr(plan, "choose_head_start", lambda *_, lead=lead: lead)
        backend._layer_launcher.cache_clear()
        results.append(moefuse.fused_experts(x, copy.deepcopy(layer.experts), weights, ids))
    backend._layer_launcher.cache_clear()
    assert worst_row_error(results[0], layer.expected(x, weights, ids)) < tolerance(dtype)
    assert all(torch.equal(y, results[0]) for y in results)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(INT4, torch.bfloat16), (MXFP4, torch.bfloat16), (NVFP4, torch.float16)],
    ids=str,
)
def test_each_paired_tile(force_backend, monkeypatch, kind, dtype):
    force_backend("hopper")
    check_pairs(monkeypatch, kind, dtype, [*COUNTS, 145, 153, 160, 161], (1160, 600))


def test_few_blocks_reuse_every_stage_in_pairs(force_backend, monkeypatch):
    force_backend("hopper")
    from moefuse.backends.gpu.hopper import driver

    device = driver.device(0)
    monkeypatch.setattr(device, "card", device.card._replace(multiprocessors=8))
    check_pairs(monkeypatch, INT4, torch.bfloat16, [1, 65, 0, 153, 170, *[3] * 5], (328, 392))


@pytest.mark.parametrize("top_k", [1, 13])
def test_discarding_the_slots_changes_no_result(force_backend, monkeypatch, top_k):
    force_backend("hopper")
    from moefuse.backends.gpu.hopper import backend, plan

    layer = Layer(INT4, (16, 320, 128), "cuda")
    x, weights, ids = layer.inputs(203, top_k, torch.bfloat16)
    ids[::7, 0] = -1
    kept = moefuse.fused_experts(x, layer.experts, weights, ids)
    monkeypatch.setattr(plan, "discards_slots", lambda *_: True)
    backend._layer_launcher.cache_clear()
    y = moefuse.fused_experts(x, copy.deepcopy(layer.experts), weights, ids)
    backend._layer_launcher.cache_clear()
    assert torch.equal(y, kept)


def check_8_bit_choices(monkeypatch, kind, element, counts, sizes, choices):
    from moefuse.backends.gpu.hopper import backend, plan

    layer = Layer(kind, (len(counts), *sizes), "cuda", activation_dtype=element)
    x, weights, ids = uneven_call(layer, counts)
    results = []
    for halves, cluster_size, lead in choices:
        monkeypatch.setattr(plan, "halves_items", lambda *_, halves=halves: halves)
        monkeypatch.setattr(plan, "choose_cluster_size", lambda *_, size=cluster_size: size)
        monkeypatch.setattr(plan, "choose_head_start", lambda *_, lead=lead: lead)
        backend._layer_launcher.cache_clear()
        results.append(moefuse.fused_experts(x, copy.deepcopy(layer.experts), weights, ids))
    backend._layer_launcher.cache_clear()
    assert rounding_error(layer, results[0], x, weights, ids, element) < TOLERANCE
    assert all(torch.equal(y, results[0]) for y in results)


@pytest.mark.parametrize(("kind", "element"), PAIRS, ids=str)
# 18, 19 and 20 M tiles for down. Only the last lets its items be halved.
@pytest.mark.parametrize("sizes", [(1100, 600), (1160, 200), (1280, 300)], ids=str)
def test_each_hopper_tile_in_8_bits(force_backend, monkeypatch, kind, element, sizes):
    force_backend("hopper")
    choices = itertools.product((False, True), (1, 2), (None, 1))
    check_8_bit_choices(monkeypatch, kind, element, COUNTS, sizes, choices)


@pytest.mark.parametrize(("kind", "element"), MAIN_PAIRS, ids=str)
def test_few_blocks_reuse_every_stage_in_8_bits(force_backend, monkeypatch, kind, element):
    force_backend("hopper")
    from moefuse.backends.gpu.hopper import driver

    device = driver.device(0)
    monkeypatch.setattr(device, "card", device.card._replace(multiprocessors=8))
    counts = [1, 9, 65, 0, 137, *[3] * 13]
    check_8_bit_choices(
        monkeypatch, kind, element, counts, (456, 392), [(False, 1, None), (True, 2, 1)]
    )


@pytest.mark.parametrize(("kind", "element"), MAIN_PAIRS, ids=str)
@pytest.mark.parametrize("tokens", [8, 30, 200])  # one count for each N
def test_each_triton_tile_in_8_bits(force_backend, kind, element, tokens):
    force_backend("triton")
    layer = Layer(kind, (4, 1152, 2176), "cuda", activation_dtype=element)
    x, weights, ids = layer.inputs(tokens, 2, torch.bfloat16)
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    assert rounding_error(layer, y, x, weights, ids, element) < TOLERANCE


@pytest.mark.parametrize("kind", [INT4, NVFP4, Kind("bfloat16")], ids=str)
@pytest.mark.parametrize("tokens", [16, 32, 64, 128])
def test_each_triton_tile(force_backend, monkeypatch, kind, tokens):
    force_backend("triton")
    from moefuse.backends.gpu.triton import backend, plan

    def forced(sizes, slots, experts, target, *, may_split, quantizes):
        chosen = plan.plan_gemm(
            sizes, slots, experts, target, may_split=may_split, quantizes=quantizes
        )
        tiles = dataclasses.replace(chosen.tiles, n=tokens)
        is_small = may_split and tokens <= 32
        fields = {"n_tiles": slots // tokens + experts, "splits": 3 if is_small else 1}
        return dataclasses.replace(chosen, tiles=tiles, is_small=is_small, **fields)

    monkeypatch.setattr(backend, "plan_gemm", forced)
    layer = Layer(kind, (4, 1152, 640), "cuda")
    x, weights, ids = uneven_call(layer, [1, 0, 70, 300])
    y = moefuse.fused_experts(x, layer.experts, weights, ids)
    assert worst_row_error(y, layer.expected(x, weights, ids)) < tolerance(x.dtype)
