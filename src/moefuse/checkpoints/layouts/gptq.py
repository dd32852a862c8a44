"""GPTQ: `qweight` [in*bits/32, out], `qzeros` [groups, out*bits/32], `scales` [groups, out]."""

from fractions import Fraction

from torch import Tensor

from moefuse import backends
from moefuse.checkpoints.layouts import parts, spans
from moefuse.checkpoints.layouts.parts import FLOATS, WORDS, Shape, Tensors, take
from moefuse.checkpoints.quantization import Quantization
from moefuse.formats import QuantizedWeight

PARTS = ("qweight", "qzeros", "scales", "g_idx")
_NAMES = {"codes": "qweight", "scales": "scales", "g_idx": "g_idx"}
_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


def read(tensors: Tensors, shape: Shape, config: Quantization) -> QuantizedWeight:
    rows, columns = shape
    bits = _bits(tensors, shape, config)
    words = take(tensors, "qweight", WORDS, (parts.words_for(columns, bits), rows))
    groups = take(tensors, "scales", FLOATS).shape[1]
    scales = take(tensors, "scales", FLOATS, (groups, rows)).mT
    group_size = parts.infer_group_size("scales", groups, columns, config)
    shuffled = groups > 1 and all(rule.shuffled for rule in config.own(config.rules))
    g_idx = parts.column_groups(tensors, "g_idx", columns, shuffled)
    zeros = None
    if "qzeros" in tensors or not config.symmetric:  # its shape confirms the bits and the groups
        zero_words = take(tensors, "qzeros", WORDS, (groups, parts.words_for(rows, bits)))
        if not config.symmetric:  # symmetric files hold all sorts of things in qzeros
            zeros = _zeros(zero_words, bits, rows, config).mT.contiguous()
    if bits == 4 and (core := backends.unpacker(words.device)):
        codes = core.nibbles_along_rows(words)[..., :columns].contiguous()
    else:
        codes = parts.unpack_words(words.mT, bits, columns)
    return parts.finish_integers(
        _NAMES, codes, scales, bits, group_size=group_size, zeros=zeros, g_idx=g_idx
    )


def find_spans(shapes: spans.Shapes, shape: Shape, config: Quantization) -> spans.Spans:
    size = parts.infer_group_size("scales", spans.extent(shapes, "scales", 0), shape[1], config)
    word = Fraction(32, parts.infer_bits(spans.extent(shapes, "qweight", 0), shape[1]))
    return spans.Spans(
        size,
        {
            "qweight": (spans.columns(word), spans.rows()),
            "qzeros": (spans.columns(size), spans.rows(word)),
            "scales": (spans.columns(size), spans.rows()),
            "g_idx": (spans.columns(),),
        },
    )


def _bits(tensors: Tensors, shape: Shape, config: Quantization) -> int:
    """Where the codes and the zero points agree, the config need not list the module."""
    rows, columns = shape
    bits = parts.infer_bits(take(tensors, "qweight", WORDS).shape[1], columns)
    if "qzeros" in tensors and tensors["qzeros"].shape[-1] == parts.words_for(rows, bits):
        return bits
    return parts.stated_bits("qweight", bits, config)


def _zeros(words: Tensor, bits: int, rows: int, config: Quantization) -> Tensor:
    if config.layout == "gptq_v2":
        return parts.unpack_words(words, bits, rows)
    if bits == 3 or not config.zeros_borrow:  # 3-bit fields straddle words
        return (parts.unpack_words(words, bits, rows) + 1) & ((1 << bits) - 1)
    # The writer subtracted from the whole word, so a zero of 0 borrowed from its neighbour.
    return parts.unpack_words(words + _ONE_IN_EACH_FIELD[bits], bits, rows)
