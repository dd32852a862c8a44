"""What goes where, on a card and a host that are only described."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import moefuse
from moefuse.checkpoints import Checkpoint
from moefuse.loading import Options, footprint, inspect_checkpoint, placement
from moefuse.loading.outline import Outline
from moefuse.runtime import memory, sizing
from moefuse.runtime.cache import CacheLayout
from moefuse.runtime.requests import Limits, Request
from moefuse.runtime.scheduler import Scheduler
from moefuse.runtime.sequence import Sequence
from moefuse.spec import Shard
from moefuse.units import parse_bytes

GB = 10**9
QWEN = Path(__file__).parents[2] / "benchmarks/configs/qwen3-30b-a3b"
# 48 layers of 128 experts, with half a byte for each weight and 3 for each group of 128.
EXPERTS = 48 * 128 * 3 * 2048 * 768 * 67 // 128
TOKEN = 48 * 2 * 4 * 128 * 2  # of the key-value cache


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Takes the free GB of the card, of the host and of its swap. Gives PyTorch's allowed share."""
    share = [1.0]

    def describe(card, host=64, swap=0):
        answers = {
            "is_available": True,
            "device_count": 1,
            "current_device": 0,
            "get_device_properties": SimpleNamespace(is_integrated=False, uuid=0, name="a card"),
            "mem_get_info": (card * GB, card * GB),
            "memory_reserved": 0,
            "memory_allocated": 0,
            "empty_cache": None,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: share[-1])
        monkeypatch.setattr(
            torch.cuda, "set_per_process_memory_fraction", lambda new, _: share.append(new)
        )
        monkeypatch.setenv("MOEFUSE_BACKEND", "reference")
        (tmp_path / "meminfo").write_text(f"MemAvailable: {host * GB}\nSwapFree: {swap * GB}\n")
        monkeypatch.setattr(memory, "_PROC", tmp_path)
        monkeypatch.setattr("moefuse.cgroups.own_folders", lambda _: [])
        return share

    return describe


@pytest.fixture(scope="module")
def outline():
    return Outline(Checkpoint(QWEN, None))


def place(outline, quantize="int4-g128", ranks=1, needed=0, **given):
    options = Options(quantize=quantize, **given).needing(needed)
    options.shard = Shard(0, ranks)
    return footprint.place_weights(Checkpoint(QWEN, None), outline, options, random_weights=True)


def test_a_model_that_fits_stays_on_the_card(machine, outline):
    machine(card=24)
    assert place(outline) is None and place(outline, serves=True) is None


@pytest.mark.parametrize("card", [6, 16])
def test_the_rest_of_the_card_caches_experts(machine, outline, card):
    machine(card)
    placed = place(outline)
    assert placed.experts == EXPERTS and 1.7 * GB < placed.others < 1.8 * GB
    assert placed.others + placed.expert_cache + placed.context + placed.spare == card * GB
    assert 4096 * TOKEN < placed.context <= 33_000 * TOKEN < 4 * placed.expert_cache


def test_a_context_that_is_asked_for_comes_before_the_cache(machine, outline):
    machine(card=8)
    assert place(outline, limits=Limits(40_000)).context > 40_000 * TOKEN
    assert place(outline, limits=Limits(kv_cache_memory_bytes=GB), serves=True).context == GB


def test_a_context_that_is_asked_for_can_move_the_experts(machine, outline):
    machine(card=20)
    assert place(outline, limits=Limits(20_000)) is None
    assert place(outline, limits=Limits(22_000)).context > 22_000 * TOKEN


def test_a_known_prompt_gets_room_and_takes_none_away(machine, outline):
    machine(card=8)
    usual = place(outline)
    assert usual.context > 10_000 * TOKEN and place(outline, needed=5000) == usual
    assert place(outline, needed=36_000).context > 36_000 * TOKEN
    machine(card=20)
    assert place(outline, needed=20_000) is None
    assert place(outline, needed=22_000).context > 22_000 * TOKEN


def test_load_takes_the_length_of_a_context(machine, monkeypatch):
    def stop(checkpoint, outline, options, random_weights):
        raise LookupError(footprint.place_weights(checkpoint, outline, options, True))

    machine(card=8)
    monkeypatch.setattr("moefuse.loading.loader.place_weights", stop)
    with pytest.raises(LookupError) as stopped:
        moefuse.load(QWEN, quantize="int4-g128", max_model_len=36_000)
    assert stopped.value.args[0].context == pytest.approx(36_000 * TOKEN, rel=0.01)
    with pytest.raises(ValueError, match="max_model_len must be at least 1"):
        moefuse.load(QWEN, max_model_len=0)


def test_weights_that_fit_with_nothing_to_spare(machine, outline):
    machine(card=17, host=8)
    with pytest.warns(UserWarning, match="too little for a context.*on the host needs"):
        assert place(outline) is None
    with pytest.raises(MemoryError, match=r"too little for a context.*on the host needs"):
        place(outline, serves=True)


def test_a_limit_that_is_too_low_names_one_that_is_not(machine, outline):
    machine(card=80)
    with pytest.raises(ValueError, match="that CUDA itself takes"):
        Options(gpu_memory="16")
    with memory.limited(torch.device("cuda:0"), 4 * GB), pytest.raises(MemoryError) as refusal:
        place(outline, gpu_memory="4GB")
    enough = re.search(r"a gpu_memory of (\S+GB)", str(refusal.value))[1]
    with memory.limited(torch.device("cuda:0"), parse_bytes("it", enough)):
        assert place(outline, gpu_memory=enough) is not None


@pytest.mark.parametrize(("card", "scores"), [(5, 256), (12, None)])
def test_a_resident_server_short_of_memory_scores_fewer_tokens_at_once(machine, card, scores):
    machine(card)
    layout, device = CacheLayout({None: TOKEN}), torch.device("cuda:0")
    runner = SimpleNamespace(layout=layout, device=device, vocabulary=151_936, expert_cache=None)
    sizes = sizing.for_serving(runner, Limits(16_000), 40_000, Shard())
    assert (sizes.max_model_len, sizes.scored_budget) == (16_000, scores)


def test_an_engine_gets_the_context_that_was_set_aside(machine):
    machine(card=2)  # libraries have taken some of the spare bytes by then
    experts = SimpleNamespace(context_bytes=8192 * TOKEN, spare_bytes=int(1.5 * GB))
    layout, device = CacheLayout({None: TOKEN}), torch.device("cuda:0")
    runner = SimpleNamespace(layout=layout, device=device, vocabulary=9, expert_cache=experts)
    assert sizing.for_serving(runner, Limits(8000), 40_000, Shard()).token_budget > 4096
    assert sizing.for_call(runner, 1, 40_000, 1, Shard()).max_model_len == 8192 - 32


def served_sizes(outline, limits):
    placed = place(outline, limits=limits, serves=True)
    experts = SimpleNamespace(context_bytes=placed.context, spare_bytes=placed.spare)
    layout = placement.foresee_layout(outline.config, torch.bfloat16)
    device = torch.device("cuda:0")
    runner = SimpleNamespace(layout=layout, device=device, vocabulary=9, expert_cache=experts)
    return sizing.for_serving(runner, limits, 40_000, Shard())


def test_a_server_with_a_short_context_holds_several(machine, outline):
    machine(card=16)
    assert served_sizes(outline, Limits(4096)).tokens >= 6 * 4096
    assert served_sizes(outline, Limits(4096, max_num_seqs=1)).tokens < 2 * 4096


@pytest.mark.filterwarnings("ignore:the key-value cache holds")
@pytest.mark.parametrize("length", [None, 4096])
def test_sequences_that_are_asked_for_get_their_states(machine, outline, monkeypatch, length):
    layout = CacheLayout({None: TOKEN}, state_bytes=160_000_000)
    monkeypatch.setattr(placement, "foresee_layout", lambda *_: layout)
    machine(card=16)
    sizes = served_sizes(outline, Limits(length, max_num_seqs=6))
    assert sizes.max_num_seqs == 6 and sizes.max_model_len >= 4096
    # Too many are cut down, and move no experts off a card that holds them.
    assert 6 <= served_sizes(outline, Limits(length, max_num_seqs=256)).max_num_seqs < 256
    machine(card=32)
    assert place(outline, limits=Limits(length, max_num_seqs=256), serves=True) is None


def test_prompts_that_come_together_share_one_pass_over_the_bus(machine, outline):
    machine(card=16)
    scheduler = Scheduler(served_sizes(outline, Limits(4096)), resumes=True)
    for id in range(2):
        scheduler.waiting.append(Sequence(Request(id, [id] * 2000, 1), [id] * 2000))
    assert [chunk.count for chunk in scheduler.schedule()] == [2000, 2000]


def test_a_server_keeps_to_its_share_of_the_card(machine, outline):
    machine(card=24)
    placed = place(outline, limits=Limits(gpu_memory_utilization=0.5), serves=True)
    assert placed.others + placed.expert_cache + placed.context + placed.spare == 12 * GB


@pytest.mark.parametrize(
    ("sizes", "quantize", "message"),
    [
        ((3, 64), "int4-g128", r"3\.00 GB is available on cuda:0.*still needs 3\.\d\d GB"),
        ((8, 12, 64), "int4-g128", r"on the host needs at least 15\.17 GB.*only 12\.00 GB"),
        ((8, 20), None, r"on the host needs at least 57\.98 GB.*as it loads \(--quantize int4\)"),
    ],
)
def test_what_fits_neither_is_refused(machine, outline, sizes, quantize, message):
    machine(*sizes)
    with pytest.raises(MemoryError, match=message):
        place(outline, quantize)


def test_several_ranks_are_refused(machine, outline, monkeypatch):
    machine(card=6)
    monkeypatch.setattr("moefuse.distributed.group.from_each", lambda own: [own])
    with pytest.raises(MemoryError, match="in host memory only with a single rank"):
        place(outline, ranks=2)


def test_inspect_foresees_it_within_the_limit(machine, command):
    shares = machine(card=80)
    arguments = "inspect", QWEN, "--quantize", "int4-g128", "--gpu-memory", "8GB"
    report = json.loads(command(*arguments, "--json")[1])
    experts, *on_card = report["placement"].values()
    assert experts == EXPERTS and sum(on_card) == 7 * GB  # the driver has the eighth
    assert report["cache"]["context"] == pytest.approx(
        report["placement"]["context"] / TOKEN, abs=64
    )
    assert shares == [1, 7 / 80, 1]
    assert "Placement   15.17 GB of experts in host memory" in command(*arguments)[1]


def test_inspect_foresees_a_server_that_alone_moves_its_experts(machine, outline, command):
    machine(card=20)
    arguments = "inspect", QWEN, "--quantize", "int4-g128"
    served = place(outline, serves=True).describe()
    assert f"Serve, chat {served}" in (text := command(*arguments)[1]) and "Placement" not in text
    report = json.loads(command(*arguments, "--max-model-len", 30_000, "--json")[1])
    assert report["placement"] == vars(place(outline, limits=Limits(30_000)))
    assert report["cache"]["context"] == 30_000


def test_inspect_says_why_there_is_no_placement(machine):
    machine(card=8, host=12)
    with pytest.warns(UserWarning, match=r"too little room.*on the host needs at least 15\.17 GB"):
        report = inspect_checkpoint(Checkpoint(QWEN, None), Options(quantize="int4-g128"))
    assert report["placement"] is None


def test_limits_end_in_any_order(machine):
    shares, device = machine(card=10), torch.device("cuda:0")
    first, second = memory.limited(device, 3 * GB), memory.limited(device, 6 * GB)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert shares == [1, 0.2, 0.2, 0.5, 1]


def test_sizes():
    given = "16GB", "1.5 GiB", "800mb", "2G", "123", 7
    assert [parse_bytes("it", each) for each in given] == [16 * GB, 3 << 29, 8e8, 2 * GB, 123, 7]
    for wrong in "", "GB", "-1GB", "16 gigs", "1e9", -1:
        with pytest.raises(ValueError, match="must be a size"):
            parse_bytes("it", wrong)
    with pytest.raises(TypeError, match="not float"):
        parse_bytes("it", 0.9)
    with pytest.raises(ValueError, match="gpu_memory limits a GPU"):
        moefuse.load(QWEN, device="cpu", gpu_memory="16GB")
