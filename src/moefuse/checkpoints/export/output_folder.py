"""Writes a checkpoint's files so that the folder is either complete or has no config.json."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from moefuse.checkpoints.config import SIDE_FILES
from moefuse.checkpoints.errors import one_line
from moefuse.checkpoints.folder import SINGLE_FILE, TOKENIZER_FILES, copy_unmarked

SHARD_BYTES = 1 << 30
# Inside the folder, which may be a mount point, and so cannot be renamed into place.
_STAGING = ".moefuse-partial"
_CONFIG = "config.json"
_COMPANIONS = (
    "generation_config.json",
    *TOKENIZER_FILES,
    "*.model",
    "*processor_config.json",
    "LICENSE*",
)
# What an older checkpoint may have left that would be read with the new one. All else stays.
_OLDER = (
    _CONFIG,
    SINGLE_FILE,
    f"{SINGLE_FILE}.index.json",
    "model-[0-9]*-of-[0-9]*.safetensors",
    *SIDE_FILES,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)


def check_destination(folder: Path, source: Path, overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise ValueError(f"{folder} is a file; name a new folder")
    if folder.samefile(source):
        raise ValueError(f"{folder} is the model's own folder; name another")
    if not overwrite and any(path.name != _STAGING for path in folder.iterdir()):
        raise ValueError(f"{folder} is not empty; name another folder, or pass --overwrite")


class OutputFolder:
    """Holds one shard in memory. Nothing shows in the folder before `finish`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._staging = folder, folder / _STAGING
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

    def copy_companions(self, source: Path) -> None:
        """The tokenizer, the generation config and the like."""
        for path in _matching(source, _COMPANIONS):
            copy_unmarked(path, self._staging / path.name)

    def finish(self, config: dict[str, Any]) -> None:
        self._write_shard()
        (self._staging / _CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        self._name_shards()
        staged = sorted(self._staging.iterdir(), key=lambda path: path.name == _CONFIG)
        for path in staged:
            path.chmod(self._staging.stat().st_mode & 0o666)  # safetensors ignores the umask
            with path.open("rb") as file:
                os.fsync(file.fileno())
        for path in _matching(self._folder, _OLDER):
            path.unlink()
        for path in staged:
            path.rename(self._folder / path.name)

    def _write_shard(self) -> None:
        try:
            save_file(self._pending, self._staging / str(len(self._shards)), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"{self._folder} cannot be written: {one_line(error)}") from error
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def _name_shards(self) -> None:
        count = len(self._shards)
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._shards):
            file = f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else SINGLE_FILE
            (self._staging / str(number)).rename(self._staging / file)
            weight_map |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self.bytes}, "weight_map": weight_map}
            (self._staging / f"{SINGLE_FILE}.index.json").write_text(json.dumps(index, indent=2))


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[OutputFolder]:
    """Takes away what it wrote unless it was finished. A killed run's files go in the next run."""
    is_new, staging = not folder.exists(), folder / _STAGING
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        try:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            yield OutputFolder(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another process is writing to {folder}") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield
    finally:
        os.close(descriptor)


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """In the patterns' order."""
    found = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return list(dict.fromkeys(found))
