"""Runs a command on several ranks: starts the local ones, and ends them all if one fails."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NoReturn, TextIO

from moefuse import cgroups
from moefuse.cli import interruption
from moefuse.spec import RENDEZVOUS

_POLL_SECONDS = 0.05
_SETTLING_SECONDS = 1  # a rank that dies drops its connections before it can be waited for
GRACE_SECONDS = 30
_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_LIFELINE = "_MOEFUSE_LIFELINE"  # names a pipe whose other end the launcher holds

_rank: int | None = None  # of this process, if it is one of several


def are_started() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def start(count: int, device: str | None, grace: float) -> int:
    """Call first in a command, to get this process's rank. Rank 0 has the input and output.

    Unless torchrun has started the ranks, this runs the same command line in `count` new
    processes, and exits as they do. After a signal, rank 0 has `grace` seconds to finish.
    """
    global _rank
    if count == 1:
        return 0
    if not are_started():
        if device is not None and device.startswith("cuda:"):
            raise ValueError(
                f"{count} ranks cannot share --device {device}; leave it out, and choose the "
                "GPUs with CUDA_VISIBLE_DEVICES"
            )
        _launch(count, grace)
    _rank = int(os.environ["RANK"])
    interruption.before_exit.append(finish)
    if _LIFELINE in os.environ:
        threading.Thread(target=_follow_launcher, daemon=True).start()
    if _rank:
        sys.stdout = sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    return _rank


def finish(outcome: str | int | None) -> None:
    """Ends one of several ranks with a status or a failure, and does nothing in a lone process."""
    if _rank is None:
        return
    failure, status = (outcome, 1) if isinstance(outcome, str) else (None, outcome or 0)
    if failure is not None and RENDEZVOUS in os.environ:
        _failure_file(Path(os.environ[RENDEZVOUS]), _rank).write_text(failure)
    elif failure is not None:
        print(f"moefuse: error: {failure}", file=error_stream(), flush=True)
    if group := sys.modules.get("moefuse.distributed.group"):
        # Or Ctrl-C would pass for an orderly end, and other machines would go on waiting.
        group.leave(failure or (f"it exited with status {status}" if status else None))
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # a normal exit may wait for collectives that never end


def error_stream() -> TextIO:
    """Standard error, even on a rank whose output is not shown."""
    return sys.__stderr__ if _rank and sys.__stderr__ else sys.stderr


def _failure_file(folder: Path, rank: int) -> Path:
    return folder / f"failure-{rank}"


def _follow_launcher() -> None:
    """Its end of the pipe closes however it dies."""
    os.read(int(os.environ[_LIFELINE]), 1)
    os._exit(1)


def _launch(count: int, grace: float) -> NoReturn:
    processes: list[subprocess.Popen[bytes]] = []
    signals: list[int] = []
    interruption.stop_watching()
    for number in _FORWARDED:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: signals.append(number))
    command = [sys.executable, "-P", "-m", "moefuse", *sys.argv[1:]]
    lifeline, _ = os.pipe()
    with tempfile.TemporaryDirectory(prefix="moefuse-") as folder:
        try:
            for rank in range(count):
                # In a session of its own, so that Ctrl-C reaches rank 0 once and the others never.
                process = subprocess.Popen(
                    command,
                    env=_environment(rank, count, folder) | {_LIFELINE: str(lifeline)},
                    pass_fds=[lifeline],
                    stdin=subprocess.DEVNULL if rank else None,
                    stdout=subprocess.DEVNULL if rank else None,
                    start_new_session=True,
                )
                processes.append(process)
            was_signalled = _wait(processes, signals, grace)
            statuses = [process.poll() for process in processes]
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.wait()
        if was_signalled:
            status = processes[0].returncode
            sys.exit(128 - status if status < 0 else status)  # as a shell reports it
        sys.exit(_outcome(statuses, Path(folder)))


def _environment(rank: int, count: int, folder: str) -> dict[str, str]:
    cores = cgroups.usable_cores()
    loopback = "lo" if sys.platform == "linux" else "lo0"
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // count - 1)),  # gloo's own threads need a core
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    own = {name: str(value) for name, value in place.items()} | {RENDEZVOUS: folder}
    return defaults | dict(os.environ) | own


def _wait(processes: list[subprocess.Popen[bytes]], signals: list[int], grace: float) -> bool:
    """Until rank 0 ends or any rank fails. Returns whether a signal was passed on to rank 0."""
    leader = processes[0]
    while leader.poll() is None and not any(process.poll() for process in processes):
        if signals:
            _pass_on(signals, leader, grace)
            return True
        time.sleep(_POLL_SECONDS)
    if leader.poll() != 0:
        time.sleep(_SETTLING_SECONDS)
    return False


def _pass_on(signals: list[int], leader: subprocess.Popen[bytes], grace: float) -> None:
    deadline = time.monotonic() + grace
    while leader.poll() is None and time.monotonic() < deadline:
        if signals:
            leader.send_signal(signals.pop(0))
        time.sleep(_POLL_SECONDS)


def _outcome(statuses: list[int | None], folder: Path) -> int | str:
    """The first cause: once one rank is gone, the others fail too."""
    for rank, status in enumerate(statuses):
        if status is not None and status < 0:
            hint = ", as happens when memory runs out" * (status == -signal.SIGKILL)
            return f"moefuse: error: rank {rank} was killed by {signal.Signals(-status).name}{hint}"
    if statuses[0] not in (None, 1):  # done, or stopped by its user
        return statuses[0] or 0
    files = {rank: _failure_file(folder, rank) for rank in range(len(statuses))}
    texts = {rank: file.read_text() for rank, file in files.items() if file.exists()}
    if failed := [rank for rank, text in texts.items() if text]:
        first = min(failed, key=lambda rank: files[rank].stat().st_mtime_ns)
        is_common = list(texts.values()) == [texts[first]] * len(statuses)
        return f"moefuse: error: {f'rank {first}: ' * (not is_common)}{texts[first]}"
    rank, status = next((rank, status) for rank, status in enumerate(statuses) if status)
    return f"moefuse: error: rank {rank} exited with status {status}"
