"""Downloading from the Hugging Face hub: the small files first, then only the weights in use."""

import contextlib
import glob
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, snapshot_download
from huggingface_hub.utils import tqdm, validate_repo_id

from moefuse.checkpoints.config import SIDE_FILES
from moefuse.checkpoints.errors import CheckpointError, one_line
from moefuse.checkpoints.folder import INDEX_FILES, TOKENIZER_FILES
from moefuse.checkpoints.index import Entry

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    *SIDE_FILES,
    INDEX_FILES,
    *TOKENIZER_FILES,
]


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def download_small_files(hub_id: str, revision: str | None) -> Path:
    """Enough to refuse a model, or to tokenize for it, before its weights are fetched."""
    return _download(hub_id, revision, _SMALL_FILES, tqdm_class=_NoBar)


def download_files(hub_id: str, snapshot: Path, files: Iterable[str]) -> None:
    """At the same commit as the small files, even if the branch has moved since."""
    if wanted := [glob.escape(file) for file in files if not (snapshot / file).exists()]:
        _download(hub_id, snapshot.name, wanted)


def list_files(hub_id: str, snapshot: Path) -> list[str]:
    with _asking(f"the files of {hub_id} could not be listed"):
        return HfApi().list_repo_files(hub_id, revision=snapshot.name)


def fetch_header(hub_id: str, snapshot: Path, file: str) -> dict[str, Entry]:
    """By byte ranges. It has each tensor's type and shape, but the values cannot be read."""
    with _asking(f"the header of {hub_id}/{file} could not be fetched"):
        header = HfApi().parse_safetensors_file_metadata(hub_id, file, revision=snapshot.name)
    return {
        name: Entry(each.dtype, tuple(each.shape), snapshot / file, 0)
        for name, each in header.tensors.items()
    }


@contextlib.contextmanager
def _asking(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's transports share no base class
        raise CheckpointError(f"{failure}: {one_line(error)}") from error


def _download(hub_id: str, revision: str | None, wanted: list[str], **options: Any) -> Path:
    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=wanted, **options))
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{hub_id} is gated; accept its terms on the hub, then run `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(
            f"{hub_id} is neither a folder nor a model on the hub; "
            "for a private model, run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{hub_id} has no revision {revision!r}") from error
    except Exception as error:  # the hub's transports share no base class
        raise CheckpointError(
            f"{hub_id} is not a folder, and downloading it failed: {one_line(error)}"
        ) from error
