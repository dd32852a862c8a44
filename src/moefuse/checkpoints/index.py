"""Every tensor of a folder's safetensors files, by name, read on demand."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from moefuse.checkpoints.errors import CheckpointError, one_line
from moefuse.checkpoints.folder import (
    SINGLE_FILE,
    checked_path,
    find_unindexed,
    gguf_error,
    read_weight_map,
    refuse_pointer,
)


class Index:
    def __init__(self, folder: Path) -> None:
        if (folder / SINGLE_FILE).exists():
            weight_map, files = {}, [SINGLE_FILE]
        elif weight_map := read_weight_map(folder):
            files = sorted(set(weight_map.values()))
        else:
            files = find_unindexed(folder, lambda file: _open(checked_path(folder, file)).keys())

        self._homes: dict[str, tuple[Path, Any]] = {}
        for file in files:
            path = checked_path(folder, file)
            opened = _open(path)
            for name in opened.keys():  # noqa: SIM118 (an open file is no mapping)
                if name in self._homes and name not in weight_map:
                    raise CheckpointError(f"{name} is in more than one file of {folder}")
                if name not in self._homes or weight_map[name] == file:
                    self._homes[name] = path, opened

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._homes[name][1].get_slice(name).get_shape())

    def read(self, name: str, run: slice | None = None) -> Tensor:
        """The tensor, or a run along its first axis."""
        path, opened = self._homes[name]
        try:
            if run is None:
                return opened.get_tensor(name)
            # Only a mapped file gives a slice without reading the whole tensor.
            with safe_open(path, "pt") as mapped:
                return mapped.get_slice(name)[run].clone()
        except SafetensorError as error:
            raise CheckpointError(f"{name} cannot be read: {one_line(error)}") from error


def _open(path: Path) -> Any:
    try:
        # Mapped pages would count against the process until the whole file is closed.
        return safe_open(path, "pt", backend="pread")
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
