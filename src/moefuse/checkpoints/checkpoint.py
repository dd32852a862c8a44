"""A checkpoint, opened in two steps so that it can be refused before its weights are fetched."""

import contextlib
import functools
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from moefuse import progress
from moefuse.checkpoints import config, layouts, skipped
from moefuse.checkpoints.adapter import ADAPTER_FILES, Adapter
from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.index import Index, read_header
from moefuse.checkpoints.quantization import Quantization
from moefuse.checkpoints.sources import hub
from moefuse.checkpoints.sources.folder import (
    ADAPTER_FILE,
    INDEX_FILES,
    STAGING,
    TOKENIZER_FILES,
    WeightMap,
    checked_path,
    chosen_weight_map,
    no_weights_error,
    read_json,
    read_weight_map,
)
from moefuse.checkpoints.sources.location import Location, Wanted, locate
from moefuse.checkpoints.sources.weight_files import (
    Header,
    ModelNames,
    Place,
    find_files,
    joined_headers,
    named_files,
)
from moefuse.checkpoints.weights import Weights

# Enough to refuse a model, or to tokenize for it, before its weights are fetched.
_SMALL_FILES = (
    *("config.json", "generation_config.json", ADAPTER_FILE, INDEX_FILES),
    *config.SIDE_FILES,
    *TOKENIZER_FILES,
)
_WEIGHT_SUFFIXES = (".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf", STAGING)
_REQUESTS_AT_ONCE = 8
_PLAIN_TYPES = (*layouts.FLOAT_TYPES, "I64")  # the last for tables of ids


class Checkpoint:
    @progress.stage("Opening the checkpoint")
    def __init__(
        self,
        folder_or_hub_id: str | os.PathLike[str],
        revision: str | None,
        *,
        subfolder: str | os.PathLike[str] | None = None,
        adapter: str | os.PathLike[str] | None = None,
        access: hub.Access | None = None,
    ) -> None:
        access = access or hub.Access()
        location = locate(Wanted(folder_or_hub_id, revision, subfolder), access, _SMALL_FILES)
        self.name, self.folder, self._snapshot, uncached = location
        self.adapter = _find_adapter(location, adapter, access)
        if self.adapter is not None and not (self.folder / "config.json").is_file():
            self._refuse_lone_adapter(self.adapter)
        if not (self.folder / "config.json").is_file():
            raise no_weights_error(self.name, self._place(WeightMap({})).files, "config.json")
        self.config = read_json(self.folder / "config.json")
        if self.config.get("configuration_files"):
            raise CheckpointError(
                "config.json's configuration_files names other configs to be read in its place; "
                "copy the right one over it"
            )
        self.quantization_fields = config.find_fields(self.folder, self.config)
        self._check_uncached(uncached)
        self.quantization = self._parse_quantization()

    def has_quantized_weights(self) -> bool:
        """Its config may be left over from before it was decoded, or be for the cache alone."""
        return self._quantized_modules != []

    def is_config_alone(self) -> bool:
        """With no sign of any weights, whole or not."""
        files = self._place(WeightMap({})).files
        own = (file.lower() for file in files if not file.startswith("adapter_"))
        return not any(file.endswith(_WEIGHT_SUFFIXES) for file in own)

    @property
    def text_folders(self) -> list[Path]:
        """An adapter was trained with the text files that it brings, so its folder comes first."""
        return [self.adapter.folder, self.folder] if self.adapter else [self.folder]

    def generation_config(self) -> dict[str, Any] | None:
        paths = (folder / "generation_config.json" for folder in self.text_folders)
        return next((read_json(path) for path in paths if path.is_file()), None)

    def fetch(self, is_wanted: Callable[[str], bool]) -> None:
        """Brings a hub model's files that loading does not need into `folder`."""
        if self._snapshot is None:
            return
        try:
            files = self._snapshot.files()
        except CheckpointError as problem:
            warnings.warn(f"only the cached files are used, as {problem}", stacklevel=2)
        else:
            self._snapshot.download(filter(is_wanted, files))

    def open_weights(self, rename: Callable[[str], str], tensors: Iterable[str] = ()) -> Weights:
        """`rename` turns a stored tensor's name into the caller's name for it.

        The names of the model's `tensors` tell its files from others that lie beside them.
        """
        return Weights(self.index(rename, tensors, download=True), self.quantization, rename)

    def index(
        self, rename: Callable[[str], str], tensors: Iterable[str] = (), *, download: bool = False
    ) -> Index:
        """Without `download`, the values of a hub model's tensors may not be there to read."""
        weight_map, place = self._weight_map_and_place()
        files = find_files(place, weight_map, ModelNames(rename, tensors))
        if not files:
            raise no_weights_error(self.name, place.files, "safetensors weights")
        if download and self._snapshot and set(files) <= set(place.files):
            self._snapshot.download(files)
        return joined_headers(place, files, weight_map)

    def _weight_map_and_place(self) -> tuple[WeightMap, Place]:
        """Quantizers copy config.json along, so the files that it chooses may be another's."""
        chosen = chosen_weight_map(self.folder, self.config.get("transformers_weights"))
        if chosen and not {*chosen.files}.isdisjoint((place := self._place(chosen)).files):
            return chosen, place
        weight_map = read_weight_map(self.folder)
        return weight_map, self._place(weight_map)

    def _place(self, weight_map: WeightMap) -> Place:
        """The hub is asked only if the cache may lack something."""
        here = {*(path.name for path in self.folder.iterdir()), *weight_map.files}
        here = {file for file in here if os.path.lexists(self.folder / file)}
        if self._snapshot and not named_files(here, weight_map):
            try:
                files = self._snapshot.files()
                return Place(self.name, files, functools.partial(self._hub_headers, files))
            except CheckpointError:  # offline, what was fetched earlier may still do
                if not any(file.lower().endswith(".safetensors") for file in here):
                    raise
        return Place(self.name, here, lambda files: map(self._header, files))

    def _header(self, file: str) -> Header:
        return read_header(checked_path(self.folder, file))

    def _hub_headers(self, listed: Collection[str], files: Sequence[str]) -> list[Header]:
        def header(file: str) -> Header:
            if self._snapshot is None or (self.folder / file).exists():
                return self._header(file)
            return self._snapshot.header(file)

        if absent := [file for file in files if file not in listed]:
            raise CheckpointError(f"{self.name}/{absent[0]} is missing from the hub")
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(header, files))

    def _refuse_lone_adapter(self, adapter: Adapter) -> None:
        if adapter.folder == self.folder:
            base = adapter.config.get("base_model_name_or_path") or "its base model"
            raise CheckpointError(
                f"{self.name} is a PEFT adapter without a model; load {base}, and give this as "
                "the adapter (--adapter)"
            )

    def _check_uncached(self, files: Collection[str]) -> None:
        """The hub is out of reach, and the cache lacks these files of the model."""
        fields, side = self.quantization_fields, "quantize_config.json"
        if side in files and fields is not None and not config.states_zero_form(fields):
            raise CheckpointError(
                f"{self.name}/{side} says how the zero points are stored, but it is not in the "
                "cache, and the hub cannot be reached"
            )
        _warn_of_uncached(self.name, {*files} - {side})

    def _parse_quantization(self) -> Quantization | None:
        """A format is refused only if the language model has tensors in it."""
        if (fields := self.quantization_fields) is None:
            return None
        with contextlib.suppress(config.UnsupportedFormat):
            return config.parse(fields)
        if (modules := self._quantized_modules) == []:
            return None
        try:
            return config.parse(fields if modules is None else config.narrowed(fields, modules))
        except config.UnsupportedFormat as format:
            example = f"{self.name}: {modules[0]}" if modules else self.name
            raise CheckpointError(
                f"{example} is stored as {format}, which is not supported; "
                "use an AWQ, GPTQ, compressed-tensors, FP8, NVFP4, MXFP4 or unquantized checkpoint"
            ) from None

    @functools.cached_property
    def _quantized_modules(self) -> list[str] | None:
        """Of the language model, by their names on disk. None if the files cannot tell."""
        try:
            index = self.index(str)
        except CheckpointError:
            return None
        modules = (
            name.rpartition(".")[0]
            for name in skipped.without_idle(list(index))
            if index[name].dtype not in _PLAIN_TYPES or ".weight_scale" in name
        )
        return [name for name in dict.fromkeys(modules) if not skipped.is_other_modality(name)]


def _warn_of_uncached(name: str, files: Collection[str]) -> None:
    if missed := ", ".join(sorted(files)):
        message = f"the hub cannot be reached, so {name} runs without its {missed}"
        warnings.warn(message, stacklevel=3)


def _find_adapter(
    model: Location, given: str | os.PathLike[str] | None, access: hub.Access
) -> Adapter | None:
    """transformers too applies one that lies beside the weights."""
    is_beside = ADAPTER_FILE in model.uncached or os.path.lexists(model.folder / ADAPTER_FILE)
    if given is None:
        return Adapter(model) if is_beside else None
    adapter = Adapter(locate(Wanted(given), access, ADAPTER_FILES))
    if is_beside and not adapter.folder.samefile(model.folder):
        raise CheckpointError(
            f"{model.name} has a PEFT adapter of its own ({ADAPTER_FILE}), and only one can be "
            f"applied; move it away to use {adapter.name}"
        )
    _warn_of_uncached(adapter.name, adapter.uncached)
    return adapter
