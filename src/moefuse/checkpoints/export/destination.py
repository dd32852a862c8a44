"""Whether a checkpoint may be written to a folder. A command asks before it imports torch."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.export.staging import CONFIG, Staging
from moefuse.checkpoints.sources.folder import SINGLE_FILE, STAGING, read_json, read_weight_map

INDEX = f"{SINGLE_FILE}.index.json"
_NOT_CONTENTS = (STAGING, "lost+found")  # the second is in every new ext4 volume


def prepare_destination(folder: Path, overwrite: bool) -> None:
    """Restores what a killed run set aside, then refuses a folder that may not be written."""
    nearest = next(filter(os.path.lexists, (folder, *folder.absolute().parents)))
    if not nearest.is_dir():
        raise ValueError(f"{nearest} is a file; name a new folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise ValueError(f"{nearest} cannot be written to; name another folder")
    if nearest == folder:
        with locked(folder):
            Staging(folder).undo()
        check_replaceable(folder, overwrite)


def check_replaceable(folder: Path, overwrite: bool) -> None:
    if all(path.name in _NOT_CONTENTS for path in folder.iterdir()):
        return
    if not _holds_checkpoint(folder):
        raise ValueError(
            f"{folder} is not empty, and holds no checkpoint for --overwrite to replace; "
            "name a new or empty folder"
        )
    if not overwrite:
        raise ValueError(f"{folder} is not empty; name another folder, or pass --overwrite")


def _holds_checkpoint(folder: Path) -> bool:
    if not (folder / CONFIG).is_file() or not weight_files(folder):
        return False
    try:
        return isinstance(read_json(folder / CONFIG).get("model_type"), str)
    except CheckpointError:
        return False


def weight_files(folder: Path) -> set[str]:
    """Only those that are the model's by their names or by its index."""
    names = {SINGLE_FILE, *(path.name for path in folder.glob("model-*-of-*[0-9].safetensors"))}
    if (folder / INDEX).is_file():
        names.update(read_weight_map(folder).files)
    return {name for name in names if "/" not in name and (folder / name).is_file()}


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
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
