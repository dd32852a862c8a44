"""Act-order: shuffled groups become groups in order, and an order in which to read the input.

An *order* is int32 [..., in]. Stored column j meets input `order[j]`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moefuse.formats.weight import Weight, derive


def _take_columns(codes: Tensor, order: Tensor) -> Tensor:
    return codes.gather(-1, order.expand(codes.shape))


def _stable_order(groups: Tensor) -> Tensor:
    """NumPy sorts narrow integers by counting, several times faster than PyTorch compares them."""
    if groups.is_cpu and groups.shape[-1] <= 1 << 16:
        return torch.from_numpy(groups.numpy().astype("uint16").argsort(kind="stable"))
    return groups.argsort(dim=-1, stable=True)


def sort_columns(
    weight: Weight, take: Callable[[Tensor, Tensor], Tensor] = _take_columns
) -> tuple[Weight, Tensor | None]:
    """The weight with its groups in order, and that order; None if they were already."""
    if isinstance(weight, Tensor) or weight.g_idx is None:
        return weight, None
    order = _stable_order(weight.g_idx)
    return derive(weight, codes=take(weight.codes, order), g_idx=None), order[..., 0, :].int()


def unsort(values: Tensor, order: Tensor | None, axis: int) -> Tensor:
    """Undo an order [E, n] along axis 1 or 2 of values [E, out, in]."""
    if order is None:
        return values
    inverse = order.to(values.device).argsort(-1).unsqueeze(3 - axis)
    return values.gather(axis, inverse.expand(values.shape))
