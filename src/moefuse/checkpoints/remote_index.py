"""The headers of a hub model's weight files, fetched by byte ranges."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import HfApi

from moefuse.checkpoints.errors import CheckpointError, one_line
from moefuse.checkpoints.folder import SINGLE_FILE, read_weight_map
from moefuse.checkpoints.index import Entry, Index

_REQUESTS_AT_ONCE = 8


class RemoteIndex(Index):
    """Has each tensor's type and shape. Its values cannot be read."""

    def __init__(self, hub_id: str, snapshot: Path) -> None:
        self._hub_id, self._snapshot = hub_id, snapshot
        weight_map = read_weight_map(snapshot)
        try:
            files = sorted(set(weight_map.values())) or self._unindexed_files()
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                headers = list(pool.map(self._header, files))
        except CheckpointError:
            raise
        except Exception as error:  # the hub's transports share no base class
            raise CheckpointError(
                f"the headers of {hub_id} could not be fetched: {one_line(error)}"
            ) from error
        self._entries = {
            name: entry
            for file, header in zip(files, headers, strict=True)
            for name, entry in header.items()
            if weight_map.get(name, file) == file
        }

    def _unindexed_files(self) -> list[str]:
        listed = HfApi().list_repo_files(self._hub_id, revision=self._snapshot.name)
        files = [name for name in listed if name.endswith(".safetensors") and "/" not in name]
        if not files:
            raise CheckpointError(f"{self._hub_id} has no safetensors weights")
        return [SINGLE_FILE] if SINGLE_FILE in files else files

    def _header(self, file: str) -> dict[str, Entry]:
        header = HfApi().parse_safetensors_file_metadata(
            self._hub_id, file, revision=self._snapshot.name
        )
        return {
            name: Entry(each.dtype, tuple(each.shape), self._snapshot / file, 0)
            for name, each in header.tensors.items()
        }
