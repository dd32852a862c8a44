"""A request in progress, and its part in one step."""

from dataclasses import dataclass, field

from torch import Tensor

from moefuse.backends.attention import PAGE
from moefuse.runtime.requests import Request, Score


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, and as much of the answer as has reached the host
    computed: int = 0  # tokens that the cache holds, or will once the launched steps have run
    cached: int = 0  # of the prompt, when it first ran
    prompt_scores: list[Score] = field(default_factory=list)
    counts: Tensor | None = None  # of each token, if a penalty needs them
    row: int = 0  # of its newest token among those that its last step sampled
    ended: bool = False

    @property
    def is_scoring(self) -> bool:
        return self.request.scores_prompt and len(self.tokens) == len(self.request.prompt)

    @property
    def remaining(self) -> int:
        """Tokens to compute before the next is sampled. The newest may still be on the device."""
        return max(1, len(self.tokens) - self.computed)


@dataclass(eq=False)
class PageTable:
    """A sequence's pages in one pool, from its `first` on. Its window has left those before."""

    first: int = 0
    pages: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


@dataclass(frozen=True, eq=False)
class Chunk:
    """The tokens of a sequence from `start` to `end`, and where their cache lies."""

    sequence: Sequence
    start: int
    end: int
    tables: dict[int | None, PageTable]  # by sliding window
    state_in: int = 0  # the slot that holds the recurrent state at `start`, if that is not 0
    state_out: int = 0  # the one that takes it at `end`; often the same
    samples: bool = True  # whether a new token follows it, and not more of the prompt
    is_scored: bool = False

    @property
    def count(self) -> int:
        return self.end - self.start

    @property
    def decodes(self) -> bool:
        return self.count == 1 and self.start > 0 and self.samples

    @property
    def ids(self) -> list[int]:
        """Empty for a token that is still on the device, in `sequence.row` of the last step's."""
        return self.sequence.tokens[self.start : self.end]

    @property
    def kept(self) -> int:
        """How many of its last tokens need logits."""
        return self.count if self.is_scored else int(self.samples)

    @property
    def is_last(self) -> bool:
        request = self.sequence.request
        return self.end + 1 >= len(request.prompt) + request.max_tokens


def kept_rows(chunks: list[Chunk]) -> list[int]:
    """Of the chunks' tokens, laid end to end."""
    rows: list[int] = []
    end = 0
    for chunk in chunks:
        end += chunk.count
        rows += range(end - chunk.kept, end)
    return rows
