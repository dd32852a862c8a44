"""compressed-tensors' pack-quantized: `weight_packed` [out, in*bits/32] and its companions."""

import torch
from torch import Tensor

from moefuse.checkpoints.config import Quantization
from moefuse.checkpoints.layouts import parts
from moefuse.checkpoints.layouts.parts import FLOATS, WORDS, Shape, Tensors, take
from moefuse.formats import QuantizedWeight

PARTS = ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx")


def read(tensors: Tensors, shape: Shape, config: Quantization) -> QuantizedWeight:
    rows, columns = shape
    if "weight_shape" in tensors:
        for stated in take(tensors, "weight_shape", (torch.int64, torch.int32), (2,)).tolist():
            if stated != list(shape):
                raise parts.BadTensor("weight_shape", f"must say {list(shape)}, not {stated}")
    stored_words = take(tensors, "weight_packed", WORDS).shape[2]
    bits = parts.infer_bits("weight_packed", stored_words, columns)
    words = take(tensors, "weight_packed", WORDS, (rows, parts.words_for(columns, bits)))
    groups = take(tensors, "weight_scale", FLOATS).shape[2]
    scales = take(tensors, "weight_scale", FLOATS, (rows, groups))
    group_size = parts.infer_group_size("weight_scale", groups, columns, config)
    parts.check_column_order(tensors, "weight_g_idx", columns, group_size)
    has_zeros = "weight_zero_point" in tensors or config.symmetric is False
    zeros = _zeros(tensors, rows, groups, bits) if has_zeros else None
    codes = parts.unpack_words(words, bits, columns)
    return parts.finish("weight_scale", codes, scales, zeros, bits, group_size)


def _zeros(tensors: Tensors, rows: int, groups: int, bits: int) -> Tensor:
    part = "weight_zero_point"
    if take(tensors, part, (*WORDS, torch.int8)).dtype == torch.int8:  # early releases: signed
        signed = take(tensors, part, (torch.int8,), (rows, groups))
        return signed.view(torch.uint8) + (1 << (bits - 1))
    words = take(tensors, part, WORDS, (parts.words_for(rows, bits), groups))
    return parts.unpack_words(words.mT, bits, rows).mT.contiguous()
