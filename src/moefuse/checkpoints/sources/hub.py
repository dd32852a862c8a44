"""Downloading from the Hugging Face hub: the small files first, then only the weights in use."""

import contextlib
import glob
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, errors, snapshot_download
from huggingface_hub.utils import http_backoff, tqdm, validate_repo_id

from moefuse.checkpoints.config import SIDE_FILES
from moefuse.checkpoints.errors import CheckpointError, one_line
from moefuse.checkpoints.index import Entry
from moefuse.checkpoints.sources.folder import ADAPTER_FILE, INDEX_FILES, TOKENIZER_FILES

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    ADAPTER_FILE,
    *SIDE_FILES,
    INDEX_FILES,
    *TOKENIZER_FILES,
]
# A model would run without these, and might answer otherwise.
_TELLING_FILES = (
    *(ADAPTER_FILE, "quantize_config.json", "generation_config.json"),
    *("tokenizer_config.json", "chat_template.jinja", "chat_template.json"),
)
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since releases of the hub's library use different transports. A connection that cannot
# be made at all means that the machine is offline, which should not take half a minute to say.
_DROPPED_CONNECTIONS = ("ReadError", "ReadTimeout", "RemoteProtocolError")
_RETRIES = 3

_Answer = TypeVar("_Answer")


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def is_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def download_small_files(hub_id: str, revision: str | None) -> tuple[Path, list[str]]:
    """Enough to refuse a model, or to tokenize for it, before its weights are fetched.

    Offline, it gives what is cached, and the files of consequence that are known to be missing.
    """
    try:
        return _download(hub_id, revision, _SMALL_FILES, tqdm_class=_NoBar), []
    except CheckpointError as error:
        partial = getattr(error.__cause__, "snapshot_path", None)
        if partial is None or not Path(partial, "config.json").is_file():
            raise
    snapshot = Path(partial)
    return snapshot, [file for file in _TELLING_FILES if _is_uncached(hub_id, snapshot, file)]


def _is_uncached(hub_id: str, snapshot: Path, file: str) -> bool:
    try:
        snapshot_download(
            hub_id, revision=snapshot.name, allow_patterns=file, local_files_only=True
        )
    except errors.LocalEntryNotFoundError:
        return True
    return False


def download_files(hub_id: str, snapshot: Path, files: Iterable[str]) -> None:
    """At the same commit as the small files, even if the branch has moved since."""
    if wanted := [glob.escape(file) for file in files if not (snapshot / file).exists()]:
        _download(hub_id, snapshot.name, wanted)


def list_files(hub_id: str, snapshot: Path) -> list[str]:
    with _asking(f"the files of {hub_id} could not be listed"):
        return _patiently(HfApi().list_repo_files, hub_id, revision=snapshot.name)


def fetch_header(hub_id: str, snapshot: Path, file: str) -> dict[str, Entry]:
    """By byte ranges. It has each tensor's type and shape, but the values cannot be read."""
    with _asking(f"the header of {hub_id}/{file} could not be fetched"):
        parse = HfApi().parse_safetensors_file_metadata
        header = _patiently(parse, hub_id, file, revision=snapshot.name)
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


def _patiently(call: Callable[..., _Answer], *arguments: Any, **options: Any) -> _Answer:
    """The library retries a file's download, but not the requests before it or for a header.

    So where one of those fails, the library's backoff waits until the hub answers it again.
    """
    for _ in range(_RETRIES):
        try:
            return call(*arguments, **options)
        except Exception as error:
            if (request := _request_to_repeat(error)) is None:
                raise
        http_backoff(request.method, str(request.url), headers=request.headers)
    return call(*arguments, **options)


def _request_to_repeat(error: Any) -> Any:
    for each in (error, error.__cause__):
        status = getattr(getattr(each, "response", None), "status_code", None)
        if status in _BUSY_STATUSES:
            return each.response.request
        if type(each).__name__ in _DROPPED_CONNECTIONS:
            return each.request
    return None


def _download(hub_id: str, revision: str | None, wanted: list[str], **options: Any) -> Path:
    try:
        options |= {"revision": revision, "allow_patterns": wanted}
        return Path(_patiently(snapshot_download, hub_id, **options))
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
