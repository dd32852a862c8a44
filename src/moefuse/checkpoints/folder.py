"""Which files of a checkpoint's folder hold its weights, and whether they may be read."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import constants

from moefuse.checkpoints.errors import CheckpointError

SINGLE_FILE = "model.safetensors"
INDEX_FILES = "*.safetensors.index.json"
TOKENIZER_FILES = (
    "tokenizer*",
    "chat_template.*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
)
_SHARD = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.safetensors)", re.IGNORECASE)
_MODEL_TENSOR = re.compile(r"(model|language_model|lm_head|backbone|transformer|layers)\.")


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
    return value


def read_weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's file, according to the folder's index. Empty if there is no index."""
    indices = sorted(folder.glob(INDEX_FILES))
    indices = [path for path in indices if path.name.startswith(SINGLE_FILE)] or indices
    if len(indices) != 1:
        return {}
    weight_map = read_json(indices[0]).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{indices[0]} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or not name.lower().endswith(".safetensors"):
            raise CheckpointError(f"{indices[0]} names {name!r}, which is not a safetensors file")
        if PurePath(name).anchor or ".." in PurePath(name).parts:
            raise CheckpointError(f"{indices[0]} names {name}, which is outside its folder")
    return weight_map


def find_weights(
    folder: Path, tensor_names: Callable[[str], Iterable[str]]
) -> tuple[list[str], dict[str, str]]:
    """The weight files, told apart from other safetensors files, and the index if it applies."""
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE], {}
    weight_map = read_weight_map(folder)
    indexed = sorted(set(weight_map.values()))
    if any((folder / name).exists() for name in indexed):
        return indexed, weight_map
    files = sorted(
        path.name for path in folder.glob("[!.]*") if path.suffix.lower() == ".safetensors"
    )
    # Quantizers copy the source model's index along, so one that names no file here may be stale.
    if files and (chosen := _choose_among(str(folder), files, tensor_names)):
        return chosen, {}
    if weight_map:
        return indexed, weight_map
    raise no_weights_error(folder, "safetensors weights")


def _choose_among(
    place: str, files: Iterable[str], tensor_names: Callable[[str], Iterable[str]]
) -> list[str]:
    sets = defaultdict(list)
    for file in sorted(files):
        shard = _SHARD.fullmatch(file)
        sets[shard[1] if shard else PurePath(file).stem].append(file)
    if "model" in sets:
        return _whole_set(sets["model"])
    held = {
        stem: {name for file in group for name in tensor_names(file) if _MODEL_TENSOR.match(name)}
        for stem, group in sets.items()
    }
    stems = [stem for stem in sets if held[stem]]
    if len(set().union(*held.values())) < sum(map(len, held.values())):
        choices = ", ".join(sets[stem][0] for stem in stems)
        raise CheckpointError(f"{place} holds several sets of weights ({choices}); keep only one")
    return [file for stem in stems for file in _whole_set(sets[stem])]


def _whole_set(files: list[str]) -> list[str]:
    """Numbered shards say how many there are, so a missing one can be named."""
    if not (shard := _SHARD.fullmatch(files[0])):
        return files
    stem, first, count, suffix = shard.groups()
    numbers = range(min(int(first), 1), int(count) + 1)
    names = [f"{stem}-{number:0{len(first)}}-of-{count}{suffix}" for number in numbers]
    # Counting from 0, some writers give the last number and others the total.
    return files if int(first) == 0 and files == names[:-1] else names


def no_weights_error(folder: Path, wanted: str) -> CheckpointError:
    if gguf := next(folder.glob("*.gguf"), None):
        return gguf_error(gguf)
    pickled = (path for pattern in ("*.bin", "*.pt", "*.pth") for path in folder.glob(pattern))
    if path := next(pickled, None):
        return CheckpointError(
            f"{folder} has no {wanted}, and {path.name} is a pickle, which moefuse never opens; "
            "use a safetensors copy of the model"
        )
    return CheckpointError(f"{folder} has no {wanted}")


def gguf_error(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is a GGUF file; moefuse reads safetensors checkpoints only")


def checked_path(folder: Path, name: str) -> Path:
    """The path of a weight file that exists, and that no link leads out of bounds."""
    path, home = folder / name, folder.resolve()
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; download the checkpoint again")
    roots = [home, Path(constants.HF_HUB_CACHE).resolve()]
    if home.parent.name == "snapshots":  # in a hub cache other than the configured one
        repository = home.parents[1]
        is_named = repository.name.startswith("models--")
        roots.append(repository.parent if is_named else repository / "blobs")
    if not any(path.resolve().is_relative_to(root) for root in roots):
        raise CheckpointError(
            f"{path} links to {path.resolve()}, outside its folder and the hub cache; "
            "put the file itself there"
        )
    return path
