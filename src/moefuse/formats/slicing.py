"""Parts of a weight, each with exactly the values that it had in the whole."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from moefuse.formats.format import ELEMENT_BITS, INTEGER_ELEMENTS
from moefuse.formats.weight import QuantizedWeight, Weight, derive, map_tensors, shape_of

SMALLEST_GROUP = 32  # but for fp4, whose scales fix its groups


def column_unit(group_sizes: Iterable[int | None], columns: int) -> int:
    """Cuts at multiples of this fall on the edges of all these groups. None is for no groups."""
    return math.lcm(*(size if size and size < columns else SMALLEST_GROUP for size in group_sizes))


def _map_rows(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    """All rows share one `g_idx`, which `map_tensors` would spell out for each."""
    if isinstance(weight, Tensor):
        return change(weight)
    changed = map_tensors(derive(weight, g_idx=None), change)
    assert isinstance(changed, QuantizedWeight)
    return derive(changed, g_idx=weight.g_idx)


def slice_rows(weight: Weight, rows: slice) -> Weight:
    """Of [..., out, in]. Each row has its own scales, so any cut will do."""
    return _map_rows(weight, lambda tensor: tensor[..., rows, :])


def gather_rows(weight: Weight, rows: Tensor) -> Weight:
    """Of [E, out, in], the rows [E, n] of each expert."""
    experts, height, _ = shape_of(weight)
    places = (rows + height * torch.arange(experts, device=rows.device)[:, None]).flatten()

    # `index_select` copies whole rows, where indexing with tensors takes one value at a time.
    def take(tensor: Tensor) -> Tensor:
        return (
            tensor.flatten(0, 1).index_select(0, places.to(tensor.device)).unflatten(0, rows.shape)
        )

    return _map_rows(weight, take)


def slice_columns(weight: Weight, columns: slice) -> Weight:
    """Of [..., out, in] with its groups in order. The cut must start on a group's edge."""
    if isinstance(weight, Tensor):
        return weight[..., columns]
    sliced = _in_even_groups(weight, columns)
    if sliced is None:
        raise ValueError(
            f"inputs {columns.start} to {columns.stop} do not lie in whole groups of "
            f"{weight.group_size}"
        )
    return sliced


def take_columns(weight: Weight, columns: slice) -> tuple[Weight, Tensor | None]:
    """Any run of a matrix's inputs, even if that cuts its groups or they are shuffled.

    Where it gives indices too, column j of the result meets input `indices[j]` of the run.
    """
    if isinstance(weight, Tensor):
        return weight[..., columns], None
    sliced = _in_even_groups(weight, columns)
    return _in_padded_groups(weight, columns) if sliced is None else (sliced, None)


def _in_even_groups(weight: QuantizedWeight, columns: slice) -> QuantizedWeight | None:
    """A cut inside a group gives smaller groups that repeat its scale, if any size fits."""
    start, stop, _ = columns.indices(weight.codes.shape[-1])
    if weight.g_idx is not None:
        return None
    codes, device = weight.codes[..., start:stop], weight.codes.device
    size, is_fixed = weight.group_size or weight.codes.shape[-1], weight.element == "fp4"
    if not is_fixed and start // size == (stop - 1) // size:
        return _with_groups(weight, codes, torch.tensor([start // size], device=device), None)
    for smaller in (size,) if is_fixed else (size, 128, 64, 32):
        if size % smaller == 0 and start % smaller == 0:
            groups = torch.arange(start, stop, smaller, device=device) // size
            return _with_groups(weight, codes, groups, smaller)
    return None


def _in_padded_groups(weight: QuantizedWeight, columns: slice) -> tuple[QuantizedWeight, Tensor]:
    """What the run has of each group is filled up with weights of zero, to whole small groups."""
    width, device = weight.codes.shape[-1], weight.codes.device
    size = weight.group_size or width
    smaller = size if weight.element == "fp4" else SMALLEST_GROUP
    in_order = torch.arange(width, device=device) // size
    group_of, order = (in_order if weight.g_idx is None else weight.g_idx[0])[columns].sort(
        stable=True
    )
    present, counts = group_of.long().unique_consecutive(return_counts=True)
    pieces = -(-counts // smaller)
    owner = torch.repeat_interleave(pieces * smaller)  # of each new column, as a place in `present`
    starts = (pieces.cumsum(0) - pieces) * smaller
    place = torch.arange(len(owner), device=device) - starts[owner]
    is_real = place < counts[owner]
    # Filling meets an input of its own group, so it does not coarsen int8 activations either.
    indices = order[(counts.cumsum(0) - counts)[owner] + place * is_real]
    codes = weight.codes[:, columns].index_select(1, indices)
    codes = codes.where(is_real, _codes_of_zero(weight, present[owner]))
    return _with_groups(weight, codes, present.repeat_interleave(pieces), smaller), indices


def _codes_of_zero(weight: QuantizedWeight, groups: Tensor) -> Tensor | int:
    if weight.zeros is not None:
        return weight.zeros.index_select(-1, groups)
    return 1 << (ELEMENT_BITS[weight.element] - 1) if weight.element in INTEGER_ELEMENTS else 0


def _with_groups(
    weight: QuantizedWeight, codes: Tensor, groups: Tensor, size: int | None
) -> QuantizedWeight:
    """`groups` names the former group of each new one."""

    def take(tensor: Tensor) -> Tensor:
        raw = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor  # few take float8
        return raw.index_select(-1, groups).view(tensor.dtype)

    return derive(
        weight,
        codes=codes,
        scales=take(weight.scales),
        zeros=None if weight.zeros is None else take(weight.zeros),
        g_idx=None,
        group_size=size if len(groups) > 1 or weight.element == "fp4" else None,
    )
