"""Paged attention behind transformers' attention interface.

Layers call it in the same order in every pass, so the nth call has the nth cache.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from moefuse.backends.attention import AttentionKernels, Heads, PagedBatch, PagedLayer, attend
from moefuse.backends.latent import Latent
from moefuse.hf import internals
from moefuse.spec import GQA, MLA, Unsupported

_NAME = "moefuse"
# What layers pass on to attention without its changing the result. The mask says the window.
_IDLE_OPTIONS = {"dropout", "sliding_window", "position_ids", "use_cache", "return_dict"}
_IDLE_OPTIONS |= {"output_attentions", "output_hidden_states", "output_router_logits"}
_IDLE_OPTIONS |= {"logits_to_keep"}

_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


def _attention(module: Any, *tensors: Any, **options: Any) -> tuple[Tensor, None]:
    return _attend.get()(module, *tensors, **options), None


def _mask(
    mask_function: Callable[..., Any], local_size: int | None = None, **others: Any
) -> Tensor:
    """It holds nothing. Its last size is the sliding window, or 0."""
    if isinstance(_attend.get(), Survey):
        window = local_size or 1 << 20
        query, zero = torch.tensor(3 * window // 2), torch.tensor(0)
        distances = torch.tensor([-1, 0, window - 1, window])
        expected = [False, True, True, not local_size]
        if mask_function(zero, zero, query, query - distances).tolist() != expected:
            raise Unsupported(
                "its attention has a mask that is neither causal nor a sliding window"
            )
    return torch.empty(0, 0, 0, local_size or 0, device="meta")


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)


def install(twin: Any) -> None:
    for module in twin.modules():
        if hasattr(getattr(module, "config", None), "model_type"):
            internals.set_attention_name(module.config, _NAME)
        if hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj"):
            like = torch.empty(0, dtype=twin.dtype, device=twin.device)
            module.latent = Latent(
                module.kv_b_proj, module.qk_nope_head_dim, module.v_head_dim, like
            )
            module.expand_kv = lambda latent, rotary_key: (latent, rotary_key)  # as key and value


@contextlib.contextmanager
def attending(call: Callable[..., Tensor]) -> Iterator[None]:
    outer = _attend.set(call)
    try:
        yield
    finally:
        _attend.reset(outer)


class Survey:
    """Stands in for attention in one pass, to learn what each call asks for."""

    def __init__(self) -> None:
        self.kinds: list[GQA | MLA] = []
        self.caches: list[int] = []  # of each call, since a layer may read an earlier one's
        self._keys: list[Tensor] = []

    def __call__(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> Tensor:
        given = {name: each for name, each in options.items() if each is not None}
        scale, softcap = given.pop("scaling", query.shape[3] ** -0.5), given.pop("softcap", None)
        is_causal = given.pop("is_causal", getattr(module, "is_causal", True))
        if unknown := given.keys() - _IDLE_OPTIONS - {"s_aux"}:
            raise Unsupported(f"its attention takes {min(unknown)}")
        if not (is_causal and isinstance(attention_mask, Tensor) and attention_mask.is_meta):
            raise Unsupported("its attention makes a mask of its own")
        rule = {
            "scale": float(scale),
            "window": attention_mask.shape[3] or None,
            "softcap": softcap,
        }
        batch, heads, tokens, _ = query.shape
        kind: GQA | MLA
        if hasattr(module, "latent"):
            kind, width = MLA(heads, value.shape[3], key.shape[3], **rule), module.v_head_dim
        else:
            width = value.shape[3]
            kind = GQA(heads, key.shape[1], key.shape[3], width, **rule)
        earlier = (
            at for at, each in enumerate(self._keys) if each is key and self.kinds[at] == kind
        )
        self.caches.append(next(earlier, len(self.kinds)))
        if self.caches[-1] == len(self.kinds):
            self.kinds.append(kind)
            self._keys.append(key)
        return query.new_zeros(batch, tokens, heads, width)


@dataclasses.dataclass
class PagedCalls:
    """Attention in one pass."""

    kernels: AttentionKernels
    layers: Iterator[PagedLayer]
    batch: PagedBatch

    def __call__(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any
    ) -> Tensor:
        layer = next(self.layers)
        layer.sinks = options.get("s_aux")
        new = Heads(*(_by_token(each, layer.keys.dtype) for each in (query, key, value)))
        if isinstance(layer.kind, MLA):
            out = module.latent.attend(
                self.kernels, layer, Heads(new.queries, new.values, new.keys), self.batch
            )
        else:
            out = attend(self.kernels, layer, new, self.batch)
        return out.unflatten(0, (len(query), -1)).to(query.dtype)


def _by_token(heads: Tensor, dtype: torch.dtype) -> Tensor:
    """From [B, heads, T, width], where B or T is 1."""
    rows = heads.transpose(1, 2).flatten(0, 1).to(dtype)
    return rows if rows.stride(2) == 1 else rows.contiguous()
