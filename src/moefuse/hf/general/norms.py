"""One launch for each of a family's RMS norms, where its own code takes about eight."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from moefuse.backends.decoder import Norm
from moefuse.backends.gpu.norm import normalize
from moefuse.hf import internals

_UNWEIGHTED_WIDTH = 64


def fuse_norms(twin: Any) -> None:
    """Those that behave as one are, whether their gain is the weight, one more, or absent."""
    for module in twin.modules():
        epsilon = internals.epsilon_of(module)
        if not type(module).__name__.endswith("RMSNorm") or not isinstance(epsilon, float):
            continue
        if len(inspect.signature(module.forward).parameters) > 1:
            continue
        weight = getattr(module, "weight", None)
        if weight is None:
            own, gain = None, torch.ones(1, _UNWEIGHTED_WIDTH, device=twin.device)
        elif weight.ndim == 1 and weight.is_contiguous():
            # A view, since nothing would tell a copy of a write through `weight.data`.
            own = gain = weight.detach().view(
                -1, getattr(module, "group_size", None) or len(weight)
            )
        else:
            continue
        for offset in (0,) if own is None else (0, 1):
            if _is_plain(module, gain.float() + offset, epsilon, twin.dtype):
                module.forward = functools.partial(normalize, norm=Norm(own, epsilon, offset))
                break


def _is_plain(module: Any, gain: Tensor, epsilon: float, dtype: torch.dtype) -> bool:
    ramp = torch.linspace(-1, 3, gain.numel(), device=gain.device)
    x = torch.stack([ramp, ramp * epsilon**0.5])
    groups = x.view(2, *gain.shape)
    expected = (groups * (groups.square().mean(2, keepdim=True) + epsilon).rsqrt() * gain).flatten(
        1
    )
    return module(x.to(dtype)).dtype == dtype and torch.allclose(module(x), expected, 1e-4, 1e-6)
