"""Whether a layer's keys and values can be cached in 16 bits.

The weights decide, not the tokens, so the answer holds for every batch and a cache can be sized
ahead. That works because a projection's input is RMS-normalized: of H values, its length is at
most sqrt(H), so no channel strays from its bias by more than sqrt(H) times its usual spread.
"""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from moefuse import backends
from moefuse.backends.decoder import DeltaNetWeights, GQAWeights, LayerWeights, Norm, Product
from moefuse.backends.interface import Packed

# Random inputs give the spreads without unpacking a weight. With this many, the odds that one
# comes out four times too small are below 1e-13, and the step would still refuse to overflow.
_PROBES, _MARGIN = 32, 4
# Beside a bias of this many spreads, float16's steps cost a channel what int8 activations do.
_LARGEST_BIAS = 16


def dtype_for(
    dtype: torch.dtype, layer: LayerWeights, packed: Callable[[Product], Packed]
) -> torch.dtype:
    """For a model of this type. A recurrent state is a long sum, and stays in float32."""
    if isinstance(own := layer.attention, DeltaNetWeights):
        return torch.float32
    if isinstance(own, GQAWeights):
        key, value, norms = own.key, own.value or own.key, (own.key_norm, own.value_norm)
    else:
        key, value, norms = own.latent, own.latent, (None, own.latent_norm)
    if dtype == torch.float32:
        if not packed(key).layout.activations.is_quantized:
            return dtype
        dtype = torch.float16  # beside int8 activations it loses little, and halves a long read
    gains, rotation = _gains(layer.attention_norm), math.sqrt(2) * own.rotation.scale
    keys_fit = _fits(dtype, gains, packed(key), norms[0], rotation)
    return dtype if keys_fit and _fits(dtype, gains, packed(value), norms[1], 1) else torch.float32


def _gains(norm: Norm) -> Tensor:
    return torch.ones(1, device="cpu") if norm.gain is None else norm.gain.float() + norm.offset


def _fits(
    dtype: torch.dtype, input_norm: Tensor, projection: Packed, head_norm: Norm | None, gain: float
) -> bool:
    """`head_norm` follows the projection, and what follows that multiplies by at most `gain`."""
    spreads = _spreads(input_norm, projection)
    biases = torch.zeros_like(spreads) if projection.bias is None else projection.bias.abs()
    if (biases.flatten() > _LARGEST_BIAS * spreads).any():
        return False
    sizes = spreads if head_norm is None else _gains(head_norm).abs().double()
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
