"""Which tokens each step takes."""

import hashlib
from array import array
from collections import deque

from moefuse.runtime.batching.sequences import PAGE, Piece, Sequence
from moefuse.runtime.batching.stock_scheduler import PagedScheduler


def pages_for(tokens: int) -> int:
    """The most that transformers takes for a sequence of so many tokens and its next one."""
    return (tokens + 2) // PAGE + 1


class Queue:
    """One sequence at a time, in order of arrival, with its prompt in one piece."""

    def __init__(self) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: dict[str, Sequence] = {}
        self.preemptions = self.shared_tokens = 0
        self.cache_usage = 0.0

    def schedule(self) -> list[Piece]:
        if self.running:
            (sequence,) = self.running.values()
            return [Piece(sequence, len(sequence.tokens) - 1, len(sequence.tokens), [])]
        if not self.waiting:
            return []
        sequence = self.waiting.popleft()
        self.running[_name(sequence)] = sequence
        return [Piece(sequence, 0, len(sequence.tokens), [], sequence.is_scoring)]

    def commit(self, pieces: list[Piece]) -> None:
        """Call once the step is launched, and the tokens that it reads have reached the host."""

    def remove(self, sequence: Sequence) -> None:
        if self.running.pop(_name(sequence), None) is None and sequence in self.waiting:
            self.waiting.remove(sequence)


class Batcher(Queue):
    """Feeds transformers' continuous batching, which cuts prompts, hands out pages and shares them.

    It is given only what fits without sharing, so it never runs out of pages.
    """

    def __init__(self, pages: int, seats: int, token_budget: int) -> None:
        super().__init__()
        self._pages, self._seats, self._token_budget = pages, seats, token_budget
        self._stock = PagedScheduler(pages, PAGE, seats)
        self._unstarted: set[Sequence] = set()
        self._keys: dict[Sequence, list[int]] = {}  # what transformers takes for its tokens

    def schedule(self) -> list[Piece]:
        self._balance()
        pieces = []
        for name, start, end, pages in self._stock.schedule(self._token_budget):
            sequence = self.running[name]
            if sequence in self._unstarted:
                self._unstarted.remove(sequence)
                self.shared_tokens += start
            is_scored = sequence.is_scoring and start < len(sequence.tokens)
            pieces.append(Piece(sequence, start, end, pages, is_scored))
        return sorted(pieces, key=lambda piece: piece.count > 1)

    def commit(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            sequence = piece.sequence
            if sequence.ended:
                continue
            if not sequence.request.scores_prompt:
                _extend_key(self._keys[sequence], sequence)
                self._stock.share_full_pages(_name(sequence))
            if piece.is_last:
                self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        if _name(sequence) in self.running:
            self._stock.remove(_name(sequence))
        self._unstarted.discard(sequence)
        self._keys.pop(sequence, None)
        super().remove(sequence)

    def _balance(self) -> None:
        """Send the youngest back to wait if the others need their pages; else admit more."""
        needed = sum(pages_for(len(each.tokens)) for each in self.running.values())
        while needed > self._pages:
            youngest = next(reversed(self.running.values()))
            needed -= pages_for(len(youngest.tokens))
            self.remove(youngest)
            self.waiting.appendleft(youngest)
            self.preemptions += 1
        while self.waiting and len(self.running) < self._seats:
            more = pages_for(len(self.waiting[0].tokens))
            # With a page each to spare, a newcomer is not sent back at once.
            if needed + more + len(self.running) > self._pages:
                break
            needed += more
            self._admit(self.waiting.popleft())
        self.cache_usage = needed / self._pages

    def _admit(self, sequence: Sequence) -> None:
        self.running[_name(sequence)] = sequence
        self._unstarted.add(sequence)
        key = self._keys[sequence] = _extend_key([], sequence)
        if sequence.is_scoring:  # it needs every logit, so it must match no cached prefix
            key[0] = -1
        self._stock.add(_name(sequence), key)


def _extend_key(key: list[int], sequence: Sequence) -> list[int]:
    """The salt is mixed into the first tokens, on which every later page's hash depends."""
    start = len(key)
    key += sequence.tokens[start:]
    digest = array("i", hashlib.sha256(sequence.request.cache_salt.encode()).digest())
    for at in range(start, min(len(key), len(digest))):
        key[at] ^= digest[at]
    return key


def _name(sequence: Sequence) -> str:
    return str(sequence.request.id)
