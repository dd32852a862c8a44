"""The books of the cache: which pages and which slot of recurrent state each sequence has.

The runner keeps the contents. Layers with the same sliding window share a pool and a page table.
"""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch

from moefuse.runtime.pool import Pool
from moefuse.runtime.sequence import PAGE, Chunk, PageTable, Sequence, pages_for
from moefuse.spec import GQA, MLA, GatedDeltaNet

# A chat template may write the opening of an answer, such as "<think>", otherwise in later turns.
_UNSETTLED_TOKENS = 16


@dataclass(frozen=True)
class CacheLayout:
    """What a runner must keep for a sequence, and what it allows the scheduler."""

    token_bytes: Mapping[int | None, int]  # in all the layers that have each sliding window
    state_bytes: int | None = None  # of all that does not grow with the sequence
    batches: bool = True
    resumes: bool = True  # whether several tokens may follow cached ones
    shares_prefixes: bool = True

    @staticmethod
    def of(layers: Iterable[tuple[GQA | MLA | GatedDeltaNet, torch.dtype]]) -> "CacheLayout":
        """Keys and values have the given types, and states are float32."""
        token_bytes: Counter[int | None] = Counter()
        state_bytes = 0
        for kind, dtype in layers:
            if isinstance(kind, GatedDeltaNet):
                state_bytes += kind.state * torch.float32.itemsize
            else:
                kv_heads, *widths = kind.cache
                token_bytes[kind.window] += kv_heads * sum(widths) * dtype.itemsize
        return CacheLayout(dict(token_bytes), state_bytes or None)


@dataclass(frozen=True)
class CacheSizes:
    max_model_len: int
    max_num_seqs: int
    token_budget: int  # of a step
    pages: Mapping[int | None, int]  # by sliding window
    states: int  # slots of recurrent state
    shares_prefixes: bool
    scored_budget: int | None = None  # of a step's tokens, those whose logits are kept to be scored
    # A step reads the weights however few its tokens are, which costs this share of a full one.
    fixed_share: float = 1 / 8

    @property
    def tokens(self) -> int:
        return max(self.max_model_len, max(self.pages.values(), default=0) * PAGE)


def pages_held(window: int | None, tokens: int, token_budget: int) -> int:
    """The most that a sequence has at a time, on its way to so many tokens."""
    if window is None:
        return pages_for(tokens)
    return min(pages_for(tokens), pages_for(window) + 1 + pages_for(token_budget))


@dataclass
class _Holding:
    tables: dict[int | None, PageTable]
    keys: list[bytes] = field(default_factory=list)  # each stands for all tokens to a page's end
    states: list[int] = field(default_factory=list)  # the last is the newest
    snapshot: bytes = b""  # the key of the latest state from within the answer


class CacheManager:
    """A prefix is shared if each pool has its last window, and its recurrent state was kept.

    That is kept near the end of a prompt and of its answer, where the next turn will go on.
    """

    def __init__(self, sizes: CacheSizes) -> None:
        self._sizes = sizes
        self._pools = {window: Pool(count) for window, count in sizes.pages.items()}
        self._states = Pool(sizes.states) if sizes.states else None
        self._holdings: dict[Sequence, _Holding] = {}
        self.shared_tokens = 0

    @property
    def usage(self) -> float:
        return max((1 - pool.available / pool.size for pool in self._pools.values()), default=0)

    def has_room(self, sequences: list[Sequence], spare: int = 0) -> bool:
        """For each to reach its next sampled token, with `spare` pages left in every pool."""
        for window, pool in self._pools.items():
            needed = spare
            for sequence in sequences:
                holding = self._holdings.get(sequence)
                table = holding.tables[window] if holding else PageTable()
                tokens = sequence.computed + sequence.remaining - table.first * PAGE
                needed += pages_held(window, tokens, self._sizes.token_budget) - len(table.pages)
            if needed > pool.available:
                return False
        return True

    def open(self, sequence: Sequence) -> None:
        """Before its first chunk, which then starts after whatever prefix the cache has."""
        holding = self._holdings[sequence] = _Holding({each: PageTable() for each in self._pools})
        if not self._sizes.shares_prefixes or sequence.is_scoring:  # that needs every logit
            return
        keys = self._keys(sequence, (len(sequence.tokens) - 1) // PAGE)
        count = next((end for end in range(len(keys), 0, -1) if self._has_prefix(keys, end)), 0)
        sequence.computed = count * PAGE
        self.shared_tokens += sequence.computed
        if len(sequence.tokens) == len(sequence.request.prompt):
            sequence.cached = sequence.computed
        for window, table in holding.tables.items():
            pool, table.first = self._pools[window], _first_page(window, sequence.computed)
            table.pages = [pool.hold(pool.find(key)) for key in keys[table.first : count]]
        if count and self._states:
            holding.states.append(self._states.hold(self._states.find(keys[count - 1])))

    def chunk(self, sequence: Sequence, tokens: int) -> Chunk:
        """The next `tokens` at most. `has_room` must have vouched for them."""
        holding, start = self._holdings[sequence], sequence.computed
        end = start + min(tokens, sequence.remaining)
        if start < self._settled(sequence) < end:
            end = self._settled(sequence)
        for window, table in holding.tables.items():
            table.pages += [self._pools[window].take() for _ in range(table.end, pages_for(end))]
        slots = holding.states
        if self._states and not (slots and self._states.is_writable(slots[-1])):
            slots.append(self._states.take())
        states = (slots[0], slots[-1]) if slots else (0, 0)
        samples = end >= len(sequence.tokens)
        is_scored = sequence.is_scoring and start < len(sequence.tokens)
        return Chunk(sequence, start, end, holding.tables, *states, samples, is_scored)

    def commit(self, chunk: Chunk) -> None:
        """Once its step is launched, and its tokens are on the host."""
        holding = self._holdings[chunk.sequence]
        chunk.sequence.computed = chunk.end
        if self._sizes.shares_prefixes and chunk.start // PAGE < chunk.end // PAGE:
            self._publish(chunk, holding)
        for window, table in holding.tables.items():
            while table.first < _first_page(window, chunk.end) and table.pages:
                self._pools[window].release(table.pages.pop(0))
                table.first += 1
        if self._states and len(holding.states) > 1:
            self._states.release(holding.states.pop(0))

    def close(self, sequence: Sequence) -> None:
        sequence.computed = 0
        if (holding := self._holdings.pop(sequence, None)) is None:
            return
        for window, table in holding.tables.items():
            for page in reversed(table.pages):  # so that a prefix outlasts what follows it
                self._pools[window].release(page)
        if self._states:
            for slot in holding.states:
                self._states.release(slot)

    def _settled(self, sequence: Sequence) -> int:
        """Where a prompt is cut so that its recurrent state can be kept, or else 0."""
        if not (self._states and self._sizes.shares_prefixes):
            return 0
        return max(0, len(sequence.request.prompt) - _UNSETTLED_TOKENS) // PAGE * PAGE

    def _keys(self, sequence: Sequence, pages: int) -> list[bytes]:
        keys = self._holdings[sequence].keys
        for page in range(len(keys), pages):
            before = keys[-1] if keys else _digest(ascii(sequence.request.cache_salt).encode())
            tokens = array("q", sequence.tokens[page * PAGE : (page + 1) * PAGE])
            keys.append(_digest(before + tokens.tobytes()))
        return keys

    def _has_prefix(self, keys: list[bytes], pages: int) -> bool:
        if self._states and not self._states.find(keys[pages - 1]):
            return False
        return all(
            pool.find(keys[page])
            for window, pool in self._pools.items()
            for page in reversed(range(_first_page(window, pages * PAGE), pages))
        )

    def _publish(self, chunk: Chunk, holding: _Holding) -> None:
        sequence, full = chunk.sequence, chunk.end // PAGE
        keys = self._keys(sequence, full)
        for window, table in holding.tables.items():
            for page in range(chunk.start // PAGE, full):
                self._pools[window].publish(table.pages[page - table.first], keys[page])
        if not self._states or chunk.end % PAGE:
            return
        if chunk.end == self._settled(sequence):
            self._states.publish(chunk.state_out, keys[full - 1])
        elif chunk.end > len(sequence.request.prompt):
            self._states.withdraw(holding.snapshot)  # or a long answer would evict all others'
            holding.snapshot = keys[full - 1]
            self._states.publish(chunk.state_out, holding.snapshot)


def _first_page(window: int | None, position: int) -> int:
    """That the token at this position sees."""
    return 0 if window is None else max(0, position + 1 - window) // PAGE


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()  # a collision would give one client another's context
