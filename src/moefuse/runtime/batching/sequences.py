"""A request in progress, and its part in one step."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy
import torch
from torch import Tensor

from moefuse.runtime.batching.requests import Request, Score

PAGE = 32  # tokens in a page of the cache, the unit in which prompts share a prefix


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, and as much of the answer as has reached the host
    prompt_scores: list[Score] = field(default_factory=list)
    counts: Tensor | None = None  # of each token, if a penalty needs them
    row: int = 0  # of its newest token among those that its last step chose
    ended: bool = False

    @property
    def is_scoring(self) -> bool:
        return self.request.scores_prompt and len(self.tokens) == len(self.request.prompt)


@dataclass(frozen=True, eq=False)
class Piece:
    """The tokens of a sequence from `start` to `end`."""

    sequence: Sequence
    start: int
    end: int
    pages: list[int]
    is_scored: bool = False

    @property
    def count(self) -> int:
        return self.end - self.start

    @property
    def ids(self) -> list[int]:
        """A token that is still on the device is given as `~row`."""
        return self.sequence.tokens[self.start : self.end] or [~self.sequence.row]

    @property
    def chooses(self) -> bool:
        """Whether a new token follows it, and not more of the prompt."""
        return self.end >= len(self.sequence.tokens)

    @property
    def kept(self) -> int:
        """How many of its last tokens need logits."""
        return self.count if self.is_scored else int(self.chooses)

    @property
    def is_last(self) -> bool:
        request = self.sequence.request
        return self.end + 1 >= len(request.prompt) + request.max_tokens

    def slots(self) -> numpy.ndarray:
        """Where the cache holds each token up to the piece's end."""
        firsts = numpy.array(self.pages)[:, None] * PAGE
        return (firsts + numpy.arange(PAGE)).ravel()[: self.end]


class Step(Protocol):
    description: str
    runs_ahead: bool  # whether it takes tokens that have not reached the host

    def __call__(self, pieces: list[Piece], chosen: Tensor | None) -> Tensor:
        """Extend the cache, and give the kept logits. `chosen` holds the last step's tokens.

        Pieces of one token come first.
        """


def kept_rows(pieces: list[Piece]) -> list[int]:
    """Of the pieces' tokens, laid end to end."""
    rows: list[int] = []
    end = 0
    for piece in pieces:
        end += piece.count
        rows += range(end - piece.kept, end)
    return rows


def send(values: object, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy on the device, made without waiting for what runs there."""
    tensor = torch.tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
