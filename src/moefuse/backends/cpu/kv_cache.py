"""Whether a layer's keys and values can be cached in 16 bits.

The weights decide, not the tokens, so the answer holds for every batch and a cache can be sized
ahead. That works because a projection's input is RMS-normalized: of H values, its length is at
most sqrt(H), so no channel strays from its bias by more than sqrt(H) times its usual spread.
"""

import dataclasses
import math

import torch
from torch import Tensor

from moefuse import backends
from moefuse.backends.interface import Packed

# Random inputs give the spreads without unpacking a weight. With this many, the odds that one
# comes out four times too small are below 1e-13, and the step would still refuse to overflow.
_PROBES, _MARGIN = 32, 4
# Beside a bias of this many spreads, float16's steps cost a channel what int8 activations do.
_LARGEST_BIAS = 16


def fits(
    dtype: torch.dtype,
    input_norm: Tensor,
    projection: Packed,
    head_norm: Tensor | None = None,
    gain: float = 1.0,
) -> bool:
    """`head_norm` follows the projection, and what follows that multiplies by at most `gain`."""
    spreads = _spreads(input_norm, projection)
    biases = torch.zeros_like(spreads) if projection.bias is None else projection.bias.abs()
    if (biases.flatten() > _LARGEST_BIAS * spreads).any():
        return False
    sizes = spreads if head_norm is None else head_norm.abs().double()
    largest = gain * sizes.max() * (_MARGIN * math.sqrt(len(input_norm)) + _LARGEST_BIAS)
    limits = torch.finfo(dtype)
    is_subnormal = (sizes > 0) & (sizes < limits.smallest_normal)
    return bool(largest < limits.max and not is_subnormal.any())


def _spreads(input_norm: Tensor, projection: Packed) -> Tensor:
    """Each channel's standard deviation, for inputs that favour no direction."""
    generator, shape = torch.Generator().manual_seed(0), (_PROBES, len(input_norm))
    probes = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    out = probes.new_empty(_PROBES, projection.layout.rows)
    unbiased = dataclasses.replace(projection, bias=None)
    backends.named(projection.layout.backend).linear(probes * input_norm.detach(), unbiased, out)
    return out.double().square().mean(0).sqrt()
