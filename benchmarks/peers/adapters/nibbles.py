"""The packing that Marlin and Humming both start from."""

import torch
from torch import Tensor


def to_words(codes: Tensor) -> Tensor:
    """Each eight 4-bit codes of the last axis as an int32, with the first in the lowest bits."""
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).contiguous().view(torch.int32)
