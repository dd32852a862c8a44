"""Pure functions that divide a cache into pools of slots, and a call into waves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from moefuse.spec import MAX_EXPERTS

MOST_CHOICES = 1 << 17  # tokens times their experts, in one call
# With more, an expert has so many tokens that the CPU could take few off the bus.
MOST_CPU_TOKENS = 512
# Up to here the products are over in a moment, and nothing is gained by fetching beside them.
_MOST_SERIAL_TOKENS = 32
_OVERLAPPED_WAVES = 4  # only the last one's products are not hidden


class Kind(NamedTuple):
    """Layers whose experts fit the same slots."""

    slot_bytes: int
    experts: Sequence[int]  # of each layer


class Pool(NamedTuple):
    """To the GPU's kernels it is one bank, and so has no more slots than a bank has experts."""

    layers: Sequence[int]
    slots: int


def plan_pools(kinds: Sequence[Kind], room: int) -> list[list[Pool]]:
    """Each kind gets one slot, even from no `room`, and then the same share of its experts."""
    least = sum(kind.slot_bytes for kind in kinds)
    rest = sum(kind.slot_bytes * (sum(kind.experts) - 1) for kind in kinds)
    spare = min(max(room - least, 0), rest)
    return [_pools(kind, 1 + (sum(kind.experts) - 1) * spare // max(rest, 1)) for kind in kinds]


def _pools(kind: Kind, slots: int) -> list[Pool]:
    """Layers are dealt out in turn, since early and late ones differ in how they route."""
    layers, total = len(kind.experts), sum(kind.experts)
    for count in range(1, layers + 1):
        dealt = [range(first, layers, count) for first in range(count)]
        shares = [slots * sum(kind.experts[layer] for layer in own) // total for own in dealt]
        if max(shares) <= MAX_EXPERTS:
            break
    return [Pool(own, max(share, 1)) for own, share in zip(dealt, shares, strict=True)]


class Waves(NamedTuple):
    """As in csrc/offload/slot_pool.h. The number is an upper bound: the ids stay on the device."""

    number: int
    size: int
    by_id: bool

    def plan_words(self, experts: int) -> int:
        return experts + self.number * (1 + 2 * self.size)


def plan_waves(tokens: int, top_k: int, experts: int, slots: int, batch_invariant: bool) -> Waves:
    if batch_invariant:  # which experts are summed together then depends on nothing else
        size = min(experts, slots)
        return Waves(math.ceil(experts / size), size, True)
    size = most = min(tokens * top_k, experts)
    if tokens > _MOST_SERIAL_TOKENS or most > slots:
        size = math.ceil(most / _OVERLAPPED_WAVES) if tokens > _MOST_SERIAL_TOKENS else most
        size = min(size, max(slots // 2, 1))
    return Waves(math.ceil(most / size), size, False)
