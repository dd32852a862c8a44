"""One launch for each of a family's RMS norms, where its own code takes about eight."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from moefuse.backends.gpu.norm import normalize

_UNWEIGHTED_WIDTH = 64


def fuse_norms(twin: Any) -> None:
    """Those that behave as one are, whether their gain is the weight, one more, or absent."""
    for module in twin.modules():
        epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if not type(module).__name__.endswith("RMSNorm") or not isinstance(epsilon, float):
            continue
        if len(inspect.signature(module.forward).parameters) > 1:
            continue
        weight = getattr(module, "weight", None)
        if weight is not None and weight.ndim != 1:
            continue
        width = _UNWEIGHTED_WIDTH if weight is None else len(weight)
        gain = module(torch.full((1, width), 2.0**14, device=twin.device))
        gain = gain.view(-1, getattr(module, "group_size", None) or width)
        if _is_plain(module, gain, epsilon, twin.dtype) and (
            weight is not None or gain.eq(1).all()
        ):
            own = None if weight is None else gain
            module.forward = functools.partial(normalize, gain=own, epsilon=epsilon)


def _is_plain(module: Any, gain: Tensor, epsilon: float, dtype: torch.dtype) -> bool:
    ramp = torch.linspace(-1, 3, gain.numel(), device=gain.device)
    x = torch.stack([ramp, ramp * epsilon**0.5])
    groups = x.view(2, *gain.shape)
    expected = (groups * (groups.square().mean(2, keepdim=True) + epsilon).rsqrt() * gain).flatten(
        1
    )
    return module(x.to(dtype)).dtype == dtype and torch.allclose(module(x), expected, 1e-4, 1e-6)
