"""Finds a checkpoint's quantization config, and reads each writer's spelling of it."""

import dataclasses
import fnmatch
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from moefuse.checkpoints.errors import CheckpointError
from moefuse.checkpoints.quantization import Quantization, Rule
from moefuse.checkpoints.sources.folder import read_json
from moefuse.formats import ActivationFormat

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
_CHECKED_GPTQMODEL = (7, 7)  # its source has since changed to subtract field by field
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
)
# For each of ModelOpt's algorithms, the types of its weights and of its activations.
_MODELOPT_ALGORITHMS = {
    "nvfp4": ("fp4", "fp4"),
    "w4a16_nvfp4": ("fp4", None),
    "fp8": ("fp8", "fp8"),
    "fp8_per_channel_per_token": ("fp8", "fp8"),
    "fp8_pb_wo": ("fp8", None),
}

Fields = dict[str, Any]


class UnsupportedFormat(Exception):
    """Its message names a format that no reader takes."""


def find_fields(folder: Path, config: Fields) -> Fields | None:
    """The quantization config as written, wherever its writer put it."""
    for holder in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config"):
            if isinstance(holder, dict) and holder.get(key):
                return _completed(folder, _lowered(_object(key, holder[key])))
    for name in SIDE_FILES:
        if (folder / name).is_file():
            fields = _lowered(read_json(folder / name))
            return _lowered(_object(name, fields.get("quantization_config") or fields))
    return None


def _lowered(fields: Fields) -> Fields:
    return {key.lower(): value for key, value in fields.items()}


def _completed(folder: Path, fields: Fields) -> Fields:
    """GPTQ's tools keep their own record of the zero points' form, which config.json may lack."""
    side = folder / "quantize_config.json"
    if not side.is_file() or _method(fields) != "gptq":
        return fields
    other = _lowered(read_json(side))
    ours, theirs = (_word(each, "checkpoint_format", "format") for each in (fields, other))
    symmetries = {_flag(each, "sym") for each in (fields, other)} - {None}
    if (ours and theirs and ours != theirs) or len(symmetries) > 1:
        key = "sym" if len(symmetries) > 1 else f"checkpoint_format ({ours}, {theirs})"
        raise CheckpointError(
            f"config.json and {side.name} disagree on {key}; correct the wrong one"
        )
    return fields | {"checkpoint_format": theirs} if theirs else fields


def parse(fields: Fields) -> Quantization:
    method = _method(fields)
    if method not in _PARSERS:
        named = f"quant_method {method!r}" if method else "a format that has no quant_method"
        raise UnsupportedFormat(named)
    return _PARSERS[method](fields)


def narrowed(fields: Fields, modules: Collection[str]) -> Fields:
    """Without the settings that are for none of `modules`, which are names on disk.

    A setting that is dropped by mistake makes no answer wrong: a reader then refuses the tensors.
    """
    fields = dict(fields)
    if isinstance(fields.get("quantization"), dict):
        fields["quantization"] = narrowed(fields["quantization"], modules)
    groups = _object("config_groups", fields.get("config_groups")).items()
    layers = _object("quantized_layers", fields.get("quantized_layers")).items()
    if groups:
        fields["config_groups"] = {
            name: group for name, group in groups if _may_apply(_object(name, group), modules)
        }
    if layers:
        holders = {name[: dot.start()] for name in modules for dot in re.finditer(r"\.|$", name)}
        fields["quantized_layers"] = {name: each for name, each in layers if name in holders}
    return fields


def _may_apply(group: Fields, modules: Collection[str]) -> bool:
    targets, listing = group.get("targets"), "\n".join(modules)

    def may_name_one(target: str) -> bool:
        if target.startswith("re:"):
            return any(map(Rule(targets=(target[3:],)).names, modules))
        is_class = target.isidentifier() and not target.islower()
        return is_class or fnmatch.fnmatchcase(listing, f"*{target}*")

    return not (isinstance(targets, list) and targets) or any(map(may_name_one, map(str, targets)))


def states_zero_form(fields: Fields) -> bool:
    """Whether GPTQ's zero points can be read without the quantizer's own file."""
    is_stated = _word(fields, "checkpoint_format", "format") or _flag(fields, "sym")
    return _method(fields) != "gptq" or bool(is_stated)


def _method(fields: Fields) -> str:
    if named := _word(fields, "quant_method", "method"):
        return named.replace("_", "-")
    # Side files and early writers leave the method out.
    if producer := _word(_object("producer", fields.get("producer")), "name"):
        return producer
    if "quant_algo" in _object("quantization", fields.get("quantization") or fields):
        return "modelopt"
    if "w_bit" in fields or "zero_point" in fields:
        return "awq"
    if "config_groups" in fields:
        return "compressed-tensors"
    if "packing_format" in fields:
        return "auto-round"
    if "bits" in fields and ("desc_act" in fields or "sym" in fields):
        return "gptq"
    return ""


def _awq(fields: Fields) -> Quantization:
    for key, known in ("version", "gemm"), ("format", "gemm"), ("checkpoint_format", "gemm"):
        if _word(fields, key).removeprefix("awqlinearversion.") not in ("", known):
            raise UnsupportedFormat(f"AWQ {_word(fields, key).upper()}")
    if _word(fields, "backend") == "llm-awq":
        raise UnsupportedFormat("AWQ as packed by llm-awq")
    without_zeros = {"sym": _flag(fields, "zero_point") is False}
    return _with_overrides("awq", fields | without_zeros)


def _gptq(fields: Fields) -> Quantization:
    layout = _word(fields, "checkpoint_format", "format") or "gptq"
    if _flag(fields, "is_marlin_format"):
        layout = "marlin"
    if layout not in ("gptq", "gptq_v2"):
        raise UnsupportedFormat(f"GPTQ in the {layout} format")
    quantization, version = _with_overrides(layout, fields), _gptqmodel_version(fields)
    if version is None or layout == "gptq_v2":
        return quantization
    has_three_bits = any(rule.bits == 3 for rule in quantization.rules)
    if version < _CHECKED_GPTQMODEL and has_three_bits and not quantization.symmetric:
        # Some of those releases shifted the zero points by a pattern that is not one in each field.
        raise UnsupportedFormat("3-bit GPTQ with v1 zero points from a GPTQModel before 7.7")
    return dataclasses.replace(quantization, zeros_borrow=version <= _CHECKED_GPTQMODEL)


def _gptqmodel_version(fields: Fields) -> tuple[int, ...] | None:
    writers = str(_object("meta", fields.get("meta")).get("quantizer"))
    found = re.search(r"gptqmodel:(\d{1,9})\.(\d{1,9})", writers)
    return None if found is None else tuple(map(int, found.groups()))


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
    overrides = dict(_overrides(fields))
    holders = [fields, *(fields | override for override in overrides.values())]
    targets = [(), *((pattern.removeprefix("+:"),) for pattern in overrides)]
    rules = (
        Rule(
            _integer(each, "bits", "w_bit"),
            _integer(each, "group_size", "q_group_size"),
            _flag(each, "sym"),
            _flag(each, "desc_act") and not _flag(each, "static_groups"),
            patterns,
        )
        for each, patterns in zip(holders, targets, strict=True)
    )
    narrow = any((_integer(each, "act_bits") or 16) < 16 for each in holders)
    return Quantization(layout, tuple(dict.fromkeys(rules)), quantizes_more=narrow)


def _overrides(fields: Fields) -> Iterator[tuple[str, Fields]]:
    for key in ("dynamic", "extra_config"):
        for pattern, override in _object(key, fields.get(key)).items():
            if isinstance(override, dict) and override.get("bits") not in (16, 32):
                yield pattern, override


def _targets(group: Fields) -> tuple[tuple[str, ...], frozenset[str]]:
    """Patterns and whole names; none for a group that takes every linear layer."""
    targets = group.get("targets")
    if not isinstance(targets, list) or "Linear" in targets:
        return (), frozenset()
    names = list(map(str, targets))
    patterns = tuple(name[3:] for name in names if name.startswith("re:"))
    return patterns, frozenset(name for name in names if not name.startswith("re:"))


def _compressed_tensors(fields: Fields) -> Quantization:
    _check_transforms(_object("transform_config", fields.get("transform_config")))
    sparsity = _object("sparsity_config", fields.get("sparsity_config"))
    if sparsity and _word(sparsity, "format") != "dense":
        raise UnsupportedFormat(f"compressed-tensors sparsity ({_word(sparsity, 'format')})")
    groups = _objects(fields, "config_groups")
    weighted = [group for group in groups if group.get("weights")]
    for holder in (fields, *weighted):
        if _word(holder, "format") not in ("", *_COMPRESSED_FORMATS):
            raise UnsupportedFormat(f"compressed-tensors ({_word(holder, 'format')})")
    rules, blocks = [], []
    for group in weighted:
        scheme = _object("weights", group["weights"])
        size = _integer(scheme, "group_size") or -1
        if _word(scheme, "strategy") == "block":
            blocks.append(_block(scheme, "block_structure"))
        elif size > 0:
            blocks.append((1, size))
        if _word(scheme, "type") != "float":
            shuffled = _word(scheme, "actorder") in ("group", "dynamic", "true")
            bits, symmetric = _integer(scheme, "num_bits"), _flag(scheme, "symmetric")
            rules.append(Rule(bits, size, symmetric, shuffled, *_targets(group)))
    types = {
        (_type_name(each, "weights"), _type_name(each, "input_activations")) for each in groups
    }
    activations, more = _asked_activations(types)
    more |= any(group.get("output_activations") for group in groups)
    more |= bool(fields.get("kv_cache_scheme"))
    return Quantization("compressed-tensors", tuple(rules), tuple(blocks), activations, more)


def _type_name(group: Fields, key: str) -> str | None:
    """Such as "fp8" or "int4". None if that side is not quantized."""
    if not (scheme := group.get(key)):
        return None
    scheme = scheme if isinstance(scheme, dict) else {}
    return f"{'fp' if _word(scheme, 'type') == 'float' else 'int'}{scheme.get('num_bits')}"


def _asked_activations(
    types: set[tuple[str | None, str | None]],
) -> tuple[ActivationFormat | None, bool]:
    """From the types of each group's weights and activations: the 8-bit format that all weights
    of that type ask for, and whether any group asks for something else."""
    asked = {pair for pair in types if pair[1] is not None}
    for element in "fp8", "int8":
        if {pair for pair in types if pair[0] == element} == {(element, element)}:
            return ActivationFormat(element, optional=True), len(asked) > 1
    return None, bool(asked)


def _check_transforms(transforms: Fields) -> None:
    """A rotation of the weights alone is already in them. Any other would have to be run."""
    for transform in _objects(transforms, "config_groups"):
        uses = transform.get("apply") or None
        for use in uses if isinstance(uses, list) else [uses]:
            location = _word(_object("apply", use), "location")
            if location not in ("weight_input", "weight_output"):
                raise CheckpointError(  # even of float weights, so the tensors have no say
                    f"compressed-tensors with a transform at run time (location {location!r}) "
                    "is not supported"
                )


def _fp8(fields: Fields) -> Quantization:
    if _word(fields, "fmt").removeprefix("float8_") not in ("", "e4m3", "e4m3fn"):
        raise UnsupportedFormat(f"FP8 of the type {_word(fields, 'fmt')}")
    blocks = (_block(fields, "weight_block_size"),) if fields.get("weight_block_size") else ()
    return Quantization("fp8", blocks=blocks, activations=ActivationFormat("fp8", optional=True))


def _modelopt(fields: Fields) -> Quantization:
    fields = _object("quantization", fields.get("quantization") or fields)
    holders = [fields, *_objects(fields, "quantized_layers")]
    algorithms = {_word(holder, "quant_algo") for holder in holders} - {"", "mixed_precision"}
    if unknown := algorithms - _MODELOPT_ALGORITHMS.keys():
        raise UnsupportedFormat(f"ModelOpt's {min(unknown).upper()}")
    cache = fields.get("kv_cache_quant_algo") or fields.get("kv_cache_scheme")
    activations, more = _asked_activations({_MODELOPT_ALGORITHMS[each] for each in algorithms})
    # What a mixture leaves out stays as its source had it, which for DeepSeek is FP8 in blocks.
    has_blocks = "fp8_pb_wo" in algorithms or _word(fields, "quant_algo") == "mixed_precision"
    blocks = ((128, 128),) if has_blocks else ()
    return Quantization("modelopt", (), blocks, activations, more or bool(cache))


_PARSERS: dict[str, Callable[[Fields], Quantization]] = {
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
    "intel/auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "modelopt-fp4": _modelopt,
    "mxfp4": lambda fields: Quantization("mxfp4"),
}


def _block(fields: Fields, key: str) -> tuple[int, int]:
    match fields.get(key):
        case [int(rows), int(columns)] if 0 < rows < 10**9 and 0 < columns < 10**9:
            return rows, columns
        # As early compressed-tensors wrote it.
        case str(text) if re.fullmatch(r"[1-9]\d{,8}x[1-9]\d{,8}", text):
            first, _, second = text.partition("x")
            return int(first), int(second)
    raise CheckpointError(f"the config's {key} must be two sizes, not {fields.get(key)!r}")


def _integer(fields: Fields, *keys: str) -> int | None:
    for key in keys:
        if (value := fields.get(key)) is not None:
            whole = re.fullmatch(r"(-?\d{1,9})(\.0)?", str(value))  # as scripts write them
            if not whole:
                raise CheckpointError(
                    f"the config's {key} must be an integer of up to 9 digits, not {value!r}"
                )
            return int(whole[1])
    return None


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


def _objects(fields: Fields, key: str) -> list[Fields]:
    return [_object(name, each) for name, each in _object(key, fields.get(key)).items()]
