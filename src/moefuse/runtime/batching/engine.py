"""The loop that takes requests in, launches steps and hands tokens out."""

import logging
import queue
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moefuse.runtime.batching.flight import Flight
from moefuse.runtime.batching.lockstep import Lockstep
from moefuse.runtime.batching.planning import make_plan
from moefuse.runtime.batching.requests import Failure, Limits, Request, Token, Update
from moefuse.runtime.batching.sequences import Piece, Sequence
from moefuse.runtime.graph.capture import running_on

_Order = Request | int | None  # a request, the id of one to cancel, or the end


class Engine:
    """`run` takes one thread; any other may call `submit`, `cancel` and `stop`.

    With several ranks, all of them make an engine and run it, and rank 0 alone is given requests.
    """

    def __init__(self, model: Any, limits: Limits) -> None:
        self.model, self._device, self._ranks = model, model.device, Lockstep(model)
        self.plan = make_plan(model, limits, self._ranks)
        self.scheduler = self.plan.scheduler
        self._orders: queue.SimpleQueue[list[_Order]] = queue.SimpleQueue()
        self._sequences: dict[int, Sequence] = {}
        self._flight: Flight | None = None

    def submit(self, requests: list[Request]) -> None:
        self._orders.put([*requests])

    def cancel(self, request: int) -> None:
        self._orders.put([request])

    def stop(self) -> None:
        self._orders.put([None])

    @torch.inference_mode()
    def run(self, deliver: Callable[[list[Update]], object] = lambda updates: None) -> None:
        """Until `stop`. It raises only if no request can be answered any more."""
        self._deliver = deliver
        with running_on(self._device):
            while self._obey():
                self._advance(self.scheduler.schedule())

    def _obey(self) -> bool:
        orders: list[_Order] = []
        if self._ranks.leads and not self._sequences and self._flight is None:
            orders += self._orders.get()
        while not self._orders.empty():
            orders += self._orders.get()
        for order in self._ranks.share(orders):
            if order is None:
                return False
            if isinstance(order, Request):
                sequence = self._sequences[order.id] = Sequence(order, list(order.prompt))
                self.scheduler.waiting.append(sequence)
            elif order in self._sequences:
                self._end(self._sequences[order])
        return True

    def _advance(self, pieces: list[Piece]) -> None:
        """Where it can, the next step is launched before the last one's tokens are waited for."""
        earlier, self._flight = self._flight, None
        outcome = self._launch(pieces, earlier.chosen if earlier else None) if pieces else None
        if earlier is not None:
            self._land(earlier)
        if isinstance(outcome, str):
            self._recover(pieces, outcome)
        elif outcome is not None:
            self.scheduler.commit(pieces)
            if self.plan.step.runs_ahead:
                self._flight = outcome
            else:
                self._land(outcome)

    def _launch(self, pieces: list[Piece], chosen: Tensor | None) -> Flight | str:
        """The step in flight, or why it failed."""
        try:
            return Flight(pieces, self.plan.step(pieces, chosen), self._ranks.agree)
        except Exception as error:
            if self._ranks.count > 1:  # the others may be waiting in a collective
                raise
            if self._device.type == "cuda":
                torch.cuda.synchronize()  # raises if the device is lost
            logging.getLogger("moefuse").exception("a step of %d sequences failed", len(pieces))
            return f"the model failed with {type(error).__name__}; the server's log has more"

    def _recover(self, pieces: list[Piece], message: str) -> None:
        """Run each piece alone, so that only a request which cannot be answered fails."""
        for piece in pieces:
            if piece.sequence.ended:
                continue
            outcome = self._launch([piece], None) if len(pieces) > 1 else message
            if isinstance(outcome, str):
                self._end(piece.sequence)
                self._deliver([Failure(piece.sequence.request.id, outcome)])
            else:
                self.scheduler.commit([piece])
                self._land(outcome)

    def _land(self, flight: Flight) -> None:
        updates = []
        for sequence, update in flight.land():
            if sequence.ended:
                continue
            updates.append(update)
            request = sequence.request
            if isinstance(update, Token):
                sequence.tokens.append(update.id)
                answered = len(sequence.tokens) - len(request.prompt)
                if update.id not in request.ends and answered < request.max_tokens:
                    continue
            self._end(sequence)
        if updates:
            self._deliver(updates)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        del self._sequences[sequence.request.id]
        self.scheduler.remove(sequence)
