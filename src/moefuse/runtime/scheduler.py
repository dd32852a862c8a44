"""Which tokens each step takes."""

from collections import deque

from moefuse.runtime.cache import CacheManager, CacheSizes
from moefuse.runtime.sequence import Chunk, Sequence


class Scheduler:
    """Sequences run in order of arrival. If pages run out, the youngest is computed again later.

    Without `resumes`, a prompt is never cut.
    """

    def __init__(self, sizes: CacheSizes, resumes: bool) -> None:
        self._sizes, self._resumes = sizes, resumes
        self.cache = CacheManager(sizes)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._suspects: set[Sequence] = set()

    @property
    def has_prompts(self) -> bool:
        return bool(self.waiting) or any(each.remaining > 1 for each in self.running)

    def schedule(self, prompt_budget: int | None = None) -> list[Chunk]:
        """Decoding chunks come first. Beside them, prompts get no more than `prompt_budget`."""
        self._balance()
        sequences = [each for each in self.running if each in self._suspects][:1] or self.running
        decoding = [each for each in sequences if each.computed and each.remaining == 1]
        chunks = [self.cache.chunk(each, 1) for each in decoding]
        if len(decoding) < len(sequences):
            budget = self._sizes.token_budget - len(chunks)
            if decoding and prompt_budget is not None:
                budget = min(budget, prompt_budget)
            chunks += self._prompt_chunks([e for e in sequences if e not in decoding], budget)
        return sorted(chunks, key=lambda chunk: not chunk.decodes)

    def commit(self, chunks: list[Chunk]) -> None:
        """Once the step is launched, and the tokens that it reads have reached the host."""
        for chunk in chunks:
            if chunk.sequence.ended:
                continue
            self.cache.commit(chunk)
            if chunk.samples:
                self._suspects.discard(chunk.sequence)
            if chunk.is_last:
                self.remove(chunk.sequence)

    def remove(self, sequence: Sequence) -> None:
        self.cache.close(sequence)
        self._suspects.discard(sequence)
        for place in self.running, self.waiting:
            if sequence in place:
                place.remove(sequence)

    def isolate(self, sequence: Sequence) -> None:
        """After a failed step, which may have left its state half written: redo it, alone."""
        self.cache.close(sequence)
        self._suspects.add(sequence)

    def _balance(self) -> None:
        """Never both: a preempted sequence must get its last token before it starts again."""
        if self.cache.has_room(self.running):
            while self.waiting and len(self.running) < self._sizes.max_num_seqs:
                # With a page each to spare, a newcomer is not sent back at once.
                if not self.cache.has_room([*self.running, self.waiting[0]], len(self.running)):
                    break
                self.running.append(self.waiting.popleft())
            return
        while not self.cache.has_room(self.running):
            self.waiting.appendleft(self.running.pop())
            self.cache.close(self.waiting[0])
            self.preemptions += 1

    def _prompt_chunks(self, prompts: list[Sequence], budget: int) -> list[Chunk]:
        # Short prompts may pass a long one, within half of the step, so that it still advances.
        room, quick = budget // 2, []
        for sequence in prompts:
            if sequence.remaining <= room:
                quick.append(sequence)
                room -= sequence.remaining
        chunks: list[Chunk] = []
        scored = self._sizes.scored_budget or budget
        for sequence in dict.fromkeys([*quick, *prompts]):
            if budget <= 0 or self._should_wait(sequence, budget, chunks, prompts):
                break
            most = min(budget, scored) if sequence.request.scores_prompt else budget
            if most <= 0:
                continue
            if not sequence.computed:
                self.cache.open(sequence)
            if not self._resumes and chunks and sequence.remaining > most:
                break
            chunks.append(self.cache.chunk(sequence, most if self._resumes else sequence.remaining))
            scored -= chunks[-1].kept * chunks[-1].is_scored
            budget -= chunks[-1].count
        return chunks

    def _should_wait(
        self, sequence: Sequence, budget: int, chunks: list[Chunk], prompts: list[Sequence]
    ) -> bool:
        """Joining a step in which all older prompts end delays their answers, but spares those
        that wait a step's fixed cost."""
        older = set(prompts[: prompts.index(sequence)])
        if not older or not older <= {chunk.sequence for chunk in chunks if chunk.samples}:
            return False
        spared = self._sizes.fixed_share * self._sizes.token_budget * (len(prompts) - len(chunks))
        return min(budget, sequence.remaining) > spared
