"""The one engine behind `generate`, `bench latency`, `serve` and `model.generate`."""

import torch

from moefuse.runtime.cache import CacheSizes
from moefuse.runtime.graphs import running_on
from moefuse.runtime.output import PendingOutput
from moefuse.runtime.requests import Failure, Request, Sampling, Token, Update
from moefuse.runtime.runners import Runner
from moefuse.runtime.scheduler import Scheduler
from moefuse.runtime.sequence import Chunk, Sequence
from moefuse.spec import Shard


class Engine:
    """Belongs to one thread at a time. With several ranks, all make the same calls."""

    # Tensors made in inference mode could not enter a later call outside it.
    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, runner: Runner, sizes: CacheSizes, shard: Shard) -> None:
        self.runner, self.sizes, self.shard = runner, sizes, shard
        with running_on(runner.device):
            runner.allocate(sizes)
        self.scheduler = Scheduler(sizes, runner.layout.resumes)
        self.chunks: list[Chunk] = []  # of the latest step
        self.can_recover = False  # whether that failed in the model, with the books still right
        self.slack = 0.0  # seconds for which it waited for the device, once launched
        self._sequences: dict[int, Sequence] = {}
        self._pending: PendingOutput | None = None
        self._updates: list[Update] = []

    @property
    def is_idle(self) -> bool:
        return not self._sequences and self._pending is None

    @property
    def is_running(self) -> bool:
        """Whether a launched step's tokens are still to come."""
        return self._pending is not None

    @property
    def description(self) -> str:
        return "one CUDA graph for each step, " * self.runner.uses_graphs + self.runner.description

    def add(self, request: Request) -> None:
        vocabulary = self.runner.vocabulary
        for token in min(request.prompt), max(request.prompt):
            if not 0 <= token < vocabulary:
                raise ValueError(
                    f"the prompt holds the id {token}, but the model has {vocabulary} tokens"
                )
        if len(request.prompt) + request.max_tokens - 1 > self.sizes.max_model_len:
            raise ValueError(
                f"{len(request.prompt)} + {request.max_tokens} tokens do not fit a context of "
                f"{self.sizes.max_model_len}"
            )
        sequence = self._sequences[request.id] = Sequence(request, list(request.prompt))
        self.scheduler.waiting.append(sequence)

    def cancel(self, request: int) -> None:
        if (sequence := self._sequences.pop(request, None)) is not None:
            sequence.ended = True
            self.scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self, prompt_budget: int | None = None) -> list[Update]:
        """Launch a step, and give the tokens that have reached the host.

        A GPU starts on the new step while the host waits for the last one's tokens. The new ones
        are sampled only after that, so that the choice may depend on them.
        """
        chunks = self.chunks = self.scheduler.schedule(prompt_budget)
        with running_on(self.runner.device, self.runner.expert_cache):
            sampled = self._pending.sampled if self._pending else None
            self.can_recover = True
            logits = self.runner(chunks, sampled) if chunks else None
            self.slack = self._pending.wait() if self._pending else 0.0
            self._synchronize()
            if logits is not None:
                self._pending = PendingOutput(chunks, logits, self.shard)
            self.can_recover = False
            self.scheduler.commit(chunks)
            if not self.runner.runs_ahead:
                self._synchronize()
        return self._hand_over()

    def finish_step(self) -> list[Update]:
        """Wait for the tokens of the step that runs, with no other launched behind it."""
        self._synchronize()
        return self._hand_over()

    def clear(self) -> None:
        """Drop every request, for a caller that will not step again for a while."""
        for request in list(self._sequences):
            self.cancel(request)
        self._pending, self._updates = None, []
        self.runner.rest()

    def recover(self, message: str) -> list[Update]:
        """After `step` has raised. Only a request that fails in a step of its own is given up."""
        self.can_recover = False
        self._synchronize()
        for sequence in (chunk.sequence for chunk in self.chunks if not chunk.sequence.ended):
            if len(self.chunks) > 1:
                self.scheduler.isolate(sequence)
            else:
                self._updates.append(Failure(sequence.request.id, message))
                self.cancel(sequence.request.id)
        return self._hand_over()

    def warm_up(self, prompt_tokens: int, samplings: list[Sampling]) -> None:
        """Kernels are compiled and memory is taken at first use, which no request should await."""
        with running_on(self.runner.device, self.runner.expert_cache), torch.no_grad():
            self.runner.prepare(prompt_tokens)
        for sampling in samplings if self.runner.device.type == "cuda" else ():
            tokens = max(1, min(prompt_tokens, self.sizes.max_model_len - 2))
            self.add(Request(-1, [0] * tokens, 2, sampling=sampling, logprobs=1))
            while not self.is_idle:
                self.step()
            self.scheduler = Scheduler(self.sizes, self.runner.layout.resumes)

    def _hand_over(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def _synchronize(self) -> None:
        pending, self._pending = self._pending, None
        arrived = list(pending.synchronize()) if pending else []
        if self.runner.expert_cache is not None:  # whose failure is final, and spoils these
            self.runner.expert_cache.check()
        for sequence, update in arrived:
            if sequence.ended:
                continue
            self._updates.append(update)
            request = sequence.request
            if isinstance(update, Token):
                sequence.tokens.append(update.id)
                answered = len(sequence.tokens) - len(request.prompt)
                if update.id not in request.ends and answered < request.max_tokens:
                    continue
            self.cancel(request.id)
