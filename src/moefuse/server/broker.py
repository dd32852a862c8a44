"""Carries jobs from the event loop to the engine's thread, and tokens back."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from moefuse.hf.text import Codec
from moefuse.runtime.engine import Engine
from moefuse.runtime.loop import EngineLoop
from moefuse.runtime.requests import Failure, Update
from moefuse.server.choices import Choice, Delta, Usage
from moefuse.server.errors import ApiError
from moefuse.server.jobs import Job
from moefuse.server.metrics import Metrics


class Broker:
    """All its methods belong to the event loop."""

    def __init__(self, engine: Engine, max_queued_seqs: int) -> None:
        self.engine, self.engine_loop, self.metrics = engine, EngineLoop(engine), Metrics(engine)
        self.capacity = engine.sizes.max_num_seqs + max_queued_seqs
        self.inboxes: dict[int, asyncio.Queue[Update]] = {}
        self._reserved, self._is_dead = 0, False

    @contextlib.contextmanager
    def reserve(self, sequences: int) -> Iterator[None]:
        """Before a prompt is tokenized, so that a full server refuses at once."""
        if sequences > self.capacity:
            raise ApiError(f"this server takes {self.capacity} choices at a time, not {sequences}")
        if self._reserved + sequences > self.capacity:
            message = f"the server holds its limit of {self.capacity} sequences; try again later"
            raise ApiError(message, status=429, code="queue_full")
        self._reserved += sequences
        try:
            yield
        finally:
            self._reserved -= sequences

    def check_alive(self) -> None:
        if self._is_dead:
            raise ApiError("the engine has failed, and the server is stopping", status=503)

    def deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if update.request in self.inboxes:
                self.inboxes[update.request].put_nowait(update)

    def fail_all(self) -> None:
        self._is_dead = True
        self.deliver([Failure(request, "the engine has failed") for request in self.inboxes])


class Answer:
    """A job while the engine works on it. `close` cancels whatever is unfinished."""

    def __init__(self, broker: Broker, job: Job, codec: Codec) -> None:
        broker.check_alive()
        self._broker, self._metrics = broker, broker.metrics
        self.usage = Usage(sum(len(prompt.ids) for prompt in job.prompts))
        choices = (Choice(job, index, codec, self.usage) for index in range(len(job.requests)))
        self._open = {choice.request.id: choice for choice in choices}
        self._inbox: asyncio.Queue[Update] = asyncio.Queue()
        self._start = time.perf_counter()
        self._latest: dict[int, float] = {}
        self._reasons: set[str] = set()
        broker.inboxes |= dict.fromkeys(self._open, self._inbox)
        broker.engine_loop.submit(job.requests)

    def __str__(self) -> str:
        usage, reasons = self.usage, ", ".join(sorted(self._reasons))
        return f"{usage.prompt} tokens in ({usage.cached} cached), {usage.answer} out; {reasons}"

    def __aiter__(self) -> "Answer":
        return self

    async def __anext__(self) -> Delta:
        while self._open:
            if not self._inbox.empty():
                await asyncio.sleep(0)  # a backlog must not keep other clients waiting
            update = await self._inbox.get()
            if (choice := self._open.get(update.request)) is None:
                continue  # it came after a stop string
            if isinstance(update, Failure):
                self._finish(update.request, "error")
                raise ApiError(update.message, status=500)
            if update.prompt_scores:  # every token of the prompt is spelled
                delta = await asyncio.to_thread(choice.take, update)
            else:
                delta = choice.take(update)
            self._measure(choice, delta)
            if delta.finish_reason:
                self._finish(update.request, delta.finish_reason)
            return delta
        raise StopAsyncIteration

    def close(self) -> None:
        for request in list(self._open):
            self._finish(request, "abort")

    def _measure(self, choice: Choice, delta: Delta) -> None:
        now, metrics, request = time.perf_counter(), self._metrics, choice.request
        if delta.is_first:
            metrics.prompt_tokens.inc(len(request.prompt))
            metrics.first_token.observe(now - self._start)
        else:
            metrics.next_token.observe(now - self._latest[request.id])
        if delta.finish_reason:
            metrics.whole.observe(now - self._start)
        self._latest[request.id] = now

    def _finish(self, request: int, reason: str) -> None:
        self._metrics.answer_tokens.inc(self._open.pop(request).tokens)
        self._reasons.add(reason)
        self._metrics.finished.labels(reason).inc()
        del self._broker.inboxes[request]
        self._broker.engine_loop.cancel(request)
