"""A whole decoder's forward pass in one native call."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moefuse.backends.cpu import kv_cache
from moefuse.backends.cpu.core import (
    _core,
    native_activation,
    native_bank,
    native_matrix,
    native_routing,
)
from moefuse.backends.interface import Bank, Packed
from moefuse.spec import Decoder, Routing


@dataclass(frozen=True, eq=False)
class Sparse:
    router: Tensor  # [E, H]
    routing: Routing
    selection_bias: Tensor | None
    bank: Bank
    expert_map: Tensor | None


@dataclass(frozen=True, eq=False)
class Dense:
    """A gated feed-forward that every token runs: a shared expert, or a layer without experts."""

    gate: Packed
    up: Packed
    down: Packed
    output_gate: Tensor | None  # [1, H]: the result is scaled by the sigmoid of its product


@dataclass(frozen=True, eq=False)
class Layer:
    attention_norm: Tensor
    projections: Sequence[Packed]  # query, key, value, output
    head_norms: tuple[Tensor | None, Tensor | None]  # of queries and of keys
    feed_forward_norm: Tensor
    sparse: Sparse | None
    dense: Dense | None


@dataclass(frozen=True, eq=False)
class Weights:
    layers: Sequence[Layer]
    frequencies: Tensor  # [head_width / 2], in radians for each position
    rotary_scale: float
    final_norm: Tensor
    head: Packed


@dataclass(frozen=True, eq=False)
class Places:
    """Where T tokens, of any number of sequences, stand in a cache. All are int32 or int64.

    Token t writes the slot `written[t]`, and attends to `slots[spans[t, 0]:spans[t, 1]]`, none of
    which a later token may write.
    """

    written: Tensor
    slots: Tensor
    spans: Tensor


Cache = _core.Cache
# Between these, this thread's kernels run on lasting threads and PyTorch on one; see csrc/threads.
start_thread_pool, stop_thread_pool = _core.start_thread_pool, _core.stop_thread_pool


class NativeDecoder:
    """Raises ValueError if the core cannot run these shapes. Shares the weights' memory."""

    def __init__(self, spec: Decoder, weights: Weights) -> None:
        self.spec, self.layer_count = spec, len(weights.layers)
        self._weights = weights
        self._cache_dtypes: dict[torch.dtype, tuple[torch.dtype, ...]] = {}
        self._vocabulary = weights.head.layout.rows
        rule = _core.DecoderRule(
            spec.hidden,
            spec.query_heads,
            spec.key_heads,
            spec.head_width,
            native_activation(spec.activation),
            spec.norm_epsilon,
            spec.attention_scale,
            weights.rotary_scale,
            spec.embedding_scale,
            spec.residual_scale,
            spec.logit_divisor,
            spec.batch_invariant,
        )
        self._native = _core.Decoder(
            _core.kernels_named(weights.head.layout.backend),
            rule,
            tuple(map(_layer, weights.layers)),
            weights.frequencies,
            weights.final_norm,
            native_matrix(weights.head),
        )

    def is_current(self) -> bool:
        """False once any of its tensors has been cast or moved in place."""
        return self._native.is_current()

    def cache_dtypes(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        """What each layer's keys and values are cached in, for a model of this type."""
        if dtype not in self._cache_dtypes:
            self._cache_dtypes[dtype] = tuple(
                _cache_dtype(dtype, layer, self._weights.rotary_scale)
                for layer in self._weights.layers
            )
        return self._cache_dtypes[dtype]

    def cache(self, layers: Sequence[tuple[Tensor, Tensor]]) -> Cache:
        """Each layer's keys and values: strided [slots, key_heads, head_width] of a float type."""
        return Cache(self._native, tuple(layers))

    def step(
        self, embeddings: Tensor, positions: Tensor, cache: Cache, places: Places, kept: Tensor
    ) -> Tensor:
        """Extend the cache by T tokens, and return the logits of those in `kept`, which rises."""
        logits = torch.empty(kept.shape[0], self._vocabulary, dtype=embeddings.dtype, device="cpu")
        self._native.step(
            cache, embeddings, positions, places.written, places.slots, places.spans, kept, logits
        )
        return logits


def _cache_dtype(dtype: torch.dtype, layer: Layer, rotary_scale: float) -> torch.dtype:
    _, key, value, _ = layer.projections
    if dtype == torch.float32:
        if not key.layout.activations.is_quantized:
            return dtype
        dtype = torch.float16  # beside int8 activations it loses little, and halves a long read
    norm, rotation = layer.attention_norm, math.sqrt(2) * rotary_scale
    keys_fit = kv_cache.fits(dtype, norm, key, layer.head_norms[1], rotation)
    return dtype if keys_fit and kv_cache.fits(dtype, norm, value) else torch.float32


def _layer(layer: Layer) -> tuple[object, ...]:
    return (
        layer.attention_norm,
        *map(native_matrix, layer.projections),
        *layer.head_norms,
        layer.feed_forward_norm,
        layer.sparse and _sparse(layer.sparse),
        layer.dense and _dense(layer.dense),
    )


def _sparse(sparse: Sparse) -> tuple[object, ...]:
    bank = native_bank(sparse.bank, sparse.expert_map)
    return sparse.router, native_routing(sparse.routing), sparse.selection_bias, bank


def _dense(dense: Dense) -> tuple[object, ...]:
    return *map(native_matrix, (dense.gate, dense.up, dense.down)), dense.output_gate
