"""compressed-tensors' integers: `weight_packed` [out, in*bits/32], or an int8 `weight`."""

from fractions import Fraction

import torch
from torch import Tensor

from moefuse import backends
from moefuse.checkpoints.layouts import parts, spans
from moefuse.checkpoints.layouts.parts import FLOATS, WORDS, BadTensor, Shape, Tensors, take
from moefuse.checkpoints.quantization import Quantization, Rule
from moefuse.formats import QuantizedWeight

PARTS = (
    "weight_packed",
    "weight",
    "weight_scale",
    "weight_zero_point",
    "weight_shape",
    "weight_g_idx",
)
_NAMES = {"scales": "weight_scale", "zeros": "weight_zero_point", "g_idx": "weight_g_idx"}
_ONLY_FOLDED = "holds 5-bit codes, which are read only where they are 4-bit codes less a zero point"


def read(tensors: Tensors, shape: Shape, config: Quantization) -> QuantizedWeight:
    rows, columns = shape
    if "weight_shape" in tensors:
        for stated in take(tensors, "weight_shape", (torch.int64, torch.int32), (2,)).tolist():
            if stated != list(shape):
                raise BadTensor("weight_shape", f"must say {list(shape)}, not {stated}")
    stored, bits = _stored_codes(tensors, shape, config)
    tensors = {**tensors, **_for_each_row(tensors, rows)}
    groups = take(tensors, "weight_scale", FLOATS).shape[2]
    scales = take(tensors, "weight_scale", FLOATS, (rows, groups))
    group_size = parts.infer_group_size("weight_scale", groups, columns, config)
    rules = [rule for rule in config.rules if _fits(rule, group_size, columns)]
    if not rules:
        raise BadTensor("weight_scale", f"has {groups} groups, which fits no scheme of the config")
    rules = list(config.own([rule for rule in rules if rule.bits == bits] or rules))
    has_zeros = "weight_zero_point" in tensors or all(rule.symmetric is False for rule in rules)
    zeros = _zeros(tensors, rows, groups, bits) if has_zeros else None
    shuffled = groups > 1 and all(rule.shuffled for rule in rules)
    g_idx = parts.column_groups(tensors, "weight_g_idx", columns, shuffled)
    if g_idx is not None:  # -1 throughout is the writer's mark for a module it never reordered
        in_order = torch.arange(columns, device=g_idx.device) // group_size
        g_idx = torch.where((g_idx == -1).all(1, keepdim=True), in_order, g_idx)
    if bits == 5:
        if zeros is not None or g_idx is not None or columns % group_size:
            raise BadTensor("weight_packed", _ONLY_FOLDED)
        codes, zeros, bits = *_unfold_zeros(stored, columns, group_size), 4
    elif "weight" in tensors:
        codes = _unsigned(stored, 8)
    else:
        codes = parts.unpack_words(stored, bits, columns)
    return parts.finish_integers(
        _NAMES, codes, scales, bits, group_size=group_size, zeros=zeros, g_idx=g_idx
    )


def find_spans(shapes: spans.Shapes, shape: Shape, config: Quantization) -> spans.Spans:
    groups = spans.extent(shapes, "weight_scale", 1)
    size = parts.infer_group_size("weight_scale", groups, shape[1], config)
    packed = spans.extent(shapes, "weight_packed", 1)
    word = Fraction(32, 8 if "weight" in shapes else parts.infer_bits(packed, shape[1]))
    has_plain_zeros = spans.extent(shapes, "weight_zero_point", 0) == shape[0]
    axes = {
        "weight": (spans.rows(), spans.columns()),
        "weight_packed": (spans.rows(), spans.columns(word)),
        "weight_scale": (spans.rows(), spans.columns(size)),
        "weight_zero_point": (spans.rows(1 if has_plain_zeros else word), spans.columns(size)),
        "weight_g_idx": (spans.columns(),),
    }
    return spans.Spans(size, {p: a for p, a in axes.items() if shapes.get(p) not in ((), (1,))})


def _stored_codes(tensors: Tensors, shape: Shape, config: Quantization) -> tuple[Tensor, int]:
    rows, columns = shape
    if "weight" in tensors:
        return take(tensors, "weight", (torch.int8,), shape), 8
    bits = parts.infer_bits(take(tensors, "weight_packed", WORDS).shape[2], columns)
    bits = parts.stated_bits("weight_packed", bits, config)
    return take(tensors, "weight_packed", WORDS, (rows, parts.words_for(columns, bits))), bits


def _unfold_zeros(words: Tensor, columns: int, group_size: int) -> tuple[Tensor, Tensor]:
    """4-bit codes and zero points with the same values, as `moefuse quantize` had them."""
    core = backends.unpacker(words.device)
    if core and group_size % 32 == 0 and (unfolded := core.unfold_zeros(words, group_size)):
        return unfolded
    groups = parts.unpack_words(words, 5, columns).unflatten(-1, (-1, group_size))
    lowest = groups.amin(-1, keepdim=True).clamp_(max=16)  # 16 stands for zero
    narrow, zeros = groups - lowest, 16 - lowest.squeeze(-1)
    if torch.maximum(narrow.amax(), zeros.amax()) > 15:
        raise BadTensor("weight_packed", _ONLY_FOLDED)
    return narrow.flatten(-2), zeros


def _for_each_row(tensors: Tensors, rows: int) -> Tensors:
    """Repeats a scale and a zero point that serve the whole matrix."""
    return {
        part: tensor.reshape(-1, 1, 1).expand(-1, rows, 1)
        for part, tensor in tensors.items()
        if part in ("weight_scale", "weight_zero_point") and tensor.shape[1:] in ((), (1,))
    }


def _fits(rule: Rule, group_size: int, columns: int) -> bool:
    stated = columns if rule.group_size in (None, -1) else rule.group_size
    return min(stated or columns, columns) == group_size


def _zeros(tensors: Tensors, rows: int, groups: int, bits: int) -> Tensor:
    part = "weight_zero_point"
    if take(tensors, part, (*WORDS, torch.int8)).dtype == torch.int8:  # early releases: signed
        return _unsigned(take(tensors, part, (torch.int8,), (rows, groups)), bits)
    words = take(tensors, part, WORDS, (parts.words_for(rows, bits), groups))
    return parts.unpack_words(words.mT, bits, rows).mT.contiguous()


def _unsigned(signed: Tensor, bits: int) -> Tensor:
    return signed.view(torch.uint8) + (1 << (bits - 1))
