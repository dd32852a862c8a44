"""A whole decoder's forward pass in one native call."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moefuse.backends.cpu import kv_cache
from moefuse.backends.cpu.core import _core, native_matrix
from moefuse.backends.cpu.fields import Experts, LayerFields
from moefuse.backends.decoder import Product, Sparse, Weights
from moefuse.backends.interface import Packed
from moefuse.spec import GatedDeltaNet, ModelSpec, Unsupported


class Places(NamedTuple):
    """Where T tokens, of any number of sequences, stand in a cache. All are int32 or int64.

    Token t writes the slot `written[t]`, and attends to `slots[spans[t, 0]:spans[t, 1]]`, none of
    which a later token may write.
    """

    written: Tensor
    slots: Tensor
    spans: Tensor


class States(NamedTuple):
    """For each sequence: where its tokens end, and its recurrent state's slots before and after."""

    ends: Tensor
    before: Tensor
    after: Tensor


Cache = _core.Cache
# PyTorch leaves exp, tanh and matrix products to MKL, if it has that, which counts threads apart.
_set_mkl_threads = getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", lambda _: 0)


def start_thread_pool() -> None:
    """Until it is stopped, this thread's kernels run on lasting threads; see csrc/threads.

    PyTorch runs on this thread alone meanwhile, since its others would spin on the pool's cores.
    """
    _core.start_thread_pool()
    _set_mkl_threads(torch.get_num_threads())


def stop_thread_pool() -> None:
    _core.stop_thread_pool()
    _set_mkl_threads(torch.get_num_threads())


class NativeDecoder:
    """Shares the weights' memory. `packed` and `experts` look inside the layers that hold them."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        packed: Callable[[Product], Packed],
        experts: Callable[[Sparse], Experts],
    ) -> None:
        self.kinds = [layer.attention for layer in spec.layers]
        cached = (kind for kind in self.kinds if not isinstance(kind, GatedDeltaNet))
        self.windows = list(dict.fromkeys(kind.window for kind in cached))
        self._weights, self._packed, head = weights, packed, packed(weights.head)
        self._cache_dtypes: dict[torch.dtype, tuple[torch.dtype, ...]] = {}
        self._vocabulary = head.layout.rows
        try:
            self._native = _core.Decoder(
                _core.kernels_named(head.layout.backend),
                tuple(map(LayerFields(packed, experts, self.windows), spec.layers, weights.layers)),
                *(weights.final_norm, native_matrix(head)),
                *(spec.embedding_scale, spec.residual_scale, spec.logit_divisor),
                *(spec.logit_softcap or 0, spec.batch_invariant),
            )
        except ValueError as error:
            raise Unsupported(str(error)) from None

    def cache_dtypes(self, dtype: torch.dtype) -> tuple[torch.dtype, ...]:
        """What each layer's cache is kept in, for a model of this type."""
        if dtype not in self._cache_dtypes:
            self._cache_dtypes[dtype] = tuple(
                kv_cache.dtype_for(dtype, each, self._packed) for each in self._weights.layers
            )
        return self._cache_dtypes[dtype]

    def cache(self, layers: Sequence[tuple[Tensor, ...]]) -> Cache:
        """For each layer: keys and values, or latents with their rotary keys, as strided
        [slots, heads, width]; or recurrent states [slots, floats]."""
        return Cache(self._native, tuple(layers))

    def step(
        self,
        embeddings: Tensor,
        positions: Tensor,
        cache: Cache,
        places: Sequence[Places],
        states: States | tuple[()],
        kept: Tensor,
        trace: tuple[Tensor, ...] = (),
    ) -> Tensor:
        """Extend the cache by T tokens, and return the logits of those in `kept`, which rises.

        `places` goes with `windows`. `trace` holds the streams of a parity check; see the core.
        """
        logits = torch.empty(kept.shape[0], self._vocabulary, dtype=embeddings.dtype, device="cpu")
        self._native.step(cache, embeddings, positions, tuple(places), states, kept, logits, trace)
        return logits

    def rest(self) -> None:
        stop_thread_pool()
