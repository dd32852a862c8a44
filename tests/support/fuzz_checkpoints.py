"""Damage small checkpoints at random: inspecting and loading may raise only CheckpointError.

    python -m tests.support.fuzz_checkpoints --seconds 600

Each case follows from its seed, so `--seed N --seconds 0` repeats one. Only Linux limits memory.
"""

import argparse
import collections
import contextlib
import itertools
import random
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import transformers

import moefuse
from moefuse.checkpoints import Checkpoint
from moefuse.loading.inspection import inspect_checkpoint
from moefuse.loading.options import Options
from tests.support import mutations
from tests.support.checkpoint_files import all_checkpoints, copy_of
from tests.support.models import save_random_model

MOST_SECONDS = 10  # of processor time, since the machine may be busy
MOST_BYTES = 1 << 30
# Unquantized ones, for their configs and their ways of stacking experts.
FAMILIES = ("granitemoe", "qwen3_next", "nemotron_h", "lfm2_moe", "minimax_m2", "olmoe", "llama")


class TooSlow(BaseException):
    """Not an Exception, so that nothing reports it as a fault of the checkpoint."""


@contextlib.contextmanager
def _limits():
    def stop(*_):
        raise TooSlow

    limits, statistics = resource.getrlimit(resource.RLIMIT_AS), Path("/proc/self/statm")
    if statistics.exists():
        in_use = int(statistics.read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + MOST_BYTES, limits[1]))
    handler, threads = signal.signal(signal.SIGPROF, stop), torch.get_num_threads()
    torch.set_num_threads(1)  # each thread would reserve addresses of its own
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, limits)
        torch.set_num_threads(threads)


READERS = {
    "inspect": lambda folder: inspect_checkpoint(Checkpoint(folder, None), Options(device="cpu")),
    "load": lambda folder: moefuse.load(folder, device="cpu"),
}


def refusal(reader, folder):
    """The CheckpointError, or None if the checkpoint was accepted. Anything else is raised."""
    try:
        with _limits(), warnings.catch_warnings(action="ignore"):
            READERS[reader](folder)
    except moefuse.CheckpointError as error:
        cause = error.__context__
        if isinstance(cause, MemoryError) or "can't allocate memory" in str(cause):
            raise AssertionError("refused only after trying to allocate") from error
        return error
    return None


def fuzz(sources, seeds):
    """How often each outcome came, and for each kind of fault a report of its first case."""
    outcomes, faults = collections.Counter(), {}
    for seed in seeds:
        chance = random.Random(seed)
        with tempfile.TemporaryDirectory() as scratch:
            folder = copy_of(chance.choice(sources), Path(scratch))
            (folder / "expected.safetensors").unlink(missing_ok=True)
            changes = mutations.damage(chance, folder)
            for reader in READERS:
                try:
                    outcome = "accepted" if refusal(reader, folder) is None else "refused"
                except (Exception, TooSlow) as error:
                    outcome, frames = "fault", traceback.extract_tb(error.__traceback__)
                    ours = [each for each in frames if "/moefuse/" in each.filename] or frames
                    kind = type(error), ours[-1].filename, ours[-1].lineno
                    places = " > ".join(f"{Path(f.filename).name}:{f.lineno}" for f in ours[-3:])
                    case = f"seed {seed}, {reader} of {folder.name}: {changes}"
                    faults.setdefault(kind, f"{case}\n    {places}: {error!r:.200}")
                outcomes[f"{reader} {outcome}"] += 1
    return outcomes, list(faults.values())


def _seeds(first, seconds):
    deadline = time.monotonic() + seconds
    yield first
    yield from itertools.takewhile(
        lambda _: time.monotonic() < deadline, itertools.count(first + 1)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    with tempfile.TemporaryDirectory() as scratch:
        generated = [Path(scratch, family) for family in FAMILIES]
        torch.manual_seed(0)
        for folder in generated:
            save_random_model(folder, folder.name)
        seeds = _seeds(arguments.seed, arguments.seconds)
        outcomes, faults = fuzz(all_checkpoints() + generated, seeds)
    print(*faults, dict(sorted(outcomes.items())), sep="\n")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
