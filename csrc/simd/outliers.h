// Activations that would leave their neighbours too few of int8's steps.
//
// A large activation often meets small weights, so its neighbours count as much as it does. As in
// LLM.int8() (Dettmers et al., 2022), it is taken out of its block and multiplied as a float. That
// costs a fraction of a block, however large it is, and the integer kernels know nothing of it.
#pragma once

#include "simd/arithmetic.h"

namespace moefuse::MOEFUSE_ISA {

// A block's largest value is an outlier if, zeros aside, at most one value in `rarity` comes within
// a factor `ratio` of it. The first test holds a Gaussian block's error to 3.5% of its deviation,
// and the others find outliers that crowd together. An expert's hidden values always have a heavy
// tail, too much of which those two would take, so they have looser ratios.
struct OutlierTest {
  int rarity;
  float ratio, hidden_ratio;
};
constexpr int outlier_test_count = 3;
constexpr OutlierTest outlier_tests[outlier_test_count] = {{8, 10, 10}, {4, 16, 24}, {2, 32, 80}};

template <int columns>
MOEFUSE_INLINE bool is_outlier(const float* values, float largest, bool is_hidden) {
  float thresholds[outlier_test_count];
  unrolled<outlier_test_count>([&](int test) {
    thresholds[test] =
        largest / (is_hidden ? outlier_tests[test].hidden_ratio : outlier_tests[test].ratio);
  });
  // Each count has a byte of a lane, so that one sum across the lanes serves all four.
  Words counts[1 + outlier_test_count] = {};
  for (int column = 0; column < columns; column += lanes) {
    const auto sizes = as<Floats>(load<Ints>(values + column) & 0x7FFFFFFF);
    counts[0] -= as<Words>(sizes > 0);
    unrolled<outlier_test_count>(
        [&](int test) { counts[1 + test] -= as<Words>(sizes > thresholds[test]); });
  }
  unrolled<outlier_test_count>([&](int test) { counts[0] |= counts[1 + test] << 8 * (1 + test); });
  const std::uint32_t totals = sum_across<1>(counts[0])[0];
  bool is_rare = false;
  unrolled<outlier_test_count>([&](int test) {
    is_rare |= (totals >> 8 * (1 + test) & 0xFF) * outlier_tests[test].rarity <= (totals & 0xFF);
  });
  return is_rare & (largest > 0) & (largest <= __FLT_MAX__);
}

// Moves a block's outliers to `found`, from its `largest` value on, and leaves zeros in their
// places. The block begins at `first_column` of its run. Returns the largest magnitude that is
// left.
template <int columns>
MOEFUSE_INLINE float take_outliers(float* values, float largest, int first_column, bool is_hidden,
                                   Outlier* found, int& count) {
  int left = columns * most_outliers / column_alignment;
  do {
    int place = 0;  // a maximum, since a search would mispredict its end
    for (int column = 0; column < columns; ++column) {
      const bool is_largest =
          (as<std::int32_t>(values[column]) & 0x7FFFFFFF) == as<std::int32_t>(largest);
      place = larger(place, column & -is_largest);
    }
    found[count++] = {values[place], first_column + place, nullptr};
    values[place] = 0;
    largest = as<float>(largest_magnitude<columns>(values));
  } while (--left > 0 && is_outlier<columns>(values, largest, is_hidden));
  return largest;
}

// An outlier, and where its column lies in a tile's first panel.
struct OutlierProduct {
  const Byte *header, *step;
  float* sums;
  float value;
  std::uint32_t index;  // in the step

  MOEFUSE_INLINE static OutlierProduct of(const Layout& layout, const Byte* tile,
                                          const Outlier& outlier, float* sums) {
    const std::uint32_t column = outlier.column, index = column % step_columns;
    const Index group = column / step_columns * layout.group_reciprocal >> 40;
    const Byte* const start = tile + group * layout.header_bytes;
    return {start + group * layout.group_columns * layout.column_bytes,
            start + layout.header_bytes + (column - index) * layout.column_bytes, sums,
            outlier.value, index};
  }

  template <class Dequantizer, Element scale_type, bool has_zeros>
  MOEFUSE_INLINE void add(Index stream_bytes) const {
    Floats scales[panel_rows / lanes];
    unrolled<tile_vectors>([&](int vector) {
      const Index panel = panel_of(vector) * stream_bytes;
      const int row = row_of(vector), scale_bytes = float_bytes(scale_type);
      if (row == 0) load_scales<scale_type>(header + panel, scales);
      const Floats zeros =
          has_zeros ? to_floats(load_bytes(header + panel + panel_rows * scale_bytes + row))
                    : splat(float{Dequantizer::middle_code});
      const Floats weights =
          Dequantizer::column(step + panel, row, index, zeros) * scales[row / lanes];
      float* const sum = sums + vector * lanes;
      store(sum, multiply_add(weights, splat(value), load<Floats>(sum)));
    });
  }
};

// Each round takes one outlier from every token that has any left: a loop for each token would
// mispredict its end, which takes as long as an outlier does. A round finds all its addresses
// first, so that their long chains of loads and products overlap.
template <class Dequantizer, Element scale_type, bool has_zeros>
[[gnu::noinline, gnu::flatten]] void add_outliers_with(const GemmTile& product) {
  const Outlier* outliers[tile_tokens];
  float* sums[tile_tokens];
  int count = 0;
  for (int token = 0; token < product.tokens; ++token) {
    outliers[count] = product.outliers[token];
    sums[count] = product.sums[token];
    count += product.outliers[token] != nullptr;
  }
  for (int left = 0; count > 0; count = left, left = 0) {
    OutlierProduct round[tile_tokens];
    for (int turn = 0; turn < count; ++turn) {
      const Outlier outlier = *outliers[turn];
      round[turn] = OutlierProduct::of(product.layout, product.tile, outlier, sums[turn]);
      outliers[left] = outlier.next;
      sums[left] = sums[turn];
      left += outlier.next != nullptr;
    }
    const Index stream_bytes = product.layout.stream_bytes;
    for (int turn = 0; turn < count; ++turn) {
      const OutlierProduct each = round[turn];  // a copy, which no store to the sums can change
      each.add<Dequantizer, scale_type, has_zeros>(stream_bytes);
    }
  }
}

// Adds each token's outliers times their columns of the tile.
template <class Dequantizer>
void add_outliers(const GemmTile& product) {
  const Format& format = product.layout.format;
  with_scale_type<Dequantizer>(format.scale_type, [&]<Element type>() {
    if constexpr (is_plain_float(type)) {
      if (format.has_zeros) return add_outliers_with<Dequantizer, type, true>(product);
    }
    add_outliers_with<Dequantizer, type, false>(product);
  });
}

}  // namespace moefuse::MOEFUSE_ISA
