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
_SHARD = re.compile(r"(.*)-(\d{1,5})-of-(\d{1,5})\.safetensors")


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
        if not isinstance(name, str) or not name.endswith(".safetensors"):
            raise CheckpointError(f"{indices[0]} names {name!r}, which is not a safetensors file")
        if PurePath(name).anchor or ".." in PurePath(name).parts:
            raise CheckpointError(f"{indices[0]} names {name}, which is outside its folder")
    return weight_map


def find_unindexed(folder: Path, tensor_names: Callable[[str], Iterable[str]]) -> list[str]:
    """The weight files of a folder with no index, told apart from other safetensors files."""
    sets = defaultdict(list)
    for path in sorted(folder.glob("[!.]*.safetensors")):
        shard = _SHARD.fullmatch(path.name)
        sets[shard[1] if shard else path.stem].append(path.name)
    if not sets:
        raise no_weights_error(folder, "safetensors weights")
    candidates = [sets["model"]] if "model" in sets else list(sets.values())
    if len(candidates) > 1:
        candidates = [
            files
            for files in candidates
            if any(name.startswith("model.") for file in files for name in tensor_names(file))
        ] or candidates
    if len(candidates) > 1:
        choices = ", ".join(files[0] for files in candidates)
        raise CheckpointError(f"{folder} holds several sets of weights ({choices}); keep only one")
    if shard := _SHARD.fullmatch(candidates[0][0]):
        stem, first, count = shard.groups()
        numbers = range(0, int(count) + 1) if int(first) == 0 else range(1, int(count) + 1)
        return [f"{stem}-{number:0{len(first)}}-of-{count}.safetensors" for number in numbers]
    return candidates[0]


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
    if home.parent.name == "snapshots" and home.parents[1].name.startswith("models--"):
        roots.append(home.parents[2])  # a hub cache other than the configured one
    if not any(path.resolve().is_relative_to(root) for root in roots):
        raise CheckpointError(
            f"{path} links to {path.resolve()}, outside its folder and the hub cache; "
            "put the file itself there"
        )
    return path
