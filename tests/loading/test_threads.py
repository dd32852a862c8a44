"""Loading from several threads, and the number of threads under a CPU quota."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import PreTrainedModel, Qwen3MoeModel

import moefuse
from moefuse import backends, cgroups
from moefuse.backends.threads import respect_cpu_quota
from moefuse.cli import flags, ranks
from tests.support.models import save_random_model

pytestmark = pytest.mark.usefixtures("cpu_kernels")

IDS = torch.arange(3, 30)[None]


def test_two_threads_never_build_a_model_at_once(tmp_path, monkeypatch):
    def load(dtype):
        return moefuse.load(tmp_path, device="cpu", dtype=dtype)

    def waiting_for_company(model):
        with pytest.raises(threading.BrokenBarrierError):
            meeting.wait(0.3)

    save_random_model(tmp_path, "qwen3_moe")
    dtypes, meeting = ("bfloat16", "float16"), threading.Barrier(2)
    alone = [load(dtype)(IDS).logits for dtype in dtypes]
    before = torch.get_default_dtype(), torch.get_num_threads(), dict(vars(PreTrainedModel))
    monkeypatch.setattr(Qwen3MoeModel, "post_init", waiting_for_company)
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(load, dtypes))
    assert (torch.get_default_dtype(), torch.get_num_threads(), vars(PreTrainedModel)) == before
    assert all(map(torch.equal, alone, (model(IDS).logits for model in models)))


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Sets up cgroups on a host of 64 cores, and gives the thread counts that were set."""
    counts = [64]
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    respect_cpu_quota.cache_clear()
    backends.select.cache_clear()

    def make(files, own="0::/"):
        for name, text in (files | {"cgroup": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return counts

    return make


def v1(quota):
    return {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("files", "own", "threads"),
    [
        ({"cpu.max": "max 100000"}, "0::/", 64),
        ({"cpu.max": "450000 100000"}, "0::/", 4),
        ({"cpu.max": "20000 100000"}, "0::/", 1),
        ({"a/cpu.max": "100000 50000", "a/b/cpu.max": "800000 100000"}, "0::/a/b", 2),
        (v1(300_000), "3:cpuset:/\n2:cpu,cpuacct:/docker/abc", 3),
        (v1(-1), "2:cpu,cpuacct:/", 64),
    ],
)
def test_a_layer_runs_on_as_many_threads_as_the_quota_allows(container, files, own, threads):
    counts = container(files, own)
    moefuse.Linear.from_dense(torch.ones(8, 32), quantize="int8")
    assert counts[-1] == threads


def test_a_count_that_was_asked_for_stays(container, monkeypatch):
    counts = container({"cpu.max": "400000 100000"})
    flags.use_device("cpu", 48)
    moefuse.Linear.from_dense(torch.ones(8, 32), quantize="int8")
    assert counts[-1] == 48
    respect_cpu_quota.cache_clear()
    monkeypatch.setenv("OMP_NUM_THREADS", "48")
    flags.use_device("cpu", None)
    assert counts[-1] == 48


def test_ranks_share_the_quota(container):
    container({"cpu.max": "800000 100000"})
    assert ranks._environment(0, 2, "")["OMP_NUM_THREADS"] == "3"  # and one each for gloo
