// Rounds activations to blocks of int8, and fills in the headers that the kernels read.
#pragma once

#include "simd/few_multiplies.h"
#include "simd/outliers.h"

namespace moefuse::MOEFUSE_ISA {

// Writes all of a block but its scale, and returns its flags.
template <int columns>
MOEFUSE_INLINE int round_block(const float* __restrict values, float factor,
                               Byte* __restrict block) {
  std::int32_t rounded[columns];
  for (int column = 0; column < columns; column += lanes) {
    store(rounded + column, load<Floats>(values + column) * factor + rounding_shift);
  }
  Byte* const codes = block + sizeof(BlockHeader);
  for (int column = 0; column < columns; ++column) {
    codes[column] = static_cast<Byte>(rounded[column]);
  }
  int sums[2] = {}, flags = 0;
  if constexpr (saves_multiplies) {
    flags = describe_for_few_multiplies<columns, Ints>(block, sums);
  } else {
    Ints lane_sums = {};
    for (int column = 0; column < columns; column += lanes) {
      lane_sums += load<Ints>(rounded + column) << 24 >> 24;
    }
    for (int lane = 0; lane < lanes; ++lane) sums[lane / 2 % 2] += lane_sums[lane];
  }
  store<float>(block + offsetof(BlockHeader, negative_sum), -(sums[0] + sums[1]));
  store<std::int32_t>(block + offsetof(BlockHeader, flags), flags);
  unrolled<2>([&](int half) {
    store_short(block + offsetof(BlockHeader, centring) + 2 * half, -8 * sums[half]);
  });
  return flags;
}

template <int columns>
MOEFUSE_INLINE void quantize_block(float* run, int first_column, bool is_hidden, Byte* block,
                                   Outlier*& found) {
  const std::int32_t largest_bits = take_outliers<columns>(run, first_column, is_hidden, found);
  const float* const values = run + first_column;
  const float largest = as<float>(largest_bits);
  const float factor = largest < 0x1p-120f ? 0 : largest_activation / largest;
  float scale = largest_bits < 0x7F800000 ? largest / largest_activation : __builtin_nanf("");
  // Saturating takes large positive values, so a block that might is stored negated, which seldom
  // does. With the scale negated too, every product stays the same.
  if (round_block<columns>(values, factor, block) & BlockHeader::pairs_may_saturate) {
    round_block<columns>(values, -factor, block);
    scale = -scale;
  }
  store(block + offsetof(BlockHeader, scale), scale);
}

[[gnu::flatten]] inline int quantize(float* values, int block_columns, bool is_hidden, Byte* blocks,
                                     Outlier* outliers) {
  constexpr int half = column_alignment / 2;
  Outlier* found = outliers;
  if (block_columns == column_alignment) {
    quantize_block<column_alignment>(values, 0, is_hidden, blocks, found);
  } else {
    quantize_block<half>(values, 0, is_hidden, blocks, found);
    quantize_block<half>(values, half, is_hidden, blocks + sizeof(BlockHeader) + half, found);
  }
  return static_cast<int>(found - outliers);
}

}  // namespace moefuse::MOEFUSE_ISA
