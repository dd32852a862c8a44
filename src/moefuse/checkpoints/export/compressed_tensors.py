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
from moefuse.formats import QuantizedWeight, Scheme, Weight

_SMALLEST_GROUP = 32
_EXPERT = re.compile(r"(.*\.experts\.)\d+(\..*)")


class Encoder:
    """Remembers each module's format, for the config."""

    def __init__(self) -> None:
        self._modules: dict[tuple[int, int | None, bool], list[str]] = defaultdict(list)

    def encode(self, module: str, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        format, shape = formats.format_of(weight), weight.codes.shape
        # A row that is one group long is named as its neighbours are: fewer formats, more readers.
        group_size = shape[1] if scheme.group_size == shape[1] else format.group_size
        if group_size and shape[1] % group_size:
            warnings.warn(
                f"a matrix with {shape[1]} inputs ends in a short group, which moefuse reads and "
                "other engines may refuse; a scheme such as int8-row avoids that",
                stacklevel=2,
            )
        parts = {
            "weight_packed": _words(weight.codes, format.bits),
            "weight_scale": weight.scales,
            "weight_shape": torch.tensor(shape),
        }
        if weight.zeros is not None:
            parts["weight_zero_point"] = _words(weight.zeros.T, format.bits).T
        self._modules[format.bits, group_size, format.has_zeros].append(module)
        return {f"{module}.{part}": tensor for part, tensor in parts.items()}

    def config(self, float_modules: Iterable[str]) -> dict[str, Any]:
        """The experts' format takes every linear layer that is not named elsewhere."""

        def share(modules: list[str]) -> tuple[int, int]:
            return sum(bool(_EXPERT.fullmatch(module)) for module in modules), len(modules)

        groups = {}
        ordered = sorted(self._modules.items(), key=lambda item: share(item[1]), reverse=True)
        for number, ((bits, group_size, has_zeros), modules) in enumerate(ordered):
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


def even_group_size(group_size: int | None, columns: int) -> int | None:
    """The format has no short last group, but smaller groups that share scales say the same."""
    if group_size is None or group_size >= columns:
        return None
    even = math.gcd(group_size, columns)
    return even if even >= _SMALLEST_GROUP else group_size


def with_even_groups(weight: Weight) -> Weight:
    """The same values."""
    rows, columns = formats.shape_of(weight)[-2:]
    group_size = formats.format_of(weight).group_size
    even = even_group_size(group_size, columns)
    return formats.align(weight, rows, columns, even) if even and even != group_size else weight


def _words(codes: Tensor, bits: int) -> Tensor:
    """Along the last axis, lowest bits first. A code is already the signed value plus half."""
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    packed = padded[:, ::2] | padded[:, 1::2] << 4 if bits == 4 else padded
    return packed.contiguous().flatten().view(torch.int32).view(len(codes), -1)


def _target(module: str) -> str:
    """One pattern for a projection of all a layer's experts."""
    expert = _EXPERT.fullmatch(module)
    return module if expert is None else rf"re:{re.escape(expert[1])}\d+{re.escape(expert[2])}$"
