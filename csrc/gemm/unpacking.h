// The passes over a checkpoint's codes that PyTorch is slow at: each turns or shuffles bytes.
// They run on the calling thread, since loading gives each thread a module of its own.
#pragma once

#include "types.h"

namespace moefuse {

// 32-bit words [words, rows] to bytes [rows, 8 * words], from each word's lowest nibble up.
void nibbles_along_rows(const Byte* source, Index words, Index rows, Byte* codes);

// 32-bit words [columns, words] to bytes [8 * words, columns]. From its lowest nibble up, a word
// holds its rows 0, 2, 4, 6, 1, 3, 5 and 7.
void nibbles_across_rows(const Byte* source, Index columns, Index words, Byte* codes);

// Symmetric 5-bit codes, lowest bits first, to 4-bit codes and a zero point for each group, with
// the same values. `size` is a multiple of 16. False if a group's values need all five bits.
bool unfold_zeros(const Byte* source, Index groups, Index size, Byte* codes, Byte* zeros);

// Column j of `target` becomes column `order[j]` of `source`. Throws if that is outside a row.
void take_columns(const Byte* source, const std::int32_t* order, Index rows, Index columns,
                  Byte* target);

}  // namespace moefuse
