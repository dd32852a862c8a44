"""Puts a checkpoint's files in a folder in place of older ones, and can undo that after a crash.

The folder may be a mount point or hold other files, so it cannot be renamed into place. Instead:

1. The new files are written to `new/` in a hidden folder, and a journal lists their names.
2. The old files move to `old/`, config.json first. Until the end no reader takes the folder.
3. The new files move up, config.json last. That rename commits.

Nothing is deleted before the commit. A journal without a config.json marks a swap to undo.
"""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from moefuse.checkpoints.sources.folder import STAGING

CONFIG = "config.json"


class Staging:
    """The caller holds the folder's lock."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._root = folder, folder / STAGING
        self.new, self._old = self._root / "new", self._root / "old"
        self._journal = self._root / "journal"
        for path in (self._root, self.new, self._old):
            if path.is_symlink():
                raise ValueError(f"{path} is a link, which moefuse did not make; remove it")

    def begin(self) -> None:
        self.clear()
        self.new.mkdir(parents=True)
        self._old.mkdir()

    def swap(self, older: Iterable[Path]) -> None:
        """`older` must have all that the new files would replace."""
        self._journal.write_bytes(b"\0".join(os.fsencode(path.name) for path in self.new.iterdir()))
        _sync(*self.new.rglob("*"), self.new, self._journal, self._root, self._folder)
        _move(_config_last(older)[::-1], self._old)
        _move(_config_last(self.new.iterdir()), self._folder)

    def undo(self) -> None:
        """Puts the old files back if a swap was cut short. It may itself be cut short."""
        if not _exists(self._journal) or _exists(self._folder / CONFIG):
            return
        listed = set(map(os.fsdecode, self._journal.read_bytes().split(b"\0")))
        moved_up = listed - {path.name for path in self.new.iterdir()}
        _move([path for path in self._folder.iterdir() if path.name in moved_up], self.new)
        _move(_config_last(self._old.iterdir()), self._folder)
        self._journal.unlink()

    def clear(self) -> None:
        """Raises rather than delete old files that it could not put back."""
        self.undo()
        self._journal.unlink(missing_ok=True)  # first: a file gone from `new/` counts as moved up
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._root)


def _exists(path: Path) -> bool:
    """Unlike `os.path.lexists`, it does not take a failing disk for a missing file."""
    try:
        path.lstat()
    except FileNotFoundError:
        return False
    return True


def _config_last(paths: Iterable[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: (path.name == CONFIG, path.name))


def _move(paths: list[Path], folder: Path) -> None:
    """Each rename reaches the disk before the next, so that a power cut keeps their order."""
    for path in paths:
        if _exists(target := folder / path.name):
            raise ValueError(f"{target} is in the way of {path}; move it elsewhere")
        path.rename(target)
        _sync(folder, path.parent)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # not all can sync a folder
                raise
        finally:
            os.close(descriptor)
