"""Runs a function on several real processes, as the ranks of one job."""

import multiprocessing
import os
import signal
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.multiprocessing

from tests.support.interpreter import mend_interpreter

slow = pytest.mark.skipif(
    not os.environ.get("MOEFUSE_TEST_RANKS"), reason="slow; set MOEFUSE_TEST_RANKS=1"
)


def _be_rank(rank, count, folder, function, arguments):
    mend_interpreter()
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "_MOEFUSE_RENDEZVOUS": folder}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    signal.alarm(900)  # ranks that wait for each other must not hold up the tests for ever
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    torch.save(function(*arguments), Path(folder, f"result-{rank}"))
    torch.distributed.barrier()


def run_ranks(count, function, *arguments):
    """What `function` returns on each rank. Forking from one server saves importing each time."""
    multiprocessing.set_forkserver_preload(["moefuse.loading", "tests.support.models"])
    method = "spawn" if torch.cuda.is_available() else "forkserver"
    with tempfile.TemporaryDirectory() as folder:
        given = count, folder, function, arguments
        torch.multiprocessing.start_processes(_be_rank, given, count, start_method=method)
        return [torch.load(Path(folder, f"result-{r}"), weights_only=False) for r in range(count)]
