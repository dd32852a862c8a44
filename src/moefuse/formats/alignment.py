"""Padding a weight to a kernel's tiles, and taking the padding off again."""

import torch
from torch import Tensor

from moefuse.formats.weight import Weight, derive


def _pad(tensor: Tensor, rows: int, columns: int) -> Tensor:
    missing = (0, columns - tensor.shape[-1], 0, rows - tensor.shape[-2])
    if not any(missing):
        return tensor
    raw = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor  # few take float8
    return torch.nn.functional.pad(raw, missing).view(tensor.dtype)


def align(weight: Weight, rows: int, columns: int, group_size: int) -> Weight:
    """Grow a weight to `rows` by `columns`, with a scale for every `group_size` inputs.

    `group_size` must divide `columns` and the weight's own group size; larger groups repeat their
    scales. New rows are zero. New columns are finite but not zero, so a kernel feeds them zeros.
    """
    if isinstance(weight, Tensor):
        return _pad(weight, rows, columns)
    groups = columns // group_size
    repeats = (weight.group_size or columns) // group_size

    def regroup(per_group: Tensor) -> Tensor:
        if repeats > 1:
            per_group = per_group.repeat_interleave(repeats, -1)[..., :groups]
        return _pad(per_group, rows, groups)

    return derive(
        weight,
        codes=_pad(weight.codes, rows, columns),
        scales=regroup(weight.scales),
        zeros=None if weight.zeros is None else regroup(weight.zeros),
        global_scale=None if weight.global_scale is None else _pad(weight.global_scale, rows, 1),
        group_size=group_size,
    )


def restore(aligned: Weight, rows: int, columns: int, group_size: int | None) -> Weight:
    """Undo `align`, given the original sizes."""
    if isinstance(aligned, Tensor):
        return aligned[..., :rows, :columns]
    width = aligned.codes.shape[-1]
    repeats = (group_size or width) // (aligned.group_size or width)
    groups = -(-columns // (group_size or columns))

    def regroup(per_group: Tensor) -> Tensor:
        return per_group[..., :rows, ::repeats][..., :groups]

    return derive(
        aligned,
        codes=aligned.codes[..., :rows, :columns],
        scales=regroup(aligned.scales),
        zeros=None if aligned.zeros is None else regroup(aligned.zeros),
        global_scale=None if aligned.global_scale is None else aligned.global_scale[..., :rows, :],
        group_size=group_size,
    )
