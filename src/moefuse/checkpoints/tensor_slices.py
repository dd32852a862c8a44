"""A slice of stored tensors along each of their axes, read without the rest."""

import math
import mmap
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from moefuse.checkpoints.errors import CheckpointError, one_line
from moefuse.checkpoints.index import Entry, Index

TensorSlice = tuple[slice, ...]


def read_slice(
    index: Index, names: Sequence[str], device: torch.device, tensor_slice: TensorSlice
) -> Tensor:
    """From tensors of one type and shape, stacked."""
    dtype, shape = index.form(names[0])
    sizes = [len(range(size)[run]) for size, run in zip(shape, tensor_slice, strict=True)]
    if sizes[1:] == list(shape[1:]):
        return index.read(names, device, slice(*tensor_slice[0].indices(shape[0])))
    data = torch.empty(len(names), *sizes, dtype=dtype, device="cpu")
    raw = data.view(torch.uint8).numpy().view(f"u{dtype.itemsize}")
    for name, into in zip(names, raw, strict=True):
        _copy(index[name], tensor_slice, into)
    return data.to(device)


def _copy(entry: Entry, tensor_slice: TensorSlice, into: numpy.ndarray) -> None:
    """Through a brief mapping, since reading would take a system call for each row."""
    margin = entry.start % mmap.ALLOCATIONGRANULARITY
    size = margin + math.prod(entry.shape) * into.itemsize
    try:
        with entry.path.open("rb") as file:
            start = entry.start - margin
            mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{entry.path} cannot be read: {one_line(error)}") from error
    into[...] = numpy.frombuffer(mapping, into.dtype, offset=margin).reshape(entry.shape)[
        tensor_slice
    ]
