"""From what a user names to a folder on this machine, and the hub repository behind it."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from moefuse import choices
from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.sources import hub


class Wanted(NamedTuple):
    """A folder or a hub id. With the rest as transformers takes them."""

    given: str | os.PathLike[str]
    revision: str | None = None
    subfolder: str | os.PathLike[str] | None = None


class Location(NamedTuple):
    name: str
    folder: Path
    snapshot: hub.Snapshot | None = None
    uncached: Collection[str] = ()  # files of consequence that an offline cache is known to lack


def locate(wanted: Wanted, access: hub.Access, small_files: Sequence[str]) -> Location:
    """The first of the `small_files`, which are patterns, is the config."""
    given, revision, subfolder = wanted
    if not isinstance(given, (str, os.PathLike)):
        raise TypeError(f"a folder or a hub id is needed, not {type(given).__name__}")
    if problem := choices.source_problem(given, small_files[0]):
        raise CheckpointError(problem)
    name, inner = os.fspath(given), PurePosixPath(subfolder or "")
    if inner.is_absolute() or ".." in inner.parts:
        raise ValueError(f"subfolder must lie within {name}, which {inner} does not")
    choices.check_revision(name, revision)
    shown = f"{name}/{inner}" if inner.parts else name
    if not (folder := Path(name).expanduser()).is_dir():
        snapshot = hub.Snapshot(name, inner, access)
        uncached = snapshot.open(revision, small_files)
        location = Location(shown, snapshot.folder, snapshot, uncached)
    else:
        location = Location(shown, folder / inner)
    if inner.parts and not location.folder.is_dir():
        raise CheckpointError(f"{name} has no subfolder {inner} with a {small_files[0]}")
    return location
