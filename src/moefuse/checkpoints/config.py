"""What a checkpoint's quantization config says that its tensors cannot.

Bits and skip lists are not among those things: they are often incomplete, and shapes tell.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.folder import read_json

SIDE_FILES = (
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "hf_quant_config.json",
)
_AUTO_ROUND_PACKINGS = {
    "auto_round": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
}

Fields = dict[str, Any]


@dataclass(frozen=True)
class Quantization:
    layout: str  # "awq", "gptq" (zero points stored less one), "gptq_v2" or "compressed-tensors"
    group_sizes: tuple[int, ...]  # all that the config names; a short last group hides the size
    symmetric: bool | None  # None: the config does not say, or modules differ
    quantizes_activations: bool = False


class UnsupportedFormat(Exception):
    """Its message names a format that no reader takes."""


def find_fields(folder: Path, config: Fields) -> Fields | None:
    """The quantization config as written, wherever its writer put it."""
    for holder in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(holder, dict) and holder.get(key):
                return _object(key, holder[key])
    for name in SIDE_FILES:
        if (folder / name).is_file():
            return read_json(folder / name)
    return None


def parse(fields: Fields) -> Quantization:
    method = _method(fields)
    if method == "awq":
        return _awq(fields)
    if method == "gptq":
        return _gptq(fields)
    if method in ("auto-round", "intel/auto-round"):
        return _auto_round(fields)
    if method == "compressed-tensors":
        return _compressed_tensors(fields)
    algorithm = _object("quantization", fields.get("quantization") or fields).get("quant_algo")
    raise UnsupportedFormat(f"quant_method {method!r}" + (f" ({algorithm})" if algorithm else ""))


def _method(fields: Fields) -> str:
    if named := _word(fields, "quant_method", "method"):
        return named.replace("_", "-")
    # Side files and early writers leave the method out.
    if "w_bit" in fields or "zero_point" in fields:
        return "awq"
    if "config_groups" in fields:
        return "compressed-tensors"
    if "bits" in fields and ("desc_act" in fields or "sym" in fields):
        return "gptq"
    if producer := _word(_object("producer", fields.get("producer")), "name"):
        return producer
    raise CheckpointError("the quantization config has no quant_method")


def _awq(fields: Fields) -> Quantization:
    for key, known in ("version", "gemm"), ("format", "gemm"), ("checkpoint_format", "gemm"):
        if _word(fields, key).removeprefix("awqlinearversion.") not in ("", known):
            raise UnsupportedFormat(f"AWQ {_word(fields, key).upper()}")
    if _word(fields, "backend") == "llm-awq":
        raise UnsupportedFormat("AWQ as packed by llm-awq")
    has_zeros = _flag(fields, "zero_point")
    sizes = _group_sizes([fields, *_overrides(fields)])
    return Quantization("awq", sizes, None if has_zeros is None else not has_zeros)


def _gptq(fields: Fields) -> Quantization:
    layout = _word(fields, "checkpoint_format", "format") or "gptq"
    if _flag(fields, "is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise UnsupportedFormat(f"GPTQ in the {layout} format")
    return _with_overrides(layout, fields)


def _auto_round(fields: Fields) -> Quantization:
    packing = _word(fields, "packing_format")
    if not packing and _word(fields, "backend").startswith("auto_round:"):
        packing = _word(fields, "backend")
    if _word(fields, "data_type") not in ("", "int"):
        raise UnsupportedFormat(f"auto-round's data_type {_word(fields, 'data_type')!r}")
    if packing not in _AUTO_ROUND_PACKINGS:
        raise UnsupportedFormat(f"auto-round's packing_format {packing!r}")
    return _with_overrides(_AUTO_ROUND_PACKINGS[packing], fields)


def _with_overrides(layout: str, fields: Fields) -> Quantization:
    # Where modules differ their stored zero points are used, so no pattern has to be matched.
    overrides = list(_overrides(fields))
    answers = {_flag(fields, "sym"), *(_flag(each, "sym") for each in overrides if "sym" in each)}
    return Quantization(layout, _group_sizes([fields, *overrides]), _agreed(answers))


def _overrides(fields: Fields) -> Iterator[Fields]:
    for key in ("dynamic", "extra_config"):
        rules = _object(key, fields.get(key)).values()
        yield from (rule for rule in rules if isinstance(rule, dict))


def _compressed_tensors(fields: Fields) -> Quantization:
    sparsity = _object("sparsity_config", fields.get("sparsity_config"))
    if sparsity and _word(sparsity, "format") != "dense":
        raise UnsupportedFormat(f"compressed-tensors sparsity ({_word(sparsity, 'format')})")
    if fields.get("transform_config"):
        raise UnsupportedFormat("compressed-tensors with transforms (transform_config)")
    named_groups = _object("config_groups", fields.get("config_groups"))
    groups = [_object(name, group) for name, group in named_groups.items()]
    schemes = [_object("weights", group["weights"]) for group in groups if group.get("weights")]
    for holder in (fields, *groups):
        layout = _word(holder, "format")
        if layout not in ("", "pack-quantized", "mixed-precision"):
            kind = "FP8, " if layout == "float-quantized" else ""
            raise UnsupportedFormat(f"compressed-tensors ({kind}{layout})")
    for scheme in schemes:
        if _word(scheme, "type") == "float":
            raise UnsupportedFormat(f"compressed-tensors (FP{scheme.get('num_bits')})")
        if _word(scheme, "strategy") not in ("", "group", "channel"):
            raise UnsupportedFormat(f"compressed-tensors with a scale per {scheme['strategy']}")
    asked = [group.get(f"{side}_activations") for group in groups for side in ("input", "output")]
    return Quantization(
        "compressed-tensors",
        _group_sizes(schemes),
        _agreed({_flag(scheme, "symmetric") for scheme in schemes}),
        quantizes_activations=any(asked) or bool(fields.get("kv_cache_scheme")),
    )


def _group_sizes(holders: Iterable[Fields]) -> tuple[int, ...]:
    sizes = [holder.get("group_size", holder.get("q_group_size")) for holder in holders]
    for size in sizes:
        if size is not None and not isinstance(size, int):
            raise CheckpointError(f"the config's group_size must be an integer, not {size!r}")
    return tuple(dict.fromkeys(size for size in sizes if size is not None and size > 0))


def _agreed(answers: set[bool | None]) -> bool | None:
    return answers.pop() if len(answers) == 1 else None


def _word(fields: Fields, *keys: str) -> str:
    return next((str(fields[key]).strip().lower() for key in keys if fields.get(key)), "")


def _flag(fields: Fields, key: str) -> bool | None:
    value = fields.get(key)
    if value not in (None, True, False):  # 0 and 1 compare equal; the string "false" must not pass
        raise CheckpointError(f"the config's {key} must be true or false, not {value!r}")
    return None if value is None else bool(value)


def _object(name: str, value: Any) -> Fields:
    if value is not None and not isinstance(value, dict):
        raise CheckpointError(f"the config's {name} must be an object, not {value!r}")
    return value or {}
