"""What runs a model on a step's chunks, and keeps the contents of its cache."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from moefuse.models.parity import Trace
from moefuse.runtime.cache import CacheLayout, CacheSizes
from moefuse.runtime.sequence import Chunk

if TYPE_CHECKING:
    from moefuse.offload.cache import ExpertCache


class Runner(ABC):
    device: torch.device
    vocabulary: int
    layout: CacheLayout
    description: str
    runs_ahead = False  # whether it takes tokens that have not reached the host
    uses_graphs = False
    is_batch_invariant = False
    expert_cache: "ExpertCache | None" = None  # if the experts lie in host memory

    @abstractmethod
    def allocate(self, sizes: CacheSizes) -> None:
        """A new cache in place of any earlier one."""

    @abstractmethod
    def __call__(
        self, chunks: list[Chunk], sampled: Tensor | None, trace: Trace | None = None
    ) -> Tensor:
        """Extend the cache, and give the kept logits, which the next call may overwrite.

        `sampled` holds the last step's tokens. Chunks that decode come first.
        """

    def prepare(self, prompt_tokens: int) -> None:  # noqa: B027
        """Do now what would otherwise be done when a page or a size of batch is first used,
        for steps with up to so many tokens of prompts."""

    def rest(self) -> None:  # noqa: B027
        """Give back what is held only so that the next step starts sooner."""
