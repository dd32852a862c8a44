"""An embedding too large for one file, such as Qwen4's n-gram table, stored in shards of rows."""

import re
from collections.abc import Iterator

import torch
from torch import Tensor

from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.layouts import FLOATS, Shape
from moefuse.checkpoints.store import CPU, Store

SHARD = re.compile(r"\.shard_(\d{1,9})(?=\.weight$)")
_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
_TYPES["F8_E4M3"] = torch.float8_e4m3fn
_BYTES_PER_READ = 1 << 26


class StoredTable:
    """Checked from the headers alone. It may be in one piece, and in FP8 with a single scale."""

    def __init__(self, store: Store, module: str, shape: Shape) -> None:
        self._store, self.shape = store, shape
        self._shards = _shards(store, module)
        first = store[self._shards[0]]
        for name in self._shards:
            stored_type, stored_shape = store[name][:2]
            if stored_type != first.dtype or stored_type not in _TYPES:
                wanted = first.dtype if first.dtype in _TYPES else " or ".join(_TYPES)
                raise self._error(name, f"must be stored as {wanted}, not {stored_type}")
            if stored_shape[1:] != shape[1:]:
                raise self._error(name, f"must have {shape[1]} columns, not {list(stored_shape)}")
        if (rows := sum(store[name].shape[0] for name in self._shards)) != shape[0]:
            raise CheckpointError(
                f"{module} must have {shape[0]} rows, but what is stored of it has {rows}"
            )
        self.stored_type = first.dtype
        self.dtype, self.scale = _TYPES[first.dtype], 1.0
        self._scales = [] if self.dtype in FLOATS else [f"{module}.weight_scale"]
        for name in self._scales:
            is_row = name in store and store[name].shape == (1,)
            self.scale = store.as_stored(name, (1,) * is_row, FLOATS, CPU).item()
            if not 0 < self.scale < torch.inf:
                raise self._error(name, f"must be positive and finite, not {self.scale}")
        store.unread.difference_update(self._shards)

    def read(self) -> Tensor:
        """A little at a time, since there is seldom room for the table twice."""
        table, filled = torch.empty(self.shape, dtype=self.dtype, device=CPU), 0
        for rows in self.runs():
            table[filled : filled + len(rows)] = rows
            filled += len(rows)
        return table

    def runs(self) -> Iterator[Tensor]:
        """Its rows, in order."""
        step = max(1, _BYTES_PER_READ // (self.shape[1] * self.dtype.itemsize))
        for name in self._shards:
            for start in range(0, self._store[name].shape[0], step):
                yield self._store.read([name], CPU, slice(start, start + step))[0]

    @property
    def joined_name(self) -> str:
        """The name on disk that it has, or would have, in one piece."""
        return SHARD.sub("", self._store.stored_name(self._shards[0]))

    def as_stored(self) -> Iterator[tuple[str, Tensor]]:
        """Its tensors, under their names on disk."""
        for name in self._shards + self._scales:
            yield self._store.stored_name(name), self._store.read([name], CPU)[0]

    def _error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self._store.stored_name(name)} {problem}")


def _shards(store: Store, module: str) -> list[str]:
    if (whole := f"{module}.weight") in store:
        return [whole]
    found = (SHARD.search(name) for name in store if name.startswith(f"{module}.shard_"))
    count = max(1, sum(map(bool, found)))
    names = [f"{module}.shard_{number}.weight" for number in range(count)]
    if missing := next((name for name in names if name not in store), None):
        raise CheckpointError(f"{missing} is missing from the checkpoint")
    return names
