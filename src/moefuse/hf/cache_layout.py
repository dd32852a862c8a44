"""What a model's cache holds for a sequence, found without its weights.

The stock layers run on a few tokens, with their large products left out, and their cache is
measured. So a new family needs no formula.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from moefuse.hf import configs, internals
from moefuse.hf.general.stock import StockLayers, contents
from moefuse.layers.sharding import Nothing
from moefuse.models import walker
from moefuse.runtime.cache import CacheLayout

_FEW = 2, 11
_BLOCK = 128  # sparse attention keeps something for each block of tokens, whose size divides this
_CHUNK = 4  # a recurrent layer pads its tokens to a chunk, and takes memory by the square of that


@torch.no_grad()
def foresee_layout(config: Any, dtype: torch.dtype) -> CacheLayout:
    with internals.without_notices(), _NoProducts():
        layers = StockLayers(_hollow(config, dtype))
        caches = [layers.probe(tokens) for tokens in _FEW]
        token_bytes: Counter[int | None] = Counter()
        for layer in caches[0].layers:
            size = sum(each[..., :1, :].nbytes for each in _keys_and_values(layer) if each.numel())
            token_bytes[getattr(layer, "sliding_window", None)] += size
        (earlier, rest), growth = map(_other_bytes, caches), 0
        if rest != earlier:
            growth = (_other_bytes(layers.probe(_FEW[1] + _BLOCK)) - rest) // _BLOCK
    token_bytes[None] += growth
    state_bytes = max(0, rest - growth * _FEW[1]) or None
    if walker.can_fuse(config):  # a fused delta net lays its state out in its own way
        own = (getattr(each, "linear_attn", None) for each in layers.model.base_model.layers)
        state_bytes = CacheLayout.of(
            (walker.delta_net_of(each), dtype) for each in own if each
        ).state_bytes
    return CacheLayout(+token_bytes, state_bytes)


class _NoProducts(TorchDispatchMode):
    """For those that a family's own modules make."""

    def __torch_dispatch__(
        self, operation: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        if operation in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            left, right = arguments
            return left.new_zeros(*left.shape[:-1], right.shape[-1])
        return operation(*arguments, **options or {})


def _hollow(config: Any, dtype: torch.dtype) -> Any:
    """Each of its tensors is a single 1, spread over the tensor's shape."""
    model = configs.skeleton(config).eval()
    for name, module in internals.large_modules(model).items():
        if not isinstance(module, nn.Embedding):
            model.set_submodule(name, Nothing(getattr(module, "out_features", None)))
    pinned = tuple(model._keep_in_fp32_modules_strict or ())

    def spread(name: str, like: Tensor) -> Tensor:
        kind = torch.float32 if any(each in name for each in pinned) else dtype
        kind = kind if like.is_floating_point() else like.dtype
        return torch.ones((), dtype=kind, device="cpu").expand(like.shape)

    for prefix, module in model.named_modules():
        for name, each in list(module.named_parameters(prefix, False, False)):
            setattr(module, name.rpartition(".")[2], nn.Parameter(spread(name, each), False))
        for name, each in list(module.named_buffers(prefix, False, False)):
            setattr(module, name.rpartition(".")[2], spread(name, each))
        if hasattr(module, "chunk_size"):
            module.chunk_size = _CHUNK
    model.register_forward_pre_hook(lambda _, ids: (ids[0] * 0,))  # in any vocabulary
    internals.mend(model, dtype)
    return model


def _keys_and_values(layer: Any) -> list[Tensor]:
    """They may be one tensor."""
    parts = map(vars(layer).get, ("keys", "values"))
    return list({id(each): each for each in parts if isinstance(each, Tensor)}.values())


def _other_bytes(cache: Any) -> int:
    counted = {id(each) for layer in cache.layers for each in _keys_and_values(layer)}
    tensors = {id(each): each for each in contents(cache).values() if isinstance(each, Tensor)}
    return sum(each.nbytes for key, each in tensors.items() if key not in counted and each.ndim)
