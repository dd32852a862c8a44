"""Downloading from the Hugging Face hub: the small files first, then only the weights in use."""

import glob
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import tqdm, validate_repo_id

from moefuse.checkpoints.config import SIDE_FILES
from moefuse.checkpoints.errors import CheckpointError, one_line
from moefuse.checkpoints.folder import INDEX_FILES, SINGLE_FILE, TOKENIZER_FILES, read_weight_map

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


def download_weights(hub_id: str, snapshot: Path) -> None:
    commit = snapshot.name  # the same one as the small files, even if the branch has moved since
    names = set(read_weight_map(snapshot).values()) or {SINGLE_FILE}
    if not all((snapshot / name).exists() for name in names):
        _download(hub_id, commit, [glob.escape(name) for name in names | {SINGLE_FILE}])
    if names == {SINGLE_FILE} and not (snapshot / SINGLE_FILE).exists():
        _download(hub_id, commit, ["*.safetensors"], ignore_patterns=["*/*"])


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
