"""Keeps the ranks of a sharded model on the same requests and tokens. Alone, it does nothing."""

from typing import Any, TypeVar

from torch import Tensor, distributed

from moefuse.distributed import group
from moefuse.distributed.lockstep import shard_of

Order = TypeVar("Order")


class Lockstep:
    def __init__(self, model: Any) -> None:
        shard = shard_of(model)
        self.count, self.leads = shard.ranks, shard.rank == 0

    def share(self, orders: list[Order]) -> list[Order]:
        """Rank 0's."""
        return group.share(orders) if self.count > 1 else orders

    def agree(self, tokens: Tensor) -> None:
        """Rank 0's, since a GPU's running sums may round differently from one call to the next."""
        if self.count > 1:
            distributed.broadcast(tokens, 0)

    def least(self, number: int) -> int:
        return min(group.from_each(number)) if self.count > 1 else number
