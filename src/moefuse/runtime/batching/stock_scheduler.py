"""The scheduler and page tables of transformers' continuous batching, alike in every release.

Like `internals`, this depends on private names. Its cache only keeps the books: it is made for a
model of one tiny layer, and the steps keep keys and values in the layout that their kernels read.
"""

import inspect
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, LlamaConfig


class PagedScheduler:
    RESERVED_PAGES = 2  # page numbers run up to this many more than were asked for

    def __init__(self, pages: int, page_tokens: int, seats: int) -> None:
        # Imported here, so that a release without them can still be served through the queue.
        from transformers.generation.continuous_batching.requests import RequestState
        from transformers.generation.continuous_batching.scheduler import FIFOScheduler

        self._cache, self._state_class = _ledger(pages, page_tokens), RequestState
        self._scheduler = FIFOScheduler(self._cache, None, seats)
        self._planned: dict[str, Any] = {}
        if hasattr(self._cache, "cache_allocators"):
            (allocator,) = self._cache.cache_allocators.values()
            self._share = self._cache.mark_complete_blocks
        else:
            (allocator,) = self._cache.group_cache_managers
            self._share = self._cache.mark_shareable_blocks_as_complete
        self._tables: dict[str, list[int]] = allocator.block_table

    def add(self, name: str, tokens: list[int]) -> None:
        """The caller appends each new token to `tokens`, and removes the sequence at its end."""
        self._scheduler.add_waiting_request(self._state_class(name, tokens, max_new_tokens=None))

    def remove(self, name: str) -> None:
        self._tables.setdefault(name, [])  # or older releases warn that it had no pages
        self._scheduler.set_request_cancellation(name)
        self._scheduler.clear_cancelled_requests()

    def schedule(self, token_budget: int) -> Iterator[tuple[str, int, int, list[int]]]:
        """For each sequence in the next step: its name, first and last position, and pages."""
        planned = self._scheduler.schedule_batch(token_budget, sys.maxsize)[0]
        if planned is None or self._scheduler.starved_requests:
            # Newer releases hold on to pages that nobody uses, until they are told otherwise.
            self._cache.evict_cached_blocks()
        self._planned = {each.state.request_id: each for each in planned or ()}
        for name, each in self._planned.items():
            state, start = each.state, each.state.position_offset
            state.position_offset += each.query_length
            state.tokens_to_process = [0]  # only their number matters
            yield name, start, state.position_offset, self._tables[name]

    def share_full_pages(self, name: str) -> None:
        """Offer those that the scheduled step fills to later prompts."""
        each = self._planned[name]
        self._share(each.state, each.complete_blocks)


def _ledger(pages: int, page_tokens: int) -> Any:
    from transformers.generation.continuous_batching.cache import PagedAttentionCache

    stock: Any = PagedAttentionCache
    settings: dict[str, Any] = {"num_blocks": pages, "max_batch_tokens": 1}
    settings |= {"max_blocks_per_request": 0, "max_memory_percent": 1.0}
    device, dtype = torch.device("cpu"), torch.float16
    if "cached_tensor_meta" in inspect.signature(stock).parameters:
        settings["page_size"] = page_tokens
        others: dict[str, Any] = {"cached_tensor_meta": {0: [((1, 1, 1, 2), dtype, device)] * 2}}
    else:
        settings["block_size"] = page_tokens
        others = {"distributed_helper": SimpleNamespace(tp_size=1), "tp_plan": {}}
    config = LlamaConfig(hidden_size=2, num_attention_heads=1, num_hidden_layers=1)
    return stock(config, ContinuousBatchingConfig(**settings), device, dtype=dtype, **others)
