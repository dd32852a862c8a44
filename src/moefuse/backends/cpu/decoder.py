"""A whole decoder's forward pass in one native call."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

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
from moefuse.backends.decoder import LayerWeights, Product, Sparse, Weights
from moefuse.backends.interface import Bank, Packed
from moefuse.spec import Activation, ModelSpec, Routing, Unsupported


class Experts(NamedTuple):
    bank: Bank
    routing: Routing
    selection_bias: Tensor | None
    expert_map: Tensor | None


class Places(NamedTuple):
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
    """Shares the weights' memory. `packed` and `experts` look inside the layers that hold them."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        packed: Callable[[Product], Packed],
        experts: Callable[[Sparse], Experts],
    ) -> None:
        self.spec, self.layer_count = spec, len(spec.layers)
        self.windows = list(dict.fromkeys(layer.attention.window for layer in spec.layers))
        self.attention, *others = {replace(each.attention, window=None) for each in spec.layers}
        activations = {layer.dense for layer in spec.layers if layer.dense} or {Activation()}
        if others or len(activations) > 1:
            raise Unsupported("the layers differ in their heads or their activation")
        self._weights, self._packed, head = weights, packed, packed(weights.head)
        self._cache_dtypes: dict[torch.dtype, tuple[torch.dtype, ...]] = {}
        self._vocabulary = head.layout.rows
        windows = (self.windows.index(layer.attention.window) for layer in spec.layers)
        pairs = zip(weights.layers, windows, strict=True)
        layers = tuple((*layer_fields(own, packed, experts), window) for own, window in pairs)
        try:
            rule = _core.DecoderRule(
                spec.hidden,
                self.attention.heads,
                self.attention.kv_heads,
                self.attention.head_dim,
                native_activation(*activations),
                spec.norm_epsilon,
                self.attention.scale,
                weights.rotary_scale,
                spec.embedding_scale,
                spec.residual_scale,
                spec.logit_divisor,
                spec.batch_invariant,
            )
            kernels, rest = _core.kernels_named(head.layout.backend), native_matrix(head)
            self._native = _core.Decoder(
                kernels, rule, layers, weights.frequencies, weights.final_norm, rest
            )
        except ValueError as error:
            raise Unsupported(str(error)) from None

    def cache_dtypes(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        """What each layer's keys and values are cached in, for a model of this type."""
        if dtype not in self._cache_dtypes:
            layers = self._weights.layers
            self._cache_dtypes[dtype] = tuple(self._cache_dtype(dtype, each) for each in layers)
        return self._cache_dtypes[dtype]

    def cache(self, layers: Sequence[tuple[Tensor, Tensor]]) -> Cache:
        """Each layer's keys and values: strided [slots, kv_heads, head_dim] of a float type."""
        return Cache(self._native, tuple(layers))

    def step(
        self,
        embeddings: Tensor,
        positions: Tensor,
        cache: Cache,
        places: Sequence[Places],
        kept: Tensor,
        trace: tuple[Tensor, ...] = (),
    ) -> Tensor:
        """Extend the cache by T tokens, and return the logits of those in `kept`, which rises.

        `places` goes with `windows`. `trace` holds the streams of a parity check; see the core.
        """
        logits = torch.empty(kept.shape[0], self._vocabulary, dtype=embeddings.dtype, device="cpu")
        self._native.step(cache, embeddings, positions, tuple(places), kept, logits, trace)
        return logits

    def rest(self) -> None:
        stop_thread_pool()

    def _cache_dtype(self, dtype: torch.dtype, layer: LayerWeights) -> torch.dtype:
        key, value = map(self._packed, layer.projections[1:3])
        if dtype == torch.float32:
            if not key.layout.activations.is_quantized:
                return dtype
            dtype = torch.float16  # beside int8 activations it loses little, and halves a long read
        norm, rotation = layer.attention_norm, math.sqrt(2) * self._weights.rotary_scale
        key_norm = None if layer.qk_norm is None else layer.qk_norm[1]
        keys_fit = kv_cache.fits(dtype, norm, key, key_norm, rotation)
        return dtype if keys_fit and kv_cache.fits(dtype, norm, value) else torch.float32


def layer_fields(
    layer: LayerWeights, packed: Callable[[Product], Packed], experts: Callable[[Sparse], Experts]
) -> tuple[object, ...]:
    def matrices(*products: Product) -> list[object]:
        return [native_matrix(packed(product)) for product in products]

    sparse = dense = None
    if layer.sparse is not None:
        bank, routing, bias, expert_map = experts(layer.sparse)
        sparse = layer.sparse.router, native_routing(routing), bias, native_bank(bank, expert_map)
    if (own := layer.dense) is not None:
        dense = *matrices(own.gate, own.up, own.down), own.output_gate
    attention = (
        layer.attention_norm,
        *matrices(*layer.projections),
        *(layer.qk_norm or (None, None)),
    )
    return *attention, layer.feed_forward_norm, sparse, dense
