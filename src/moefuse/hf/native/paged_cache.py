"""The paged cache of transformers' continuous batching, which the step uses in place."""

import weakref
from typing import Any

import torch

from moefuse.backends.cpu.decoder import Cache, NativeDecoder, Places
from moefuse.hf import internals
from moefuse.hf.native.obstacle import Obstacle

# What continuous batching passes to a model besides the usual arguments.
ARGUMENTS = frozenset(
    {
        *("cu_seq_lens_q", "cu_seq_lens_k", "read_index", "write_index", "block_table"),
        *("max_length_q", "max_length_k", "max_seqlen_q", "max_seqlen_k", "is_causal"),
        *("logits_indices", "logits_processor_args"),
    }
)

_views: weakref.WeakKeyDictionary[Any, Cache] = weakref.WeakKeyDictionary()


def view_of(cache: Any, decoder: NativeDecoder) -> Cache:
    if cache not in _views:
        layers = range(decoder.layer_count)
        _views[cache] = decoder.cache([internals.paged_slots(cache, layer) for layer in layers])
    return _views[cache]


def places(arguments: dict[str, Any], tokens: int) -> Places:
    """Each sequence's slots end with those of its new tokens."""
    if arguments.get("block_table") is not None or len(arguments["write_index"]) != 1:
        raise Obstacle("the paged cache uses block tables or layers of several kinds")
    (written,), (read,) = arguments["write_index"], arguments["read_index"]
    query_edges, key_edges = arguments["cu_seq_lens_q"], arguments["cu_seq_lens_k"]
    if isinstance(key_edges, dict):
        (key_edges,) = key_edges.values()
    if query_edges[-1] != tokens:
        raise Obstacle("the batch is padded to a fixed size")
    counts = query_edges.diff()
    begins = key_edges[:-1].repeat_interleave(counts)
    earlier_keys = (key_edges[1:] - query_edges[1:]).repeat_interleave(counts)
    ends = earlier_keys + torch.arange(1, tokens + 1, dtype=begins.dtype, device="cpu")
    # Nothing is listed for reading while no sequence has a past.
    return Places(written, read if len(read) else written, torch.stack([begins, ends], 1))
