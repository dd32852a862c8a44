"""Keeps an engine stepping on a thread of its own, for requests that come from other threads."""

import contextlib
import logging
import math
import queue
from collections.abc import Callable, Iterator
from time import perf_counter

import torch

from moefuse.distributed import group
from moefuse.runtime.engine import Engine
from moefuse.runtime.requests import Request, Update

_Order = Request | int | None  # a request, the id of one to cancel, or the end
_PAUSE_SECONDS = 0.4  # that a prompt may add between two tokens of another answer
_FEWEST_PROMPT_TOKENS = 16
_SLACK_SECONDS = 1e-3  # by which a step's launch should precede the end of the one before


class EngineLoop:
    """`run` takes one thread; any other may call `announcing`, `submit`, `cancel` and `stop`.

    A step that only decodes is launched as late as keeps a GPU busy, so that a request that comes
    meanwhile can still join it. For one that is announced, it waits as long as a step takes.

    With several ranks, all of them run a loop, and rank 0 alone is given requests.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._orders: queue.SimpleQueue[list[_Order]] = queue.SimpleQueue()
        # A GPU's full step is short enough. A CPU's depends on the machine and on the context.
        is_paced = engine.runner.device.type == "cpu"
        self._prompt_budget = 4 * _FEWEST_PROMPT_TOKENS if is_paced else None
        self._patience = 0.0
        self._announced: list[float] = []  # when each was, of those that are still to come
        self._step_seconds = 0.0  # of the latest that only decoded

    @contextlib.contextmanager
    def announcing(self) -> Iterator[None]:
        """Around tokenizing a prompt, which might else find a step just begun."""
        self._announced.append(now := perf_counter())
        try:
            yield
        finally:
            self._announced.remove(now)

    def submit(self, requests: list[Request]) -> None:
        self._orders.put([*requests])

    def cancel(self, request: int) -> None:
        self._orders.put([request])

    def stop(self) -> None:
        self._orders.put([None])

    def run(self, deliver: Callable[[list[Update]], object] = lambda updates: None) -> None:
        """Until `stop`. It raises only if no request can be answered any more."""
        while self._obey():
            if updates := self._step():
                deliver(updates)
            # How long a prompt's step takes is not known, and a pause after it costs little.
            is_last_prompt = not (self._is_decoding() or self.engine.scheduler.has_prompts)
            if is_last_prompt and (updates := self.engine.finish_step()):
                deliver(updates)

    def _is_decoding(self) -> bool:
        return self.engine.is_running and all(chunk.decodes for chunk in self.engine.chunks)

    def _obey(self) -> bool:
        engine, orders = self.engine, list[_Order]()
        if engine.shard.rank == 0 and engine.is_idle:
            orders, self._patience = self._orders.get(), 0.0
        elif engine.shard.rank == 0 and self._is_decoding():
            orders = self._orders_within(self._patience)
            if not any(isinstance(each, Request) for each in orders):
                latest = max(self._announced.copy(), default=-math.inf)
                orders += self._orders_within(latest + self._step_seconds - perf_counter())
        while not self._orders.empty():
            orders += self._orders.get()
        if engine.shard.ranks > 1:
            orders, self._prompt_budget = group.share((orders, self._prompt_budget))
        for order in orders:
            if order is None:
                return False
            if isinstance(order, Request):
                engine.add(order)
            else:
                engine.cancel(order)
        return True

    def _orders_within(self, seconds: float) -> list[_Order]:
        with contextlib.suppress(queue.Empty):
            return self._orders.get(timeout=max(0, seconds))
        return []

    def _step(self) -> list[Update]:
        engine, start, was_decoding = self.engine, perf_counter(), self._is_decoding()
        try:
            updates = engine.step(self._prompt_budget)
        except Exception as error:
            if not engine.can_recover or engine.shard.ranks > 1:  # others may wait in a collective
                raise
            if engine.runner.device.type == "cuda":
                torch.cuda.synchronize()  # raises if the device is lost
            logging.getLogger("moefuse").exception("a step of %d chunks failed", len(engine.chunks))
            message = f"the model failed with {type(error).__name__}; the server's log has more"
            return engine.recover(message)
        if was_decoding and self._is_decoding():
            is_late, spare = engine.slack < _SLACK_SECONDS / 4, engine.slack - _SLACK_SECONDS
            self._patience = self._patience / 2 if is_late else max(0, self._patience + spare / 2)
            self._step_seconds = self._patience + perf_counter() - start
        tokens = sum(chunk.count for chunk in engine.chunks)
        if self._prompt_budget and not all(chunk.decodes for chunk in engine.chunks):
            fitting = int(tokens * _PAUSE_SECONDS / (perf_counter() - start))
            self._prompt_budget = max(_FEWEST_PROMPT_TOKENS, fitting)
        return updates
