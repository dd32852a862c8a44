"""The names that users give for a model, a device, a type or a scheme, checked without torch."""

import os
import re
from pathlib import Path

from moefuse.spec import check_choice

SHUFFLED = "-shuffled"  # after a scheme for random weights: with act-order
# A bare name is a recommendation and may improve. A spelled-out one's format never changes.
RECOMMENDED_SCHEMES = {"int4": "int4-g64", "int8": "int8-g128-sym"}
_SPELLED_OUT = re.compile(r"(int4|int8)-(?:g(32|64|128)|row)(-sym)?")
_DTYPES = {"float": "float32", "half": "float16"}


def scheme_parts(name: str) -> tuple[str, int | None, bool]:
    """The element, the group size, and whether it is symmetric."""
    if not isinstance(name, str):
        raise TypeError(f"quantize must be a string such as 'int4', not {type(name).__name__}")
    match = _SPELLED_OUT.fullmatch(RECOMMENDED_SCHEMES.get(name, name))
    if match is None:
        raise ValueError(
            f"quantize must be 'int4' or 'int8', optionally followed by -g32, -g64, -g128 or -row "
            f"and then by -sym, not {name!r}"
        )
    element, group_size, symmetric = match.groups()
    return element, int(group_size) if group_size else None, symmetric is not None


def check_random_format(name: str) -> None:
    """Random weights also come in the formats that moefuse reads but does not write."""
    if name not in ("fp8", "fp8-channel", "mxfp4", "nvfp4"):
        scheme_parts(name.removesuffix(SHUFFLED))


def dtype_name(given: object) -> str | None:
    """None leaves the choice to the device."""
    if given is None or given == "auto":
        return None
    name = str(given).removeprefix("torch.")
    if (name := _DTYPES.get(name, name)) not in ("float32", "bfloat16", "float16"):
        raise ValueError(f"dtype must be float32, bfloat16 or float16, not {given!r}")
    return name


def device_name(given: object) -> str | None:
    """None is the GPU, if there is one."""
    if given is None or given == "auto":
        return None
    name = f"cuda:{given}" if isinstance(given, int) else str(given)
    if not re.fullmatch(r"(cpu|cuda)(:(0|[1-9][0-9]{,8}))?", name):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {given!r}")
    return name


def check_activation_dtype(name: str | None) -> None:
    check_choice("activation_dtype", name, (None, "int8", "fp8", "float"))


def gguf_problem(path: Path | str) -> str:
    return f"{path} is a GGUF file; moefuse reads safetensors checkpoints only"


def source_problem(given: str | os.PathLike[str], config_file: str) -> str | None:
    """Why this is neither a folder nor worth asking the hub for."""
    if not (name := os.fspath(given)):  # as an unset variable gives; it would be the current folder
        return f"the name is empty; give a hub id, or the folder that holds {config_file}"
    if os.path.isdir(path := Path(name).expanduser()):  # noqa: PTH112  (`is_dir` may raise)
        return None
    if path.suffix.lower() == ".gguf":
        return gguf_problem(path)
    if os.path.exists(path):  # noqa: PTH110
        return f"{name} is a file; give the folder that holds {config_file}"
    if not isinstance(given, str) or not _is_hub_id(given):
        return f"{name} is neither a folder nor a hub id (owner/name)"
    return None


def check_revision(name: str, revision: str | None) -> None:
    if revision is not None and Path(name).expanduser().is_dir():
        raise ValueError(f"revision applies to a hub id, but {name} is a folder")


def _is_hub_id(name: str) -> bool:
    from huggingface_hub.utils import HFValidationError, validate_repo_id  # a slow import

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True
