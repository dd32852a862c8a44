// Rounds activations to blocks of int8, and fills in the headers that the kernels read.
#pragma once

#include "simd/few_multiplies.h"
#include "simd/outliers.h"

namespace moefuse::MOEFUSE_ISA {

// Writes all of a block but its scale, and returns its flags.
template <int columns, bool is_fp4>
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
    flags = describe_for_few_multiplies<columns, is_fp4, Ints>(block, sums);
  } else {
    Ints lane_sums = {};
    for (int column = 0; column < columns; column += lanes) {
      lane_sums += load<Ints>(rounded + column) << 24 >> 24;
    }
    for (int lane = 0; lane < lanes; ++lane) sums[lane / 2 % 2] += lane_sums[lane];
  }
  store<float>(block + offsetof(BlockHeader, negative_sum), -(sums[0] + sums[1]));
  store<std::int32_t>(block + offsetof(BlockHeader, flags), flags);
  Byte* const centring = block + offsetof(BlockHeader, centring);
  if constexpr (has_narrow_sums) {
    unrolled<2>(
        [&](int half) { store_short(centring + 2 * half, -middle_digit<is_fp4> * sums[half]); });
  } else {
    store<std::int32_t>(centring, -middle_digit<is_fp4> * (sums[0] + sums[1]));
  }
  return flags;
}

// Each `span` values share their test for outliers and the size of their scale.
template <int span, int columns, bool is_fp4>
MOEFUSE_INLINE int quantize_run(float* run, bool is_hidden, Byte* block, Outlier* outliers) {
  constexpr int top = largest_activation<is_fp4>;
  Outlier* found = outliers;
  for (int first = 0; first < column_alignment; first += span) {
    const std::int32_t largest_bits = take_outliers<span>(run, first, is_hidden, found);
    const float largest = as<float>(largest_bits);
    const float factor = largest < 0x1p-120f ? 0 : top / largest;
    const float scale = largest_bits < 0x7F800000 ? largest / top : __builtin_nanf("");
    for (int column = first; column < first + span; column += columns) {
      // Saturating takes large positive values, so a block that might is stored negated, which
      // seldom does. With the scale negated too, every product stays the same.
      const bool negates = round_block<columns, is_fp4>(run + column, factor, block) &
                           BlockHeader::pairs_may_saturate;
      if (negates) round_block<columns, is_fp4>(run + column, -factor, block);
      store(block + offsetof(BlockHeader, scale), negates ? -scale : scale);
      block += sizeof(BlockHeader) + columns;
    }
  }
  return static_cast<int>(found - outliers);
}

// FP4's short groups share a span of 64, since fewer values would hide outliers that crowd.
[[gnu::flatten]] inline int quantize(float* values, BlockFormat format, bool is_hidden,
                                     Byte* blocks, Outlier* outliers) {
  if (format.columns == 64) return quantize_run<64, 64, false>(values, is_hidden, blocks, outliers);
  if (!format.is_for_fp4) return quantize_run<32, 32, false>(values, is_hidden, blocks, outliers);
  if (format.columns == 32) return quantize_run<64, 32, true>(values, is_hidden, blocks, outliers);
  return quantize_run<64, 16, true>(values, is_hidden, blocks, outliers);
}

}  // namespace moefuse::MOEFUSE_ISA
