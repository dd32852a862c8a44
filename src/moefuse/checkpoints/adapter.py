"""A PEFT LoRA. Whatever else an adapter could hold or ask for is refused by name."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from moefuse.checkpoints import skipped
from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.index import Index, read_header
from moefuse.checkpoints.layouts import FLOAT_TYPES, Shape
from moefuse.checkpoints.quantization import matches
from moefuse.checkpoints.sources.folder import (
    ADAPTER_FILE,
    TOKENIZER_FILES,
    checked_path,
    no_weights_error,
    read_json,
)
from moefuse.checkpoints.sources.location import Location
from moefuse.checkpoints.store import CPU, unwrapped

ADAPTER_FILES = (ADAPTER_FILE, "generation_config.json", *TOKENIZER_FILES)
_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_WAY_OUT = "merge the adapter into the unquantized model with PEFT (merge_and_unload)"
# The settings that are applied, with their types and PEFT's defaults.
_SETTINGS: dict[str, tuple[Any, Any]] = {
    "r": (int, 8),
    "lora_alpha": (int | float, 8),
    "use_rslora": (bool, False),
    "rank_pattern": (dict, {}),
    "alpha_pattern": (dict, {}),
    "target_modules": (list | str, "all-linear"),
    "exclude_modules": (list | str, []),
    "layers_to_transform": (list | int, []),
}
# These are for training, or change an answer only through tensors, which are checked.
_IDLE = {"peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"}
_IDLE |= {"inference_mode", "lora_dropout", "runtime_config", "layers_pattern", "fan_in_fan_out"}
_IDLE |= {"megatron_core", "qalora_group_size", "ensure_weight_tying", "bias", "modules_to_save"}
_IDLE |= {"eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"}
_IDLE |= {"unsloth_fixed", "target_parameters"}
# Any other setting must be off or have one of these values. Other starts, such as PiSSA's, also
# rewrite the base weights.
_ALLOWED = {
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),
    "task_type": ("CAUSAL_LM",),
}


class Update(NamedTuple):
    """A linear layer's weight gains `up @ down`."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank], scaled


class Adapter:
    def __init__(self, location: Location) -> None:
        self.name, self.folder, self._snapshot, self.uncached = location
        if ADAPTER_FILE in self.uncached:
            raise CheckpointError(
                f"{self.name} has a PEFT adapter, but its {ADAPTER_FILE} is not in the cache, and "
                "the hub cannot be reached"
            )
        if not os.path.lexists(self.folder / ADAPTER_FILE):
            raise CheckpointError(f"{self.name} has no {ADAPTER_FILE}")
        self.config = read_json(self.folder / ADAPTER_FILE)
        self._check_config()

    def targets(self, rename: Callable[[str], str], shapes: Mapping[str, Shape]) -> dict[str, str]:
        """The adapter's own name for each of the model's layers that it changes, by the header.

        `shapes` has the layers that may be changed.
        """
        found: dict[str, str] = {}
        for tensor in self._index:
            own, _, part = tensor.removeprefix(_PREFIX).partition(".lora_")
            if skipped.is_other_modality(own):
                continue
            if ".experts." in f"{own}.":
                raise self._refusal(f"a LoRA on routed experts ({tensor})")
            if part not in ("A.weight", "B.weight"):
                raise self._refusal(f"{tensor}, which is no LoRA matrix of a linear layer")
            if (name := rename(unwrapped(f"{own}.weight")).removesuffix(".weight")) not in shapes:
                raise CheckpointError(
                    f"the PEFT adapter {self.name} changes {own}, which is no linear layer in "
                    f"the model's decoder layers; if it is this model's adapter, {_WAY_OUT}"
                )
            if found.setdefault(name, own) != own:
                raise CheckpointError(f"{self.name}: {own} and {found[name]} are one layer")
        if parameters := self.config.get("target_parameters"):
            raise self._refusal(f"target_parameters ({parameters})")
        if not found:
            raise CheckpointError(f"the PEFT adapter {self.name} changes no language layer")
        for name, own in found.items():
            self._check_pair(own, name, shapes[name])
        return found

    def values(self, targets: Mapping[str, str]) -> int:
        pairs = map(self._pair, targets.values())
        return sum(math.prod(self._index[name].shape) for pair in pairs for name in pair)

    def read(self, targets: Mapping[str, str]) -> dict[str, Update]:
        """In float32."""
        if self._snapshot is not None:
            self._snapshot.download([_WEIGHTS])
        index, updates = Index(read_header(checked_path(self.folder, _WEIGHTS))), {}
        for name, own in targets.items():
            down, up = (index.read([each], CPU)[0].float() for each in self._pair(own))
            rank, alpha = len(down), self._chosen("lora_alpha", "alpha_pattern", own)
            scale = alpha / (math.sqrt(rank) if self._setting("use_rslora") else rank)
            updates[name] = Update(down, up * scale)
            if not all(each.isfinite().all() for each in updates[name]):
                raise CheckpointError(f"{self.name}: the LoRA of {own} is not finite")
        return updates

    def _refusal(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"the PEFT adapter {self.name} has {what}, which moefuse does not apply; {_WAY_OUT}"
        )

    def _check_config(self) -> None:
        if str(kind := self.config.get("peft_type", "LORA")).upper() != "LORA":
            raise self._refusal(f"the peft_type {kind!r}")
        for key, value in self.config.items():
            if key in _SETTINGS:
                if value is not None and not isinstance(value, _SETTINGS[key][0]):
                    raise self._invalid(key, value)
            elif value and key not in _IDLE and value not in _ALLOWED.get(key, ()):
                raise self._refusal(f"{key} = {value!r}")
        for key in "rank_pattern", "alpha_pattern":
            if not all(isinstance(each, int | float) for each in self._setting(key).values()):
                raise self._invalid(key, self.config[key])

    def _invalid(self, key: str, value: object) -> CheckpointError:
        return CheckpointError(f"{self.name}/{ADAPTER_FILE}: {key} cannot be {value!r}")

    def _setting(self, key: str) -> Any:
        return _SETTINGS[key][1] if self.config.get(key) is None else self.config[key]

    def _chosen(self, key: str, patterns_key: str, own: str) -> float:
        """The first pattern that matches the end of a layer's name decides."""
        patterns = self._setting(patterns_key).items()
        values = (each for pattern, each in patterns if matches(rf"(.*\.)?({pattern})$", own))
        return next(values, self._setting(key))

    @functools.cached_property
    def _index(self) -> Index:
        """From the hub, only the header is fetched."""
        if not os.path.lexists(self.folder / _WEIGHTS):
            snapshot = self._snapshot
            files = snapshot.files() if snapshot else [each.name for each in self.folder.iterdir()]
            if snapshot is None or _WEIGHTS not in files:
                own = [file for file in files if file.startswith("adapter_")]
                raise no_weights_error(f"the PEFT adapter {self.name}", own, _WEIGHTS)
            return Index(snapshot.header(_WEIGHTS))
        return Index(read_header(checked_path(self.folder, _WEIGHTS)))

    def _pair(self, own: str) -> Iterator[str]:
        for name in f"{own}.lora_A.weight", f"{own}.lora_B.weight":
            yield name if name in self._index else _PREFIX + name

    def _check_pair(self, own: str, name: str, shape: Shape) -> None:
        if not (self._is_targeted(own) or self._is_targeted(name)):  # PEFT would drop it
            raise CheckpointError(
                f"{self.name} has weights for {own}, which its {ADAPTER_FILE} does not target"
            )
        if (rank := self._chosen("r", "rank_pattern", own)) < 1:
            raise self._invalid("a rank", rank)
        shapes = (rank, shape[1]), (shape[0], rank)
        for tensor, wanted in zip(self._pair(own), shapes, strict=True):
            if tensor not in self._index:
                raise CheckpointError(f"{tensor} is missing from the adapter {self.name}")
            dtype, stored, *_ = self._index[tensor]
            if dtype not in FLOAT_TYPES or stored != wanted:
                raise CheckpointError(
                    f"{self.name}: {tensor} is {dtype} {list(stored)}, but the model and the "
                    f"adapter's rank need floats {list(wanted)}"
                )

    def _is_targeted(self, name: str) -> bool:
        def is_among(modules: Any) -> bool:
            if isinstance(modules, str):
                return modules.lower() == "all-linear" or matches(f"(?:{modules})$", name)
            return any(f".{name}".endswith(f".{each}") for each in modules)

        targets, layers = self._setting("target_modules"), self._setting("layers_to_transform")
        if is_among(self._setting("exclude_modules")) or not is_among(targets):
            return False
        if layers == [] or isinstance(targets, str) or name in targets:
            return True
        layer = next((int(part) for part in name.split(".") if part.isdecimal()), None)
        return layer in (layers if isinstance(layers, list) else [layers])
