// Rounds activations to blocks of int8, and fills in the headers that the kernels read.
#pragma once

#include "simd/few_multiplies.h"
#include "simd/outliers.h"

namespace moefuse::MOEFUSE_ISA {

template <int columns>
MOEFUSE_INLINE void round_block(const float* __restrict values, float factor,
                                Byte* __restrict block) {
  std::int32_t rounded[columns];
  for (int column = 0; column < columns; column += lanes) {
    store(rounded + column, load<Floats>(values + column) * factor + rounding_shift);
  }
  Byte* const codes = block + sizeof(BlockHeader);
  for (int column = 0; column < columns; ++column) {
    codes[column] = static_cast<Byte>(rounded[column]);
  }
}

// Writes all of a block's header but its scale, and returns its flags.
template <int columns, bool is_fp4>
MOEFUSE_INLINE int describe_block(Byte* block) {
  int sums[2] = {}, flags = 0;
  if constexpr (saves_multiplies) {
    flags = describe_for_few_multiplies<columns, is_fp4, Ints>(block, sums);
  } else {
    Ints lane_sums = {};
    for (int column = 0; column < columns; column += lanes) {
      lane_sums += load_bytes(block + sizeof(BlockHeader) + column) << 24 >> 24;
    }
    const auto quad = as<Ints>(sum_across<4>(as<Words>(lane_sums)));
    unrolled<4>([&](int column) { sums[column / 2] += quad[column]; });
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

// Each `span` values share their test for outliers and the size of their scale. The steps for one
// span are a long chain, so each step goes over all the spans, whose work then overlaps.
template <int span, int columns, bool is_fp4>
MOEFUSE_INLINE void quantize_runs(Runs& runs) {
  constexpr int top = largest_activation<is_fp4>, spans_in_run = column_alignment / span;
  constexpr int block_bytes = sizeof(BlockHeader) + columns;
  float* const values = runs.values;
  Byte* const blocks = runs.blocks;
  const Index stride = runs.stride;
  const int count = runs.count, spans = count * spans_in_run;
  float largest[Runs::most * spans_in_run], factors[Runs::most * spans_in_run];
#pragma GCC unroll 1
  for (int each = 0; each < spans; ++each) {
    largest[each] = as<float>(largest_magnitude<span>(values + each * span));
  }
  std::uint32_t with_outliers = 0;
#pragma GCC unroll 1
  for (int each = 0; each < spans; ++each) {
    with_outliers |=
        std::uint32_t{is_outlier<span>(values + each * span, largest[each], runs.is_hidden)}
        << each;
  }
  for (int& each : runs.outlier_counts) each = 0;
  for (; with_outliers; with_outliers &= with_outliers - 1) {
    const int each = __builtin_ctz(with_outliers), run = each / spans_in_run;
    largest[each] =
        take_outliers<span>(values + each * span, largest[each], each % spans_in_run * span,
                            runs.is_hidden, runs.outliers[run], runs.outlier_counts[run]);
  }
#pragma GCC unroll 1
  for (int each = 0; each < spans; ++each)
    factors[each] = largest[each] < 0x1p-120f ? 0 : top / largest[each];
  const auto for_each_block = [&](const auto& body) {
#pragma GCC unroll 1
    for (int run = 0; run < count; ++run) {
      unrolled<column_alignment / columns>([&](int index) {
        const int column = run * column_alignment + index * columns;
        body(values + column, column / span, blocks + run * stride + index * block_bytes);
      });
    }
  };
  for_each_block([&](const float* own, int each, Byte* block) {
    round_block<columns>(own, factors[each], block);
  });
  for_each_block([&](const float* own, int each, Byte* block) {
    float scale = largest[each] <= __FLT_MAX__ ? largest[each] / top : __builtin_nanf("");
    // Saturating takes large positive values, so a block that might is stored negated, which
    // seldom does. With the scale negated too, every product stays the same.
    if (describe_block<columns, is_fp4>(block) & BlockHeader::pairs_may_saturate) {
      round_block<columns>(own, -factors[each], block);
      describe_block<columns, is_fp4>(block);
      scale = -scale;
    }
    store(block + offsetof(BlockHeader, scale), scale);
  });
}

// FP4's short groups share a span of 64, since fewer values would hide outliers that crowd.
[[gnu::flatten]] inline void quantize(BlockFormat format, Runs& runs) {
  if (format.columns == 64) return quantize_runs<64, 64, false>(runs);
  if (!format.is_for_fp4) return quantize_runs<32, 32, false>(runs);
  if (format.columns == 32) return quantize_runs<64, 32, true>(runs);
  quantize_runs<64, 16, true>(runs);
}

}  // namespace moefuse::MOEFUSE_ISA
