"""AutoAWQ GEMM: `qweight` [in, out/8], `qzeros` [groups, out/8], `scales` [groups, out]."""

import torch
from torch import Tensor

from moefuse import backends
from moefuse.checkpoints.layouts import parts, spans
from moefuse.checkpoints.layouts.parts import FLOATS, WORDS, Shape, Tensors, take
from moefuse.checkpoints.quantization import Quantization
from moefuse.formats import QuantizedWeight

PARTS = ("qweight", "qzeros", "scales")
MIDDLE_ZEROS = 0x88888888 - (1 << 32)  # a word of eights, as an int32
_NAMES = {"codes": "qweight", "scales": "scales"}


def read(tensors: Tensors, shape: Shape, config: Quantization) -> QuantizedWeight:
    rows, columns = shape
    bits = parts.infer_bits(take(tensors, "qweight", WORDS).shape[2], rows)
    if bits != 4:
        raise parts.BadTensor("qweight", f"holds {bits}-bit AWQ codes; only 4 bits are supported")
    words = parts.words_for(rows, bits)
    codes = _unpack(take(tensors, "qweight", WORDS, (columns, words)), rows)
    groups = take(tensors, "scales", FLOATS).shape[1]
    scales = take(tensors, "scales", FLOATS, (groups, rows)).mT
    group_size = parts.infer_group_size("scales", groups, columns, config)
    zeros = _unpack(take(tensors, "qzeros", WORDS, (groups, words)), rows)
    return parts.finish(_NAMES, codes, scales, element="int4", group_size=group_size, zeros=zeros)


def find_spans(shapes: spans.Shapes, shape: Shape, config: Quantization) -> spans.Spans:
    size = parts.infer_group_size("scales", spans.extent(shapes, "scales", 0), shape[1], config)
    groups, words = spans.columns(size), spans.rows(8)
    return spans.Spans(
        size,
        {
            "qweight": (spans.columns(), words),
            "qzeros": (groups, words),
            "scales": (groups, spans.rows()),
        },
    )


def zeros_are_middle(qzeros: Tensor) -> bool:
    """False for a wrong type too, which reading the matrix then reports."""
    return qzeros.dtype in WORDS and bool((qzeros == MIDDLE_ZEROS).all())


def _unpack(words: Tensor, rows: int) -> Tensor:
    """[E, in, out/8] to [E, out, in]. From the lowest nibble, a word has rows 0 2 4 6 1 3 5 7."""
    if core := backends.unpacker(words.device):
        return core.nibbles_across_rows(words)[:, :rows]
    count, columns, _ = words.shape
    # Transposed while still packed, then row 4 * half + 2 * nibble + parity is plain slicing.
    turned = words.mT.contiguous().view(-1, columns)
    by_half = turned.new_empty(len(turned), 2, 2, columns, dtype=torch.uint8)  # half, parity, in
    for byte in range(4):  # narrowing keeps the lowest byte, at twice the speed of a strided copy
        by_half[:, byte % 2, byte // 2] = turned >> 8 * byte if byte else turned
    codes = by_half.new_empty(len(by_half), 2, 2, 2, columns)
    torch.bitwise_and(by_half, 0xF, out=codes[:, :, 0])
    torch.bitwise_right_shift(by_half, 4, out=codes[:, :, 1])
    return codes.view(count, -1, columns)[:, :rows]
