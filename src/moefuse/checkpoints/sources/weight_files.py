"""Which of a folder's or a hub repository's safetensors files hold the model's weights."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.index import Entry, Index
from moefuse.checkpoints.layouts import ALL_PARTS
from moefuse.checkpoints.sources.folder import SINGLE_FILE, WeightMap
from moefuse.checkpoints.store import Store
from moefuse.checkpoints.tables import SHARD

_SHARD = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\.safetensors)", re.IGNORECASE)
_EXPERTS = re.compile(r".*\.experts(?=\.)")
_NUMBER = re.compile(r"\.\d+\.")

Header = Mapping[str, Entry]


class Place(NamedTuple):
    name: str
    files: Collection[str]
    headers: Callable[[Sequence[str]], Iterable[Header]]  # raises for a missing or damaged file


class ModelNames:
    """Tells a model's tensors from those of an adapter, an optimizer or another model."""

    def __init__(self, rename: Callable[[str], str], tensors: Iterable[str]) -> None:
        self._rename, self._modules = rename, set(map(_module, tensors))
        # In any layer, so that a file with a layer too many is reported and not passed over.
        self._kinds = {_NUMBER.sub(".", module) for module in self._modules}

    def own(self, header: Header) -> set[str]:
        names = Store(Index(header), None, self._rename).unread
        if not self._modules:
            return names
        return {name for name in names if _NUMBER.sub(".", _module(name)) in self._kinds}

    def are_all_among(self, names: Iterable[str]) -> bool:
        """The head may be tied to the embedding, and so not be stored."""
        return bool(self._modules) and self._modules <= {"lm_head", *map(_module, names)}


def _module(tensor: str) -> str:
    """However it is quantized. A layer's experts count as one module, as do a table's shards."""
    if (experts := _EXPERTS.match(tensor)) and "lora_" not in tensor:
        return experts[0]
    module, _, part = SHARD.sub("", tensor).rpartition(".")
    return module if part in (*ALL_PARTS, "bias") else tensor


def named_files(files: Collection[str], weight_map: WeightMap) -> list[str]:
    """The weight files, if their names alone settle it and all of them are there."""
    indexed = weight_map.files
    if SINGLE_FILE in files and SINGLE_FILE not in indexed and not weight_map.is_chosen:
        return [SINGLE_FILE]
    applies = weight_map.is_standard or set(_candidates(files)) <= set(indexed)
    return indexed if applies and set(indexed) <= set(files) else []


def find_files(place: Place, weight_map: WeightMap, model: ModelNames) -> list[str]:
    """Empty if there are no weights. It may name a missing file, for its reader to report."""
    if named := named_files(place.files, weight_map):
        return named
    if weight_map.is_chosen:
        return weight_map.files
    if weight_map.problem is not None:
        raise weight_map.problem
    indexed = weight_map.files
    sets = _sets(_candidates(place.files))
    if not indexed and "model" in sets:
        return sets["model"]
    # Quantizers copy the source model's index along, so it may name files that are not here.
    held, damaged = _contents(place, sets, model)
    chosen = [file for stem in _one_model(place, sets, held) for file in sets[stem]]
    if chosen and model.are_all_among(name for names in held.values() for name in names):
        for problem in damaged.values():
            warnings.warn(f"left out, as the model is whole without it: {problem}", stacklevel=2)
        return chosen
    if any(file in place.files for file in indexed):
        return indexed
    if damaged:
        raise next(iter(damaged.values()))
    return chosen or indexed


def joined_headers(place: Place, files: Sequence[str], weight_map: WeightMap) -> Index:
    """Where two files hold a tensor, the index says which of them counts."""
    entries: dict[str, Entry] = {}
    for file, header in zip(files, place.headers(files), strict=True):
        for name, entry in header.items():
            if name in entries and weight_map.places.get(name) not in files:
                raise CheckpointError(f"{name} is in more than one file of {place.name}")
            if name not in entries or weight_map.places[name] == file:
                entries[name] = entry
    return Index(entries)


def _candidates(files: Iterable[str]) -> list[str]:
    shown = (file for file in files if "/" not in file and not file.startswith("."))
    return sorted(file for file in shown if file.lower().endswith(".safetensors"))


def _sets(files: Iterable[str]) -> dict[str, list[str]]:
    """Numbered shards belong together."""
    sets = defaultdict(list)
    for file in files:
        shard = _SHARD.fullmatch(file)
        sets[shard[1] if shard else PurePath(file).stem].append(file)
    return {stem: _whole_set(group) for stem, group in sets.items()}


def _whole_set(files: list[str]) -> list[str]:
    """Numbered shards say how many there are, so a missing one can be named."""
    if SINGLE_FILE in files:
        return [SINGLE_FILE]
    if not (shard := _SHARD.fullmatch(files[0])):
        return files
    stem, first, count, suffix = shard.groups()
    numbers = range(min(int(first), 1), int(count) + 1)
    names = [f"{stem}-{number:0{len(first)}}-of-{count}{suffix}" for number in numbers]
    # Counting from 0, some writers give the last number and others the total.
    return files if int(first) == 0 and files == names[:-1] else names


def _contents(
    place: Place, sets: Mapping[str, list[str]], model: ModelNames
) -> tuple[dict[str, set[str]], dict[str, CheckpointError]]:
    """The model's tensors in each set, and why the other sets cannot be read."""
    held, damaged = {}, {}
    for stem, files in sets.items():
        try:
            held[stem] = {name for header in place.headers(files) for name in model.own(header)}
        except CheckpointError as problem:
            damaged[stem] = problem
    return held, damaged


def _one_model(
    place: Place, sets: Mapping[str, list[str]], held: Mapping[str, set[str]]
) -> list[str]:
    """A set that merely repeats a few of another's names is no rival to it."""
    stems = [
        stem
        for stem, names in held.items()
        if names and not any(names < more and 2 * len(names) < len(more) for more in held.values())
    ]
    if len(set().union(*held.values())) < sum(len(held[stem]) for stem in stems):
        choices = ", ".join(sets[stem][0] for stem in stems)
        raise CheckpointError(
            f"{place.name} holds several sets of weights ({choices}); keep only one"
        )
    return stems
