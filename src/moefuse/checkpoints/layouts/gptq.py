"""GPTQ: `qweight` [in*bits/32, out], `qzeros` [groups, out*bits/32], `scales` [groups, out]."""

from moefuse.checkpoints.config import Quantization
from moefuse.checkpoints.layouts import parts
from moefuse.checkpoints.layouts.parts import FLOATS, WORDS, Shape, Tensors, take
from moefuse.formats import QuantizedWeight

PARTS = ("qweight", "qzeros", "scales", "g_idx")
_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


def read(tensors: Tensors, shape: Shape, config: Quantization) -> QuantizedWeight:
    rows, columns = shape
    bits = parts.infer_bits("qweight", take(tensors, "qweight", WORDS).shape[1], columns)
    words = take(tensors, "qweight", WORDS, (parts.words_for(columns, bits), rows))
    groups = take(tensors, "scales", FLOATS).shape[1]
    scales = take(tensors, "scales", FLOATS, (groups, rows)).mT
    group_size = parts.infer_group_size("scales", groups, columns, config)
    parts.check_column_order(tensors, "g_idx", columns, group_size)
    zeros = None
    if not config.symmetric:  # symmetric files hold all sorts of things in qzeros
        zero_words = take(tensors, "qzeros", WORDS, (groups, parts.words_for(rows, bits)))
        if config.layout == "gptq":
            # The writer subtracted from the whole word, so a zero of 0 borrowed from its neighbour.
            zero_words = zero_words + _ONE_IN_EACH_FIELD[bits]
        zeros = parts.unpack_words(zero_words, bits, rows).mT.contiguous()
    codes = parts.unpack_words(words.mT, bits, columns)
    return parts.finish("scales", codes, scales, zeros, bits, group_size)
