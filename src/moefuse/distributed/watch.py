"""Ends this rank, and says why, when another has died.

torchrun ends only the ranks on the same machine. Those elsewhere would go on loading, or wait in a
collective until its timeout. So each rank keeps a record in the job's store, and reads the others'.
"""

import atexit
import contextlib
import json
import os
import sys
import threading
import time
from typing import Any, NamedTuple

from torch import distributed

from moefuse.checkpoints.errors import one_line

_TICK_SECONDS = 0.25
# Counted in ticks and not by the clock, so that a job which was suspended as a whole goes on.
_TICKS_UNTIL_DEAD = 160
_TICKS_UNTIL_SUSPECT = 8


class _Record(NamedTuple):
    beat: int = 0
    failure: str | None = None
    last_step: int | None = None  # once the rank has ended of its own accord


class Watch:
    """`steps` counts what the ranks have begun together, to tell if one ended too early."""

    def __init__(self, store: Any, rank: int, ranks: int) -> None:
        self._store = distributed.PrefixStore("moefuse", store.clone())
        self._rank, self._own, self.steps = rank, _Record(), 0
        self._others = {other: _Record() for other in range(ranks) if other != rank}
        self._silences = dict.fromkeys(self._others, 0)
        self._store_is_lost = False
        self._stopped = threading.Event()
        self._post()
        # Apart, since a call to a machine that has vanished does not return.
        self._threads = [
            threading.Thread(target=job, name="moefuse-watch", daemon=True)
            for job in (self._exchange, self._judge)
        ]

    def start(self) -> None:
        """Once every rank has made its own."""
        stock_hook = sys.excepthook

        def note_failure(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            stock_hook(kind, error, trace)
            self.end(f"{kind.__name__}: {one_line(error)}")

        sys.excepthook = note_failure
        atexit.register(self.end)
        for thread in self._threads:
            thread.start()

    def end(self, failure: str | None = None) -> None:
        """Tell the others that this rank is about to exit."""
        if self._stopped.is_set():
            return
        self._own = _Record(failure=failure, last_step=self.steps)
        self._stopped.set()
        for thread in self._threads:
            thread.join(5)
        time.sleep(3 * _TICK_SECONDS)  # the store may end with this process

    def explain(self) -> str | None:
        """The rank behind a broken connection. It takes a moment for one to fall silent."""
        for _ in range(2 * _TICKS_UNTIL_SUSPECT):
            if cause := self._cause(_TICKS_UNTIL_SUSPECT):
                return cause
            time.sleep(_TICK_SECONDS)
        return None

    def _post(self) -> None:
        self._store.set(str(self._rank), json.dumps(self._own._replace(beat=time.monotonic_ns())))

    def _exchange(self) -> None:
        try:
            while not self._stopped.wait(_TICK_SECONDS):
                self._post()
                texts = self._store.multi_get(list(map(str, self._others)))
                for (rank, known), text in zip(self._others.items(), texts, strict=True):
                    if (record := _Record(*json.loads(text))) != known:
                        self._others[rank], self._silences[rank] = record, 0
            self._post()
        except distributed.DistError:
            self._store_is_lost = True

    def _judge(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            for rank in self._silences:
                self._silences[rank] += 1
            if cause := self._cause(_TICKS_UNTIL_DEAD):
                with contextlib.suppress(OSError):
                    os.write(2, f"moefuse: error: {cause}\n".encode())
                os._exit(1)  # the main thread may be stuck in a collective

    def _cause(self, patience: int) -> str | None:
        for rank, record in self._others.items():
            if record.failure is not None:
                return f"rank {rank} failed: {record.failure}"
        ended = {rank: r.last_step for rank, r in self._others.items() if r.last_step is not None}
        for rank, last_step in ended.items():
            if last_step < self.steps:
                return f"rank {rank} has exited, and the model cannot run without it"
        if ended:  # the job is winding down, and may take the store with it
            return None
        if self._store_is_lost:
            return "rank 0 or its machine has died: the job's store no longer answers"
        silent = [str(rank) for rank, ticks in self._silences.items() if ticks >= patience]
        return f"rank {', '.join(silent)} has died or stopped answering" if silent else None
