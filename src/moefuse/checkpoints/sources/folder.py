"""The files of a checkpoint's folder, and whether they may be read."""

import itertools
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from huggingface_hub import constants

from moefuse.checkpoints.errors import CheckpointError
from moefuse.choices import gguf_problem

SINGLE_FILE = "model.safetensors"
STAGING = ".moefuse-partial"  # where `moefuse quantize` keeps files until all are written
INDEX_FILES = "*.safetensors.index.json"
TIKTOKEN_FILE = "tiktoken.model"
ADAPTER_FILE = "adapter_config.json"
TOKENIZER_FILES = (
    "tokenizer*",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "processor_config.json",  # which may hold the chat template
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    TIKTOKEN_FILE,
)
_DEEPEST_JSON = 32


def refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    try:
        text = path.read_bytes()  # from bytes, json finds the encoding and skips a byte-order mark
        refuse_pointer(path, text)
        value = json.loads(text)
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    if _depth(value) > _DEEPEST_JSON:  # whatever copies or prints it would run out of stack
        raise CheckpointError(f"{path} is nested more than {_DEEPEST_JSON} deep")
    return value


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while holders := [each for each in level if isinstance(each, (dict, list))]:
        items = (each.values() if isinstance(each, dict) else each for each in holders)
        level, depth = list(itertools.chain.from_iterable(items)), depth + 1
    return depth


def is_marked(path: Path) -> bool:
    """Whether a text file has a byte-order mark or is UTF-16, which other readers stumble on."""
    if path.suffix not in (".json", ".jinja", ".txt") or not path.is_file():
        return False
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"


def read_text(path: Path) -> str:
    data = path.read_bytes()
    refuse_pointer(path, data)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise CheckpointError(f"{path} is not valid text: {error}") from error


def copy_unmarked(source: Path, target: Path) -> None:
    data = read_text(source).encode() if is_marked(source) else source.read_bytes()
    refuse_pointer(source, data)
    target.write_bytes(data)


class WeightMap(NamedTuple):
    """Each tensor's file, according to a folder's index. Empty if there is no usable index."""

    places: Mapping[str, str]
    is_standard: bool = True  # under another name, it may be the index of other weights
    problem: CheckpointError | None = None  # which does not matter beside a model.safetensors
    is_chosen: bool = False  # by config.json, over any other files

    @property
    def files(self) -> list[str]:
        return sorted(set(self.places.values()))


def read_weight_map(folder: Path) -> WeightMap:
    indices = sorted(folder.glob(INDEX_FILES))
    standard = [path for path in indices if path.name.startswith(SINGLE_FILE)]
    if len(indices := standard or indices) != 1:
        return WeightMap({})
    try:
        return WeightMap(_places(indices[0]), bool(standard))
    except CheckpointError as problem:
        return WeightMap({}, problem=problem)


def chosen_weight_map(folder: Path, name: object) -> WeightMap | None:
    """For config.json's `transformers_weights`, if that names a weights file or an index."""
    if not isinstance(name, str) or not name.endswith((".safetensors", INDEX_FILES[1:])):
        return None
    _check_inside("config.json", name)
    if name.endswith(".safetensors"):
        return WeightMap({name: name}, is_chosen=True)
    is_there = os.path.isfile(folder / name)  # noqa: PTH113  (as in `checked_path`)
    return WeightMap(_places(folder / name), is_chosen=True) if is_there else None


def _check_inside(naming_file: Path | str, name: str) -> None:
    if PurePath(name).anchor or ".." in PurePath(name).parts:
        raise CheckpointError(f"{naming_file} names {name}, which is outside its folder")


def _places(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise CheckpointError(f"{index} has no weight_map")
    for name in places.values():
        if not isinstance(name, str) or not name.lower().endswith(".safetensors"):
            raise CheckpointError(f"{index} names {name!r}, which is not a safetensors file")
    for name in dict.fromkeys(places.values()):
        _check_inside(index, name)
    return {tensor: name.removeprefix("./") for tensor, name in places.items()}


def no_weights_error(place: str, files: Collection[str], wanted: str) -> CheckpointError:
    if STAGING in files:
        return CheckpointError(
            f"{place} has no {wanted}, as `moefuse quantize` has not finished there; "
            "running it again first restores any checkpoint that it was replacing"
        )
    if gguf := [file for file in files if file.lower().endswith(".gguf")]:
        return gguf_error(f"{place}/{min(gguf)}")
    if pickles := [file for file in files if file.endswith((".bin", ".pt", ".pth"))]:
        return CheckpointError(
            f"{place} has no {wanted}, and {min(pickles)} is a pickle, which moefuse never opens; "
            "use a safetensors copy of the model"
        )
    return CheckpointError(f"{place} has no {wanted}")


def gguf_error(path: Path | str) -> CheckpointError:
    return CheckpointError(gguf_problem(path))


def checked_path(folder: Path, name: str) -> Path:
    """The path of a weight file that exists, and that no link leads out of bounds."""
    path, home = folder / name, folder.resolve()
    if not os.path.isfile(path):  # noqa: PTH113  (`Path.is_file` raises for an overlong name)
        raise CheckpointError(f"{path} is missing; download the checkpoint again")
    roots = [home, Path(constants.HF_HUB_CACHE).resolve()]
    # In a hub cache other than the configured one, perhaps in a subfolder of a snapshot.
    if snapshots := next((each for each in home.parents if each.name == "snapshots"), None):
        repository = snapshots.parent
        is_named = repository.name.startswith("models--")
        roots.append(repository.parent if is_named else repository / "blobs")
    if not any(path.resolve().is_relative_to(root) for root in roots):
        raise CheckpointError(
            f"{path} links to {path.resolve()}, outside its folder and the hub cache; "
            "put the file itself there"
        )
    return path
