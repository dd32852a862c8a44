"""Every tensor of a folder's safetensors files, by name, read on demand."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moefuse.checkpoints.errors import CheckpointError, one_line
from moefuse.checkpoints.sources.folder import gguf_error, refuse_pointer

_DTYPES = {
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
_BYTES_PER_READER = 1 << 21  # below this, handing work to a thread costs more than the copy
_MOST_READERS = 8
_MOST_AXES, _LONGEST_EMPTY = 8, 1 << 20
_LARGEST_PINNED = 1 << 27  # PyTorch never gives pinned memory back


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    path: Path
    start: int


class _Piece(NamedTuple):
    path: Path
    start: int
    into: memoryview


class Index:
    """Reads rather than maps: mapped pages would count against the process until it lets go."""

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self._reader_count = min(_MOST_READERS, torch.get_num_threads())
        self._readers = ThreadPoolExecutor(self._reader_count)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def form(self, name: str, run: slice | None = None) -> tuple[torch.dtype, tuple[int, ...]]:
        """The type and shape of a tensor, or of a run along its first axis."""
        stored, shape, *_ = self._entries[name]
        if stored not in _DTYPES:
            raise CheckpointError(f"{name} is stored as {stored}, which is not supported")
        # A file's size vouches for no axis of an empty tensor.
        if len(shape) > _MOST_AXES or (
            0 in shape and math.prod(filter(None, shape)) > _LONGEST_EMPTY
        ):
            raise CheckpointError(f"{name} has the shape {list(shape)}, which no weight can have")
        return _DTYPES[stored], shape if run is None else (len(range(shape[0])[run]), *shape[1:])

    def read(self, names: Sequence[str], device: torch.device, run: slice | None = None) -> Tensor:
        """Tensors of one type and shape, stacked; or a run along the first axis of each."""
        entries = [self._entries[name] for name in names]
        dtype, shape = self.form(names[0], run)
        skipped = 0 if run is None else run.start * math.prod(shape[1:]) * dtype.itemsize
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(len(names), *shape, dtype=dtype, device=device)
        pinned = device.type == "cuda" and len(names) * size <= _LARGEST_PINNED
        data = torch.empty(len(names), size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        pieces = [
            _Piece(entry.path, entry.start + skipped + at, row.data[at : at + _BYTES_PER_READER])
            for entry, row in zip(entries, data.numpy(), strict=True)
            for at in range(0, size, _BYTES_PER_READER)
        ]
        count = min(self._reader_count, data.nbytes // _BYTES_PER_READER)
        if count > 1:
            list(self._readers.map(_fill, (pieces[first::count] for first in range(count))))
        else:
            _fill(pieces)
        return data.to(device, non_blocking=pinned).view(dtype).view(len(names), *shape)


def _fill(pieces: list[_Piece]) -> None:
    for path in {piece.path for piece in pieces}:
        try:
            with path.open("rb", buffering=0) as file:
                for _, start, into in (piece for piece in pieces if piece.path == path):
                    while into and (count := os.preadv(file.fileno(), [into], start)):
                        start, into = start + count, into[count:]
                    if into:
                        raise CheckpointError(f"{path} became shorter while it was being read")
        except OSError as error:
            raise CheckpointError(f"{path} cannot be read: {one_line(error)}") from error


def read_header(path: Path) -> dict[str, Entry]:
    _validate(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {
        name: Entry(each["dtype"], tuple(each["shape"]), path, 8 + length + each["data_offsets"][0])
        for name, each in header.items()
    }


def _validate(path: Path) -> None:
    """The library checks that every tensor's shape, type and place agree with the file's size."""
    try:
        with safe_open(path, "pt", backend="pread"):
            pass
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {one_line(error)}") from error
    except SafetensorError as error:
        with path.open("rb") as file:
            start = file.read(64)
        refuse_pointer(path, start)
        if start.startswith(b"GGUF"):
            raise gguf_error(path) from error
        raise CheckpointError(
            f"{path} is cut short or is not a safetensors file ({one_line(error)}); "
            "download it again"
        ) from error
