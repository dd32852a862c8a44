"""A model's cache of experts: its slots on the GPU, and the worker thread that fills them."""

import contextlib
import functools
import math
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moefuse.backends import Bank
from moefuse.backends.cpu.core import _core, native_bank
from moefuse.formats import ActivationFormat
from moefuse.offload.mailbox import Mailbox
from moefuse.offload.pinning import share_bank
from moefuse.offload.plan import MOST_CHOICES, Kind, Pool, plan_pools, plan_waves
from moefuse.offload.slots import Slots, kind_of, slot_bytes


class Costs(NamedTuple):
    """Seconds for one expert. Infinity rules that way out."""

    fetch: float = 1.0
    compute: float = math.inf
    compute_per_token: float = 0.0


class Tally(NamedTuple):
    """Experts, each counted once for a call."""

    used: int
    missed: int
    fetched: int


class Layer(NamedTuple):
    """One bank in host memory. Nearly always, that is all of an MoE layer."""

    on_host: Bank
    on_device: Bank  # the same memory
    pool: int

    @property
    def experts(self) -> int:
        return len(self.on_host.down.data)


def _pools_for(banks: Sequence[Bank], room: int) -> Iterator[Pool]:
    alike = defaultdict(list)
    for index, bank in enumerate(banks):
        alike[kind_of(bank)].append(index)
    kinds = [
        Kind(slot_bytes(banks[own[0]]), [len(banks[index].down.data) for index in own])
        for own in alike.values()
    ]
    for own, pools in zip(alike.values(), plan_pools(kinds, room), strict=True):
        yield from (Pool([own[each] for each in pool.layers], pool.slots) for pool in pools)


def _let_go(device: torch.device, *held: object) -> None:
    """Calls that are still queued need the worker, and the memory."""
    if device.type == "cuda":
        with contextlib.suppress(RuntimeError):  # a lost device waits for nothing
            torch.cuda.synchronize(device)


class ExpertCache:
    """In about `room` bytes of the GPU. At first it is empty, and fetches every miss."""

    def __init__(
        self,
        banks: Sequence[Bank],
        device: torch.device,
        activations: ActivationFormat | None,
        room: int,
    ) -> None:
        self.device = device
        # What the GPU has left beside it: for an engine's key-value cache, and for its steps.
        self.context_bytes = self.spare_bytes = 0
        pools = list(_pools_for(banks, room))
        self.pools = [Slots(banks[own[0]], slots, device, activations) for own, slots in pools]
        self.bytes = sum(slots.count * slot_bytes(slots.bank) for slots in self.pools)
        self.host_bytes = sum(matrix.data.nbytes for bank in banks for matrix in bank.matrices)
        pool_of = {index: number for number, pool in enumerate(pools) for index in pool.layers}
        self.layers = [
            Layer(*share_bank(bank, device), pool_of[index]) for index, bank in enumerate(banks)
        ]
        self.mailbox = Mailbox(max(bank.down.layout.rows for bank in banks), device)
        self.worker = self._start_worker(pools)
        self.costs = [Costs()] * len(pools)
        self._lock = threading.RLock()
        self._last_turn = torch.cuda.Event() if device.type == "cuda" else None
        weakref.finalize(self, _let_go, device, self.worker, self.mailbox, self.layers)

    def _start_worker(self, pools: list[Pool]) -> "_core.Worker":
        books = (
            _core.SlotPool([self.layers[index].experts for index in own], slots)
            for own, slots in pools
        )
        layers = (
            (pool, pools[pool].layers.index(index), None if bank.up else native_bank(bank, None))
            for index, (bank, _, pool) in enumerate(self.layers)
        )
        kernels = _core.kernels_named(self.layers[0].on_host.down.layout.backend)
        # The thread that launches keeps a core busy while it waits for the GPU.
        threads = max(1, min(torch.get_num_threads(), len(os.sched_getaffinity(0)) - 1))
        return _core.Worker(kernels, threads, self.mailbox.on_host, tuple(books), tuple(layers))

    def set_costs(self, costs: Sequence[Costs]) -> None:
        """One for each pool."""
        self.costs = list(costs)
        for pool, each in enumerate(costs):
            self.worker.set_costs(pool, each)

    def take_tallies(self) -> tuple[Tally, Tally]:
        """Of the calls with one token and of those with more, since it was last asked."""
        single, several, _ = self.worker.take_totals()
        return Tally(*single), Tally(*several)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Around whatever launches calls, or replays them: there is one mailbox for all streams."""
        with self._lock, contextlib.ExitStack() as stack:
            self.check()
            if self._last_turn is not None:
                stack.enter_context(torch.cuda.device(self.device))
                if not torch.cuda.is_current_stream_capturing():
                    self._last_turn.wait()
                    stack.callback(self._last_turn.record)
            yield
            self.check()

    def check(self) -> None:
        if reason := self.worker.failure():
            raise RuntimeError(
                f"the experts in host memory have failed ({reason}); load the model again"
            )

    def run(self, x: Tensor, weights: Tensor, ids: Mapping[int, Tensor]) -> Tensor:
        """The sum over some layers, each with its own int32 `ids`."""
        step = MOST_CHOICES // weights.shape[1]
        outs = [torch.empty_like(x, dtype=x.dtype if len(ids) == 1 else torch.float32) for _ in ids]
        with self.turn():
            for (index, own), out in zip(ids.items(), outs, strict=True):
                for first in range(0, len(x), step):
                    rows = slice(first, first + step)
                    self._call(index, (x[rows], weights[rows], own[rows].contiguous()), out[rows])
        return functools.reduce(torch.add, outs).to(x.dtype)

    def _call(self, index: int, inputs: tuple[Tensor, Tensor, Tensor], out: Tensor) -> None:
        layer, (tokens, top_k) = self.layers[index], inputs[2].shape
        slots = self.pools[layer.pool]
        waves = plan_waves(tokens, top_k, layer.experts, slots.count, slots.is_batch_invariant)
        plan = self.mailbox.post(index, layer.experts, waves, *inputs)
        self.mailbox.collect(plan, slots.run(layer.on_device, plan, *inputs), out)
