"""The default number of CPU threads."""

import functools
import os

import torch

from moefuse import cgroups

_MOST_THREADS_PER_CORE = 2


@functools.cache  # once, so that whatever is set afterwards stays
def respect_cpu_quota() -> None:
    """PyTorch starts a thread for each core of the host, however few a container may use."""
    quota, threads = cgroups.cpu_quota(), torch.get_num_threads()
    if quota is None or quota >= threads or {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & {*os.environ}:
        return
    # PyTorch does not tell whether its count was set, but one below the cores' is not its own.
    if threads >= len(os.sched_getaffinity(0)) // _MOST_THREADS_PER_CORE:
        torch.set_num_threads(quota)
