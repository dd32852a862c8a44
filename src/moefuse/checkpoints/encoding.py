"""Integer weights as compressed-tensors' pack-quantized tensors, and the config that names them."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moefuse import formats
from moefuse.formats import Format, QuantizedWeight

_SMALLEST_GROUP = 32


class Encoder:
    """Remembers each module's format, for the config."""

    def __init__(self) -> None:
        self._modules: dict[tuple[int, int | None, bool], list[str]] = defaultdict(list)

    def encode(self, module: str, weight: QuantizedWeight) -> dict[str, Tensor]:
        format, shape = formats.format_of(weight), weight.codes.shape
        group_size = _even_group_size(format, shape[1])

        def regroup(per_group: Tensor) -> Tensor:
            if format.group_size is None or group_size is None:
                return per_group.clone()
            repeated = per_group.repeat_interleave(format.group_size // group_size, 1)
            return repeated[:, : math.ceil(shape[1] / group_size)]

        parts = {
            "weight_packed": _words(weight.codes, format.bits),
            "weight_scale": regroup(weight.scales),
            "weight_shape": torch.tensor(shape),
        }
        if weight.zeros is not None:
            parts["weight_zero_point"] = _words(regroup(weight.zeros).T, format.bits).T
        self._modules[format.bits, group_size, format.has_zeros].append(module)
        return {f"{module}.{part}": tensor for part, tensor in parts.items()}

    def config(self, float_modules: Iterable[str]) -> dict[str, Any]:
        """The commonest format takes every linear layer that is not named elsewhere."""
        groups = {}
        commonest_first = sorted(self._modules.items(), key=lambda item: -len(item[1]))
        for number, ((bits, group_size, has_zeros), modules) in enumerate(commonest_first):
            groups[f"group_{number}"] = {
                "targets": list(dict.fromkeys(map(_target, modules))) if number else ["Linear"],
                "format": "pack-quantized",
                "weights": {
                    "num_bits": bits,
                    "type": "int",
                    "symmetric": not has_zeros,
                    "strategy": "group" if group_size else "channel",
                    "group_size": group_size,
                    "dynamic": False,
                },
            }
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": sorted(float_modules),
        }


def _even_group_size(format: Format, columns: int) -> int | None:
    """The format has no short last group, but smaller groups that share scales say the same."""
    if format.group_size is None:
        return None
    if (even := math.gcd(format.group_size, columns)) >= _SMALLEST_GROUP:
        return even
    warnings.warn(
        f"a matrix with {columns} inputs ends in a short group, which moefuse reads and other "
        "engines may refuse; a scheme such as int8-row avoids that",
        stacklevel=2,
    )
    return format.group_size


def _words(codes: Tensor, bits: int) -> Tensor:
    """Along the last axis, lowest bits first. A code is already the signed value plus half."""
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    packed = padded[:, ::2] | padded[:, 1::2] << 4 if bits == 4 else padded
    return packed.contiguous().flatten().view(torch.int32).view(len(codes), -1)


def _target(module: str) -> str:
    """One pattern for a projection of all a layer's experts."""
    expert = re.fullmatch(r"(.*\.experts\.)\d+(\..*)", module)
    return module if expert is None else rf"re:{re.escape(expert[1])}\d+{re.escape(expert[2])}$"
