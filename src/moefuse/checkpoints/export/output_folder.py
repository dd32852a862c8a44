"""The folder that a checkpoint is written to: its shards, and the files that they replace."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moefuse.checkpoints.checkpoint import Checkpoint
from moefuse.checkpoints.config import SIDE_FILES
from moefuse.checkpoints.errors import one_line
from moefuse.checkpoints.export import companions
from moefuse.checkpoints.export.destination import INDEX, check_replaceable, locked, weight_files
from moefuse.checkpoints.export.staging import CONFIG, Staging
from moefuse.checkpoints.sources.folder import SINGLE_FILE
from moefuse.checkpoints.tables import StoredTable

SHARD_BYTES = 1 << 30
_METADATA = {"format": "pt"}


def _older(folder: Path, new: set[str]) -> list[Path]:
    """What the new files replace, and what would be read along with them. All else stays."""
    names = {*new, *weight_files(folder), INDEX, *SIDE_FILES, *companions.STANDARD}
    older = [path for path in folder.iterdir() if path.name in {*names, companions.TEMPLATES}]
    for path in (path for path in older if path.is_dir() and not path.is_symlink()):
        is_templates = path.name == companions.TEMPLATES
        for held in path.iterdir() if is_templates else [path]:
            if held.is_dir() or held.suffix != ".jinja":
                raise ValueError(f"{held} is no part of a checkpoint and is in the way; move it")
    return older


class OutputFolder:
    """Holds one shard in memory. Nothing shows in the folder before `finish`."""

    def __init__(self, folder: Path, staging: Staging, overwrite: bool) -> None:
        self._folder, self._staging, self._overwrite = folder, staging, overwrite
        self._new = staging.new
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._shards: list[list[str]] = []
        self.bytes = 0

    def add(self, tensors: dict[str, Tensor]) -> None:
        """These stay in one shard, since some readers look for a module's parts in one file."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > SHARD_BYTES:
            self._write_shard()
        self._pending |= {name: tensor.contiguous() for name, tensor in tensors.items()}
        self._pending_bytes += size
        self.bytes += size

    def add_joined(self, table: StoredTable) -> None:
        """As one tensor in a shard of its own. safetensors writes only what is wholly in memory."""
        size = math.prod(table.shape) * table.dtype.itemsize
        entry = {"dtype": table.stored_type, "shape": table.shape, "data_offsets": [0, size]}
        header = json.dumps({"__metadata__": _METADATA, table.joined_name: entry}).encode()
        header += b" " * (-len(header) % 8)
        with (self._new / str(len(self._shards))).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for rows in table.runs():
                file.write(rows.view(torch.uint8).numpy().data)
        self._shards.append([table.joined_name])
        self.bytes += size

    def copy_companions(self, source: Checkpoint) -> None:
        companions.copy_companions(source, self._new)
        self._to_replace()  # refuses now, and not after an hour's work

    def finish(self, config: dict[str, Any]) -> None:
        self._write_shard()
        self._name_shards()
        (self._new / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        self._staging.swap(self._to_replace())

    def _to_replace(self) -> list[Path]:
        check_replaceable(self._folder, self._overwrite)  # it may have filled meanwhile
        return _older(self._folder, {CONFIG, *(path.name for path in self._new.iterdir())})

    def _write_shard(self) -> None:
        path = self._new / str(len(self._shards))
        try:
            save_file(self._pending, path, _METADATA)
        except SafetensorError as error:
            raise OSError(f"{self._folder} cannot be written: {one_line(error)}") from error
        path.chmod(self._new.stat().st_mode & 0o666)  # safetensors ignores the umask
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def _name_shards(self) -> None:
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._shards):
            file = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else SINGLE_FILE
            (self._new / str(number)).rename(self._new / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self.bytes}, "weight_map": weight_map}
            (self._new / INDEX).write_text(json.dumps(index, indent=2))


@contextlib.contextmanager
def writing(folder: Path, overwrite: bool = False) -> Iterator[OutputFolder]:
    """Leaves the folder as it was unless the output was finished."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        staging = Staging(folder)
        try:
            staging.begin()
            yield OutputFolder(folder, staging, overwrite)
        finally:
            staging.clear()
            if is_new and not any(folder.iterdir()):
                folder.rmdir()
