"""Commands and programs on several ranks, started as a user starts them, and how they end."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from unittest import mock

import pytest

import moefuse
from moefuse.cli.ranks import finish
from tests.support.checkpoint_files import add_tokenizer, change_tensors
from tests.support.models import greedy_tokens, save_random_model
from tests.support.processes import MOEFUSE, said, start_process
from tests.support.ranks import slow

pytestmark = pytest.mark.usefixtures("cpu_kernels")
TWO_RANKS = "--device", "cpu", "--tensor-parallel-size", "2"
STARTING_SECONDS = 180
# Rank 1 does what the last argument says, while rank 0 runs the model or sits idle.
PROGRAM = """
import os, signal, sys, time, torch, moefuse
folder, first, second = sys.argv[1:]
model = moefuse.load(folder, device="cpu", tensor_parallel_size=2)
ids = torch.tensor([[5, 6]])
model(ids)
print(os.getpid(), flush=True)
exec(second if os.environ["RANK"] == "1" else first)
"""


@pytest.fixture
def model(tmp_path):
    """Its folder, and its answer to "w5 w6 w7"."""
    stock = save_random_model(
        tmp_path, "qwen2_moe", eos_token_id=None, max_position_embeddings=9999
    )
    add_tokenizer(tmp_path, 96)
    return tmp_path, " ".join(f"w{token}" for token in greedy_tokens(stock, [5, 6, 7], 8))


@pytest.fixture
def start():
    started = []

    def run(*command, **options):
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        started.append(start_process(*command, env=environment, **options))
        return started[-1]

    yield run
    for process in started:
        if process.poll() is None:
            for child in children_of(process):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, signal.SIGKILL)
            process.kill()
        process.communicate()


def children_of(process):
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True)
    pairs = (map(int, line.split()) for line in listing.splitlines())
    return sorted(child for child, parent in pairs if parent == process.pid)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def two_machines(start, *command):
    """The documented command, with both agents on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"
    meeting = "--master-addr=127.0.0.1", f"--master-port={port}"
    return [start(*torchrun, f"--node-rank={node}", *meeting, *command) for node in range(2)]


def generate(folder, count=8, prompt="w5 w6 w7"):
    return "generate", folder, prompt, "--max-new-tokens", count, *TWO_RANKS


@slow
def test_generate_starts_its_ranks_and_answers_once(start, model):
    folder, answer = model
    stop = answer[answer.index(" ", 14) :]  # every rank must end there
    (folder / "generation_config.json").write_text(json.dumps({"stop_strings": stop}))
    process = start(*MOEFUSE, *generate(folder, 99, "-"), stdin=subprocess.PIPE)
    output, report = process.communicate("w5 w6 w7\n", timeout=STARTING_SECONDS)
    assert (process.returncode, output.strip()) == (0, answer.partition(stop)[0]), report
    fallback, _, backend, _ = said(report)
    assert "slower, because the model is split" in fallback
    assert "2 ranks by tensor" in backend


@slow
def test_bench_latency_by_expert(start, model):
    lengths = "--input-len", 4, "--output-len", 3, "--num-iters", 2
    weights = "--load-format", "dummy", "--quantize", "int4"
    split = *TWO_RANKS, "--enable-expert-parallel"
    process = start(*MOEFUSE, "bench", "latency", model[0], *lengths, *weights, *split, "--json")
    output, report = process.communicate(timeout=STARTING_SECONDS)
    assert process.returncode == 0, report
    (row,) = json.loads(output)["rows"]
    assert "2 ranks by expert" in row["backend"]
    assert 0 < row["share_of_floor"] < 1


@slow
def test_a_fault_that_one_rank_meets_is_reported_once(start, model):
    name = "model.layers.0.mlp.experts.3.up_proj.weight"
    change_tensors(model[0], lambda tensors: tensors.update({name: tensors[name][:-1]}))
    process = start(*MOEFUSE, *generate(model[0]), "--enable-expert-parallel")
    _, report = process.communicate(timeout=STARTING_SECONDS)
    assert process.returncode == 1
    (line,) = said(report)
    assert line.startswith(f"moefuse: error: rank 1: {name} must have the shape")


@slow
@pytest.mark.parametrize(
    ("victim", "number", "status", "message"),
    [
        (1, signal.SIGKILL, 1, "moefuse: error: rank 1 was killed by SIGKILL"),
        ("launcher", signal.SIGKILL, -signal.SIGKILL, None),
        ("launcher", signal.SIGINT, 130, None),
    ],
    ids=["rank", "launcher", "ctrl-c"],
)
def test_no_local_rank_outlives_the_others(start, model, victim, number, status, message):
    process = start(*MOEFUSE, *generate(model[0], 9000))
    assert process.stdout.read(1), process.stderr.read()
    ranks = children_of(process)
    assert len(ranks) == 2
    os.kill(process.pid if victim == "launcher" else ranks[victim], number)
    _, report = process.communicate(timeout=20)  # the ranks hold these pipes too
    assert process.returncode == status
    assert ("error" not in report) if message is None else (message in report.splitlines()[-1])
    time.sleep(0.5)
    assert not any(map(is_running, ranks))


def test_local_ranks_cannot_share_one_gpu(command):
    status, *_ = command("generate", "model", "prompt", "--device", "cuda:1", "-tp", 2)
    assert "CUDA_VISIBLE_DEVICES" in status


@pytest.mark.parametrize(("status", "told"), [(0, None), (130, "it exited with status 130")])
def test_other_machines_hear_of_an_interrupted_rank(status, told):
    with (
        mock.patch("moefuse.cli.ranks._rank", 0),
        mock.patch("moefuse.distributed.group.leave") as leave,
        mock.patch("os._exit") as end,
    ):
        finish(status)
    leave.assert_called_once_with(told)
    end.assert_called_once_with(status)


def test_other_machines_hear_of_an_exit_while_loading(model):
    with (
        mock.patch("moefuse.loading.loader.Outline", side_effect=SystemExit),
        mock.patch("moefuse.distributed.group.leave") as leave,
        pytest.raises(SystemExit),
    ):
        moefuse.load(model[0], device="cpu")
    leave.assert_called_once_with("it exited in the middle of a call")


@slow
def test_generate_on_two_machines(start, model):
    folder, answer = model
    agents = two_machines(start, "-m", "moefuse", *generate(folder))
    outputs, reports = zip(*(a.communicate(timeout=STARTING_SECONDS) for a in agents), strict=True)
    assert [agent.returncode for agent in agents] == [0, 0], reports
    assert [output.strip() for output in outputs] == [answer, ""]


@slow
def test_a_model_that_one_machine_lacks(start, model):
    """Its rank fails before it has loaded anything, and the other must not wait for it."""
    program = model[0] / "program.py"
    program.write_text(
        PROGRAM.replace("load(folder", "load(folder + '/x' * int(os.environ['RANK'])")
    )
    agent, _ = two_machines(start, program, model[0], "pass", "pass")
    _, report = agent.communicate(timeout=STARTING_SECONDS)
    assert agent.returncode
    assert f"rank 1 failed: CheckpointError: {model[0]}/x is neither a folder" in report


@slow
@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("time.sleep(600)", "raise OSError('disk full')", "rank 1 failed: OSError: disk full"),
        ("model(ids)", "os.kill(os.getpid(), signal.SIGKILL)", "rank 1 has died"),
        ("model(ids)", "sys.exit()", "rank 1 has exited"),
        # As when a machine loses power: no connection closes.
        ("model(ids)", "os.kill(os.getpid(), signal.SIGSTOP)", "rank 1 has died or stopped"),
        ("time.sleep(5)", "pass", None),
    ],
    ids=["raises", "killed", "leaves", "silent", "ends-first"],
)
def test_a_rank_on_another_machine_ends(start, model, first, second, cause):
    program = model[0] / "program.py"
    program.write_text(PROGRAM)
    agent, _ = two_machines(start, program, model[0], first, second)
    rank = int(agent.stdout.readline() or pytest.fail(agent.stderr.read()))
    since = time.monotonic()
    _, report = agent.communicate(timeout=60)
    print(f"{cause}: {time.monotonic() - since:.1f} s")
    assert (agent.returncode == 0) if cause is None else (agent.returncode and cause in report), (
        report
    )
    assert not is_running(rank)
