"""A checkpoint, opened in two steps so that it can be refused before its weights are fetched."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moefuse.checkpoints import config, hub
from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.folder import gguf_error, no_weights_error, read_json
from moefuse.checkpoints.index import Index
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.weights import Weights


class Checkpoint:
    def __init__(self, folder_or_hub_id: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(folder_or_hub_id, (str, os.PathLike)):
            kind = type(folder_or_hub_id).__name__
            raise TypeError(f"the model must be a folder or a hub id, not {kind}")
        self.name = os.fspath(folder_or_hub_id)
        self.folder = Path(self.name).expanduser()
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            self._check_hub_id(folder_or_hub_id)
            self.folder = hub.download_small_files(self.name, revision)
        elif revision is not None:
            raise ValueError(f"revision applies to a hub id, but {self.name} is a folder")
        if not (self.folder / "config.json").is_file():
            if self._on_hub:
                raise CheckpointError(f"{self.name} has no config.json; is it a GGUF repository?")
            raise no_weights_error(self.folder, "config.json")
        self.config = read_json(self.folder / "config.json")
        self.quantization_fields = config.find_fields(self.folder, self.config)
        self.quantization = self._parse_quantization()

    def generation_config(self) -> dict[str, Any] | None:
        path = self.folder / "generation_config.json"
        return read_json(path) if path.is_file() else None

    def open_weights(self, rename: Callable[[str], str]) -> Weights:
        """`rename` turns a stored tensor's name into the caller's name for it."""
        if self._on_hub:
            hub.download_weights(self.name, self.folder)
        return Weights(Index(self.folder), self.quantization, rename)

    def _check_hub_id(self, given: object) -> None:
        if self.folder.suffix.lower() == ".gguf":
            raise gguf_error(self.folder)
        if self.folder.exists():
            raise CheckpointError(f"{self.name} is a file; give the folder that holds config.json")
        if not isinstance(given, str) or not hub.is_hub_id(given):
            raise CheckpointError(f"{self.name} is neither a folder nor a hub id (owner/name)")

    def _parse_quantization(self) -> Quantization | None:
        if self.quantization_fields is None:
            return None
        try:
            return config.parse(self.quantization_fields)
        except config.UnsupportedFormat as format:
            raise CheckpointError(
                f"{self._quantized_example()} is stored as {format}, which is not supported; "
                "use an AWQ, GPTQ, compressed-tensors, FP8, NVFP4, MXFP4 or unquantized checkpoint"
            ) from None

    def _quantized_example(self) -> str:
        with contextlib.suppress(CheckpointError):  # the weights may not have been fetched
            for name in Index(self.folder):
                if any(word in name.rpartition(".")[2] for word in ("scale", "qweight", "packed")):
                    return f"{self.name}: {name.rpartition('.')[0]}"
        return self.name
