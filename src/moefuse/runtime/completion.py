"""One answer at a time from an engine, for `moefuse generate` and `moefuse bench latency`."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from moefuse.runtime.engine import Engine
from moefuse.runtime.requests import Failure, Request


@dataclass(frozen=True)
class Completion:
    ids: list[int]
    seconds: list[float]  # from the start until each token reached the host

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.seconds)]

    @property
    def tokens_per_second(self) -> float | None:
        return len(self.gaps) / sum(self.gaps) if self.gaps else None


def complete(
    engine: Engine, request: Request, take: Callable[[int], bool | None] = lambda token: None
) -> Completion:
    """`take` gets each token as it comes, and ends the answer by returning True."""
    completion, start = Completion([], []), time.perf_counter()
    try:
        engine.add(request)
        while not engine.is_idle:
            for update in engine.step():
                if isinstance(update, Failure):
                    raise ValueError(update.message)
                completion.seconds.append(time.perf_counter() - start)
                completion.ids.append(update.id)
                if take(update.id):
                    return completion
    finally:
        engine.clear()
    return completion
