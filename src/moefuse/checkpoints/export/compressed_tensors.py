"""Integer weights as compressed-tensors' pack-quantized tensors, and the config that names them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse import formats
from moefuse.checkpoints.layouts.parts import words_for
from moefuse.formats import QuantizedWeight, Scheme, Weight

_SMALLEST_GROUP = 32
_FOLDED_BITS = 5
_EXPERT = re.compile(r"(.*\.experts\.)\d+(\..*)")


class _Form(NamedTuple):
    bits: int
    group_size: int | None
    has_zeros: bool


class Encoder:
    """Remembers each module's format, for the config."""

    def __init__(self, folds_zeros: bool) -> None:
        """`folds_zeros` stores experts as their 4-bit codes less their zero points.

        That is the same values as symmetric 5-bit codes, for readers that take no zero points.
        """
        self._folds_zeros = folds_zeros
        self._modules: dict[_Form, list[str]] = defaultdict(list)

    def encode(self, module: str, weight: QuantizedWeight, scheme: Scheme) -> dict[str, Tensor]:
        codes, zeros, bits = weight.codes, weight.zeros, formats.format_of(weight).bits
        rows, columns = codes.shape
        group_size = stated_group_size(scheme, columns)
        if self._folds_zeros and zeros is not None and _EXPERT.fullmatch(module):
            groups = codes.unflatten(1, (zeros.shape[1], -1))
            codes = (groups + (16 - zeros)[..., None]).flatten(1)  # 16 stands for zero
            zeros, bits = None, _FOLDED_BITS
        parts = {
            "weight_packed": _words(codes, bits),
            "weight_scale": weight.scales,
            "weight_shape": torch.tensor([rows, columns]),
        }
        if zeros is not None:
            parts["weight_zero_point"] = _words(zeros.T, bits).T
        self._modules[_Form(bits, group_size, zeros is not None)].append(module)
        return {f"{module}.{part}": tensor for part, tensor in parts.items()}

    def config(
        self, float_modules: Iterable[str], aliases: Mapping[str, Sequence[str]]
    ) -> dict[str, Any]:
        """Readers match their own names for modules, so a module is listed with its `aliases`."""

        def rank(form: _Form) -> tuple[int, bool, int]:
            """Asked to dequantize, transformers takes the first dense format for all dense layers.

            It is one with zero points if there is any, since that fails aloud on the others.
            """
            modules = self._modules[form]
            experts = sum(bool(_EXPERT.fullmatch(module)) for module in modules)
            return experts, form.has_zeros, len(modules)

        forms, groups = sorted(self._modules, key=rank, reverse=True), {}
        usual = next((form for form in forms if form.bits != _FOLDED_BITS), None)
        for number, form in enumerate(forms):
            if form.bits == _FOLDED_BITS:
                targets = [r"re:.*\.experts\.\d+\..*"]
            elif form == usual:
                targets = ["Linear"]  # whatever is not named elsewhere
            else:
                modules = self._modules[form]
                names = (name for each in modules for name in (each, *aliases.get(each, ())))
                targets = list(dict.fromkeys(map(_target, names)))
            groups[f"group_{number}"] = {
                "targets": targets,
                "format": "pack-quantized",
                "weights": {
                    "num_bits": form.bits,
                    "type": "int",
                    "symmetric": not form.has_zeros,
                    "strategy": "group" if form.group_size else "channel",
                    "group_size": form.group_size,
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


def stated_group_size(scheme: Scheme, columns: int) -> int | None:
    """A row that is one group long is named as its neighbours are: fewer formats, more readers."""
    return columns if scheme.group_size == columns else even_group_size(scheme.group_size, columns)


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
    rows, count = codes.shape
    eights = torch.nn.functional.pad(codes, (0, -count % 32)).flatten().view(torch.int64)
    # Eight codes close ranks: in pairs, in fours, and then all, which fills `bits` bytes.
    for kept, places in (1, 0x0001000100010001), (2, 0x0000000100000001), (4, 1):
        low = eights & ((1 << kept * bits) - 1) * places
        eights = low | (eights ^ low) >> kept * (8 - bits)
    packed = eights.view(torch.uint8).view(rows, -1, 8)[..., :bits].flatten().view(torch.int32)
    return packed.view(rows, -1)[:, : words_for(count, bits)]


def _target(module: str) -> str:
    """One pattern for a projection of all a layer's experts."""
    expert = _EXPERT.fullmatch(module)
    return module if expert is None else rf"re:{re.escape(expert[1])}\d+{re.escape(expert[2])}$"
