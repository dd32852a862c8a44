"""The GPU's side of its exchange with the worker thread, whose side is csrc/offload/worker.h.

Both wait by polling pinned memory, so a call needs no host code and can be replayed in a graph. No
wait is endless: after a failure on either side, every result is NaN and the host is told.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moefuse.backends.gpu.triton.targets import store_rounded
from moefuse.offload.pinning import launch, share
from moefuse.offload.plan import MOST_CHOICES, MOST_CPU_TOKENS, Waves
from moefuse.spec import MAX_EXPERTS

# The words of the mailbox. A call's description fills those from 1 to 7.
_POSTED, _GAVE_UP, _PLANNED, _COMPUTED = map(tl.constexpr, (0, 8, 32, 33))
_WORDS, _FAILED, _PLAN_HEADER = 64, tl.constexpr(-1), tl.constexpr(2)
# The words that only the GPU sees: the tickets of the last call to begin and to end, and a flag.
_BEGUN, _ENDED, _BROKEN = map(tl.constexpr, range(3))
_LAST_TICKET = tl.constexpr(1 << 30)
_BLOCK = 1024
# A poll crosses the bus in about 1 µs. Unlike a clock, they stop while another process has the GPU.
_MOST_POLLS = 1 << 28  # minutes, so that a model outlives a short Ctrl-Z


@triton.jit
def _fence(ARCHITECTURE: tl.constexpr) -> None:
    """Orders this thread's accesses as the host sees them."""
    if ARCHITECTURE:
        tl.inline_asm_elementwise("fence.acq_rel.sys;", "=r", [], tl.int32, False, 1)


@triton.jit
def _break_if(fails: tl.tensor, words_at: tl.tensor, state_at: tl.tensor) -> None:
    tl.store(state_at + _BROKEN, 1, fails)
    tl.store(words_at + _GAVE_UP, 1, fails)


@triton.jit
def _await(
    words_at: tl.tensor,
    state_at: tl.tensor,
    ticket: tl.tensor,
    polls: tl.tensor,
    WORD: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Threads may run out of polls at different times, so the outcome is read from the state."""
    polls = tl.where(tl.load(state_at + _BROKEN, volatile=True) == 0, polls, 0)
    seen = tl.load(words_at + WORD, volatile=True)
    while (seen != ticket) & (seen != _FAILED) & (polls > 0):
        seen = tl.load(words_at + WORD, volatile=True)
        polls -= 1
    _break_if(seen != ticket, words_at, state_at)
    _fence(ARCHITECTURE)
    tl.debug_barrier()


@triton.jit
def copy_values(
    source_at: tl.tensor, target_at: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    for first in range(0, count, BLOCK):
        each = first + tl.arange(0, BLOCK)
        tl.store(target_at + each, tl.load(source_at + each, each < count), each < count)


@triton.jit(
    do_not_specialize=["layer", "tokens", "top_k", "waves", "size", "by_id", "experts", "polls"]
)
def post_kernel(
    mailbox: tl.tuple,
    state_at: tl.tensor,
    x_at: tl.tensor,
    weights_at: tl.tensor,
    ids_at: tl.tensor,
    plan_at: tl.tensor,
    layer: tl.int32,
    tokens: tl.int32,
    top_k: tl.int32,
    waves: tl.int32,
    size: tl.int32,
    by_id: tl.int32,
    experts: tl.int32,
    polls: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Sends a call, and brings its plan back: one with nothing to do, if none comes."""
    words_at, sent_ids_at, sent_plan_at, sent_weights_at, sent_x_at, _ = mailbox
    last = tl.load(state_at + _BEGUN)
    was_abandoned = last != tl.load(state_at + _ENDED)
    if was_abandoned:  # by an exception between two launches; the worker may still be at it
        _await(words_at, state_at, last, polls, _COMPUTED, ARCHITECTURE)
    copy_values(ids_at, sent_ids_at, tokens * top_k, BLOCK)
    if tokens <= ROWS:
        copy_values(weights_at, sent_weights_at, tokens * top_k, BLOCK)
        copy_values(x_at, sent_x_at, tokens * WIDTH, 4 * BLOCK)
    description = layer, tokens, top_k, waves, size, by_id, was_abandoned
    for word in tl.static_range(7):
        tl.store(words_at + 1 + word, description[word])
    _fence(ARCHITECTURE)
    tl.debug_barrier()
    ticket = last % _LAST_TICKET + 1
    tl.store(words_at + _POSTED, ticket)
    tl.store(state_at + _BEGUN, ticket)
    _await(words_at, state_at, ticket, polls, _PLANNED, ARCHITECTURE)

    is_sound = tl.load(state_at + _BROKEN, volatile=True) == 0
    lists = _PLAN_HEADER + experts
    count = lists + waves * (1 + 2 * size)
    for first in range(0, count, BLOCK):
        each = first + tl.arange(0, BLOCK)
        words = tl.load(sent_plan_at + each, each < count, volatile=True)
        tl.store(
            plan_at + each, tl.where(is_sound, words, tl.where(each < lists, -1, 0)), each < count
        )


@triton.jit(do_not_specialize=["polls"])
def collect_kernel(
    mailbox: tl.tuple,
    state_at: tl.tensor,
    plan_at: tl.tensor,
    own_at: tl.tensor,
    out_at: tl.tensor,
    polls: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ARCHITECTURE: tl.constexpr,
) -> None:
    """Adds the CPU's share of the sum, if it has one, to the GPU's own."""
    words_at, y_at = mailbox[0], mailbox[5]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    each, live = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    total = tl.load(own_at + each, live).to(tl.float32)
    ticket = tl.load(plan_at)
    is_latest = ticket == tl.load(state_at + _BEGUN)  # else two streams have mixed their calls
    _break_if(not is_latest, words_at, state_at)
    if is_latest & (tl.load(plan_at + 1) == 1):
        _await(words_at, state_at, ticket, polls, _COMPUTED, ARCHITECTURE)
        total += tl.load(y_at + each, live, volatile=True)
    is_sound = is_latest & (tl.load(state_at + _BROKEN, volatile=True) == 0)
    store_rounded(out_at + each, tl.where(is_sound, total, float("nan")), live, ARCHITECTURE)
    tl.store(state_at + _ENDED, ticket, (tl.program_id(0) == 0) & (tl.program_id(1) == 0))


class Plan(NamedTuple):
    """A call's own copy of it, on the device. See `Waves` in csrc/offload/slot_pool.h."""

    words: Tensor
    waves: Waves
    places: Tensor  # [E]
    fetches: Tensor  # a list for each wave


class Mailbox:
    """For one call at a time, of rows no wider than `width`."""

    def __init__(self, width: int, device: torch.device) -> None:
        # The longest plan has a wave for each expert, or nearly two waves' room for all of them.
        plan = _PLAN_HEADER.value + 6 * MAX_EXPERTS
        sizes = {
            torch.int32: (_WORDS, MOST_CHOICES, plan),
            torch.float32: (MOST_CHOICES, *[MOST_CPU_TOKENS * width] * 2),
        }
        parts = (
            torch.zeros(size, dtype=kind, device="cpu") for kind in sizes for size in sizes[kind]
        )
        self.on_host, self._on_device = zip(*(share(part, device) for part in parts), strict=True)
        self._state = torch.zeros(3, dtype=torch.int32, device=device)
        self.polls = _MOST_POLLS

    def post(
        self, layer: int, experts: int, waves: Waves, x: Tensor, weights: Tensor, ids: Tensor
    ) -> Plan:
        plan = self._state.new_empty(_PLAN_HEADER.value + waves.plan_words(experts))
        tensors: Any = self._on_device, self._state, x, weights, ids, plan
        sizes = layer, *ids.shape, waves.number, waves.size, int(waves.by_id), experts, self.polls
        rows = len(self.on_host[4]) // x.shape[1]
        launch(post_kernel, (1,), x.device, *tensors, *sizes, x.shape[1], rows, _BLOCK, num_warps=8)
        _, places, lists = plan.tensor_split([_PLAN_HEADER.value, _PLAN_HEADER.value + experts])
        return Plan(plan, waves, places, lists.view(waves.number, -1))

    def collect(self, plan: Plan, own: Tensor, out: Tensor) -> None:
        """Ends a call, all of whose fetches have been launched. `own` may be `out`."""
        tokens, width = out.shape
        tensors = self._on_device, self._state, plan.words, own, out
        launch(
            collect_kernel,
            (tokens, triton.cdiv(width, _BLOCK)),
            out.device,
            *tensors,
            self.polls,
            width,
            _BLOCK,
        )
