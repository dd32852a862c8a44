"""Downloading from the Hugging Face hub: the small files first, then only the weights in use."""

import contextlib
import dataclasses
import glob
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import HfApi, errors, snapshot_download
from huggingface_hub.utils import http_backoff, tqdm

from moefuse import progress
from moefuse.checkpoints.errors import CheckpointError, one_line
from moefuse.checkpoints.index import Entry
from moefuse.checkpoints.sources.folder import ADAPTER_FILE
from moefuse.spec import check_flag
from moefuse.units import format_bytes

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


@dataclasses.dataclass(frozen=True)
class Access:
    """As the hub's library takes them."""

    token: str | bool | None = dataclasses.field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False

    def __post_init__(self) -> None:
        check_flag("local_files_only", self.local_files_only)
        if not isinstance(self.token, str | bool | None):
            raise TypeError(f"token must be a string or a bool, not {type(self.token).__name__}")


class Snapshot:
    """A folder of a repository at one commit, even if the branch moves meanwhile."""

    def __init__(self, hub_id: str, subfolder: PurePosixPath, access: Access) -> None:
        self._id, self._access = hub_id, access
        self._prefix = f"{subfolder}/" * bool(subfolder.parts)

    def open(self, revision: str | None, patterns: Sequence[str]) -> list[str]:
        """Fetches the small files, of which the first is the config.

        Offline, it takes what is cached, and gives the files of consequence that this lacks.
        """
        try:
            root, is_partial = self._download(revision, patterns), False
        except CheckpointError as error:
            partial = getattr(error.__cause__, "snapshot_path", None)
            if partial is None or not Path(partial, self._prefix, patterns[0]).is_file():
                raise
            root, is_partial = Path(partial), True
        self._commit, self.folder = root.name, root / self._prefix
        return list(filter(self._is_uncached, _TELLING_FILES)) if is_partial else []

    def download(self, files: Iterable[str]) -> None:
        if wanted := [glob.escape(file) for file in files if not (self.folder / file).exists()]:
            self._download(self._commit, wanted)

    def files(self) -> list[str]:
        with self._asking(f"the files of {self._id} could not be listed") as api:
            files = _patiently(api.list_repo_files, self._id, revision=self._commit)
        return [file.removeprefix(self._prefix) for file in files if file.startswith(self._prefix)]

    def header(self, file: str) -> dict[str, Entry]:
        """By byte ranges. It has each tensor's type and shape, but the values cannot be read."""
        with self._asking(f"the header of {self._id}/{file} could not be fetched") as api:
            parse = api.parse_safetensors_file_metadata
            header = _patiently(parse, self._id, self._prefix + file, revision=self._commit)
        return {
            name: Entry(each.dtype, tuple(each.shape), self.folder / file, 0)
            for name, each in header.tensors.items()
        }

    def _options(self, revision: str | None, patterns: Sequence[str]) -> dict[str, Any]:
        wanted = [glob.escape(self._prefix) + pattern for pattern in patterns]
        return vars(self._access) | {"revision": revision, "allow_patterns": wanted}

    def _is_uncached(self, file: str) -> bool:
        options: dict[str, Any] = self._options(self._commit, [file]) | {"local_files_only": True}
        try:
            snapshot_download(self._id, **options)
        except errors.LocalEntryNotFoundError:
            return True
        return False

    @contextlib.contextmanager
    def _asking(self, failure: str) -> Iterator[HfApi]:
        if self._access.local_files_only:
            raise CheckpointError(f"{failure}: local_files_only is set")
        try:
            yield HfApi(token=self._access.token)
        except Exception as error:  # the hub's transports share no base class
            raise CheckpointError(f"{failure}: {one_line(error)}") from error

    def _download(self, revision: str | None, patterns: Sequence[str]) -> Path:
        hub_id, options = self._id, self._options(revision, patterns)
        try:
            with progress.stage(f"Downloading {hub_id}") as stage:
                options["tqdm_class"] = _bar_for(stage)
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
            is_local = self._access.local_files_only
            problem = "the cache lacks its files" if is_local else "downloading it failed"
            raise CheckpointError(
                f"{hub_id} is not a folder, and {problem}: {one_line(error)}"
            ) from error


def _bar_for(stage: progress.Stage) -> type:
    """The library counts bytes both as they arrive and as they are written. The larger is shown."""
    counts: dict[int, float] = {}

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            self._counts_bytes = options.get("unit") == "B"

        def update(self, n: float | None = 1) -> None:
            if self._counts_bytes:
                counts[id(self)] = counts.get(id(self), 0) + (n or 0)
                stage.extent = format_bytes(max([*counts.values()]))

    return Bar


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
