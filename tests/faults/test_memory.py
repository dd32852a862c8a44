"""What cannot fit is refused beforehand, with the sizes and the way out; what can is not."""

import re
import resource
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import moefuse
from moefuse.checkpoints import Checkpoint
from moefuse.checkpoints.index import Index
from moefuse.hf.planning import lone_engine, serving_engine
from moefuse.loading import Options, footprint, load_checkpoint
from moefuse.loading.inspection import Survey
from moefuse.loading.outline import Outline
from moefuse.runtime import memory
from moefuse.runtime.requests import Limits
from tests.support.cases import gpu_if_any
from tests.support.checkpoint_files import FIXTURES, all_checkpoints, change_config, copy_of
from tests.support.models import save_random_model
from tests.support.ranks import run_ranks, slow

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint asks")

CPU, GB = torch.device("cpu"), 10**9
MIXTRAL = Path(__file__).parents[2] / "benchmarks/configs/mixtral-8x7b/config.json"
MEMINFO = f"MemTotal: 99000000 kB\nMemAvailable: {64 * GB // 1024} kB\nSwapFree: {{}} kB\n"


def v2(folder, limit, swap="max"):
    stat = f"anon {GB}\nactive_file {GB}\ninactive_file {GB}\n"
    files = {"max": limit, "current": 3 * GB, "stat": stat, "swap.max": swap, "swap.current": 0}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


V1 = {
    "memory/memory.limit_in_bytes": 8 * GB,
    "memory/memory.usage_in_bytes": 3 * GB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GB}\n",
}
# The process's cgroup, the cgroups' files, free swap, and the memory that can be had.
MACHINES = {
    "no-limit": ("0::/a", v2("a", "max"), 0, 64),
    "swap": ("0::/", {}, 16, 80),
    "cached-files-are-free": ("0::/a", v2("a", 8 * GB), 0, 7),
    "a-parents-limit": ("0::/a/b", v2("a", 8 * GB) | v2("a/b", 32 * GB), 0, 7),
    "limited-swap": ("0::/", v2(".", 8 * GB, swap=2 * GB), 16, 9),
    "v1-in-a-container": ("5:cpu:/x\n4:memory:/docker/abc", V1, 0, 7),
}


@pytest.mark.parametrize(("own", "files", "swap", "free"), MACHINES.values(), ids=MACHINES)
def test_what_a_machine_has_left(tmp_path, monkeypatch, own, files, swap, free):
    files = files | {"meminfo": MEMINFO.format(swap * GB // 1024), "self/cgroup": own}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr("moefuse.cgroups._MEMBERSHIP", tmp_path / "self/cgroup")
    monkeypatch.setattr("moefuse.cgroups._ROOT", tmp_path)
    assert min(pool.free for pool in memory.pools(CPU)) == free * GB


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux")
def test_a_limit_on_the_address_space(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1, 1))
    assert "ulimit" in memory.shortage(1, CPU).describe("it")


@gpu_if_any
def test_a_model_larger_than_any_machine(tmp_path):
    """Nothing is mocked: 1024 experts of 65,536 by 1,048,576."""
    shutil.copy(MIXTRAL, tmp_path)
    sizes = {"num_local_experts": 1024, "hidden_size": 1 << 16, "intermediate_size": 1 << 20}
    change_config(tmp_path, lambda config: config.update(sizes, num_hidden_layers=1))
    options = Options()
    with pytest.raises(MemoryError, match=r"needs at least 422\.\d\d TB of memory, but only"):
        load_checkpoint(Checkpoint(tmp_path, None), options, random_weights=True)


@pytest.fixture
def leave(monkeypatch, cpu_kernels):
    def leave(free):
        monkeypatch.setattr(memory, "pools", lambda device: [memory.Pool((), free, "here")])

    return leave


def held_bytes(model):
    storages = (each.untyped_storage() for each in (*model.parameters(), *model.buffers()))
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def check_threshold(load, leave, monkeypatch):
    held = held_bytes(load())
    leave(held)
    load()
    leave(int(0.7 * held))  # these tiny layers are up to a quarter padding
    monkeypatch.delattr(Index, "read")
    with pytest.raises(MemoryError, match=r"needs at least .*B of memory, but only .* here; free"):
        load()


@pytest.mark.parametrize("folder", all_checkpoints(), ids=lambda folder: folder.name)
def test_a_checkpoint_loads_in_what_it_takes_and_no_less(leave, monkeypatch, folder):
    check_threshold(lambda: moefuse.load(folder, device="cpu"), leave, monkeypatch)


@pytest.mark.parametrize("random_weights", [False, True])
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_so_does_one_that_is_quantized_or_made_up(
    leave, monkeypatch, tmp_path, quantize, random_weights
):
    save_random_model(tmp_path, "granitemoe").bfloat16().save_pretrained(tmp_path)
    checkpoint, options = (
        Checkpoint(tmp_path, None),
        Options(device="cpu", quantize=quantize),
    )

    def load():
        return load_checkpoint(checkpoint, options, random_weights=random_weights)

    check_threshold(load, leave, monkeypatch)


def test_wrong_sizes_in_the_config_are_not_blamed_on_memory(leave, tmp_path):
    folder = copy_of(FIXTURES / "gptq_qwen2_moe_4b", tmp_path)
    change_config(folder, lambda config: config.update(moe_intermediate_size=1 << 19))
    leave(10**8)
    with pytest.raises(moefuse.CheckpointError):
        moefuse.load(folder, device="cpu")


def test_a_file_too_large_to_map(leave, monkeypatch):
    monkeypatch.setattr("moefuse.checkpoints.index.safe_open", Mock(side_effect=MemoryError))
    leave(1000)
    with pytest.raises(MemoryError, match=r"needs at least .* only 1\.00 kB"):
        moefuse.load(FIXTURES / "gptq_qwen2_moe_4b", device="cpu")


@pytest.mark.parametrize(
    ("free", "ways"),
    [
        (60, ["quantize it as it loads (--quantize int8)", "size 2)"]),
        (30, ["quantize it as it loads (--quantize int4)", "size 2 --quantize int8)"]),
        (10, ["size 4 --quantize int4)"]),
        (1, []),
    ],
)
def test_only_the_ways_that_fit_are_offered(leave, free, ways):
    """Mixtral takes 93 GB in 16 bits, 48 GB in int8 and 26 GB in int4."""
    leave(free * GB)
    with pytest.raises(MemoryError) as refusal:
        load_checkpoint(
            Checkpoint(MIXTRAL.parent, None), Options(device="cpu"), random_weights=True
        )
    offered = "".join(f"[^)]*{re.escape(way)}, " for way in ways)
    assert re.fullmatch(
        rf".* needs at least 93.41 GB of memory, but only {free}.00 GB is available here; "
        rf"free some memory, {offered}or take a smaller model",
        str(refusal.value),
    )


def shares_and_verdicts(folder):
    """For each way to split: the estimate, the truth, and whether 3 kinds of machine refuse."""
    results = []
    for by_expert in False, True:
        options = Options(device="cpu", tensor_parallel_size=2, expert_parallel=by_expert)
        checkpoint, real_pools = Checkpoint(folder, None), memory.pools
        held, outline = (
            held_bytes(load_checkpoint(checkpoint, options)),
            Outline(checkpoint),
        )
        least = footprint.least_bytes(
            Survey(outline, options, checkpoint, at_least=True), outline, options
        )
        rank, refusals = options.shard.rank, []
        # A machine each; one machine for both; a machine each, of which the second is small.
        for pool in ((rank,), held), ((), held), ((rank,), held >> rank):
            memory.pools = lambda device, pool=pool: [memory.Pool(*pool, "here")]
            try:
                footprint.place_weights(checkpoint, outline, options, False)
                refusals.append(None)
            except MemoryError as error:
                refusals.append("for 2 ranks" in str(error))
        memory.pools = real_pools
        results.append((0.75 < least / held <= 1, refusals))
    return results


@slow
def test_each_rank_needs_its_share_and_all_refuse_together(cpu_kernels):
    results = run_ranks(2, shares_and_verdicts, FIXTURES / "gptq_qwen2_moe_4b")
    assert results == [[(True, [None, True, False])] * 2] * 2


# What a cache must hold for 416 tokens and a page for padding: layers, values, and their size.
CACHES = {
    "granitemoe": 448 * 2 * 128 * 2,  # the native step's, in float16
    "deepseek_v3": 448 * 2 * 80 * 2,  # a latent
    "qwen3_next": 448 * 128 * 2 + 2 * 4 * (3 * 48 + 16 * 16) * 4,  # and two recurrent states
    "mistral4": 448 * 2 * 80 * 4,  # the general path's, in float32
}


@pytest.mark.parametrize(("family", "needed"), CACHES.items())
def test_a_context_that_cannot_fit(leave, tmp_path, family, needed):
    save_random_model(tmp_path, family)
    model = moefuse.load(tmp_path, device="cpu", quantize="int8")
    leave(needed)
    assert lone_engine(model, 416, 10**10).sizes.max_model_len == 416  # an answer may end at once
    with pytest.raises(MemoryError, match="cache of 448 tokens"):
        lone_engine(model, 417, 417)
    leave(needed - 1)
    with pytest.raises(MemoryError, match=f"416 tokens needs at least {needed / 1e3:.2f} kB"):
        lone_engine(model, 416, 416)


def test_a_sliding_window_bounds_its_layers_cache(leave, tmp_path):
    save_random_model(tmp_path, "gpt_oss")
    model = moefuse.load(tmp_path, device="cpu")
    leave((100_000 + 3000) * 128 * 4)  # all tokens in one layer, and about a step's in the other
    assert lone_engine(model, 100_000, 100_000).sizes.max_model_len == 100_000


def test_a_servers_cache_shrinks_to_fit_unless_its_size_was_asked_for(leave, tmp_path):
    save_random_model(tmp_path, "granitemoe")
    model = moefuse.load(tmp_path, device="cpu")
    leave(4 << 20)  # a token takes 1024 bytes
    assert serving_engine(model, Limits()).sizes.tokens == 2048 - 32
    for limits in Limits(8192), Limits(kv_cache_memory_bytes=8 << 20):
        with pytest.raises(
            MemoryError, match=r"8\d{3} tokens needs at least 8\.\d\d MB.*--max-model"
        ):
            serving_engine(model, limits)
