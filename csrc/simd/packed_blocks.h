// Reading a tile's packed weights, a block of columns at a time, for all the GEMM microkernels.
#pragma once

#include <type_traits>

#include "simd/arithmetic.h"

namespace moefuse::MOEFUSE_ISA {

// The bytes of one block in the first panel, with its group's header if it starts one.
struct Stretch {
  const Byte* begin;
  Index bytes, stream_bytes;

  // The `lines` lines from `offset` on, in the panel that `vector` is the first of, if any.
  template <int lines>
  MOEFUSE_INLINE void prefetch_at(Index offset, int vector) const {
    if (row_of(vector) != 0) return;
    const Byte* first = begin + panel_of(vector) * stream_bytes + offset;
    unrolled<lines>([&](int line) { prefetch(first + line * cache_line); });
  }

  MOEFUSE_INLINE void prefetch_rest(Index offset) const {
    for (; offset < bytes; offset += cache_line) {
      unrolled<tile_vectors>([&](int vector) { prefetch_at<1>(offset, vector); });
    }
  }
};

// Walks a tile's blocks, and then those of the next tile.
class Walk {
 public:
  MOEFUSE_INLINE Walk(const Layout& layout, const GemmTile& product, int columns)
      : layout_(layout),
        columns_(columns),
        at_(product.tile),
        end_(at_ + layout_.panel_bytes),
        next_tile_(product.next_tile) {}

  MOEFUSE_INLINE Stretch next() {
    if (at_ == end_) {
      at_ = next_tile_;
      group_left_ = 0;
    }
    Stretch block{at_, columns_ * layout_.column_bytes, layout_.stream_bytes};
    if (group_left_ == 0) {
      block.bytes += layout_.header_bytes;
      group_left_ = layout_.group_columns;
    }
    group_left_ -= columns_;
    at_ += block.bytes;
    return block;
  }

 private:
  const Layout& layout_;
  const int columns_;
  const Byte *at_, *const end_, *const next_tile_;
  Index group_left_ = 0;
};

template <class Arithmetic, class Dequantizer>
struct PackedBlock {
  static constexpr int step_bytes = step_columns * panel_rows * Dequantizer::bits / 8;

  const Byte* codes;  // in the first panel
  const Group& group;
  const Stretch& ahead;

  MOEFUSE_INLINE void start_step(int step, int vector) const {
    ahead.prefetch_at<step_bytes / cache_line>(step * step_bytes, vector);
  }

  MOEFUSE_INLINE auto at(int step, int index, int vector) const {
    const Byte* bytes = codes + panel_of(vector) * ahead.stream_bytes + step * step_bytes;
    return Arithmetic::template dequantize<Dequantizer>(bytes, row_of(vector), index,
                                                        group.zeros[vector]);
  }

  template <class Weights, int vectors>
  MOEFUSE_INLINE void fill(int step, int index, int first, Weights (&weights)[vectors]) const {
    if constexpr (saves_multiplies && std::is_same_v<Dequantizer, Fp8Dequantizer>) {
      unrolled<vectors / 2>([&](int panel) {
        const Byte* bytes = codes + (panel_of(first) + panel) * ahead.stream_bytes;
        Dequantizer::panel_column(bytes + step * step_bytes, index, weights + 2 * panel);
      });
    } else {
      unrolled<vectors>([&](int v) { weights[v] = at(step, index, first + v); });
    }
  }
};

// What holds where a format has no scales or no zero points.
template <class Arithmetic, class Dequantizer>
MOEFUSE_INLINE Group default_group() {
  Group group;
  unrolled<tile_vectors>([&](int vector) {
    group.scales[vector] = splat(1.0f);
    group.zeros[vector] = to_floats(splat(Dequantizer::middle_code - Arithmetic::centre));
  });
  return group;
}

template <class Arithmetic, class Dequantizer>
MOEFUSE_INLINE void read_group(const Layout& layout, const Byte* header, Group& group) {
  const Index stream_bytes = layout.stream_bytes;
  if constexpr (Dequantizer::has_scales) {
    with_scale_type<Dequantizer>(layout.format.scale_type, [&]<Element type>() {
      unrolled<tile_panels>([&](int panel) {
        load_scales<type>(header + panel * stream_bytes, group.scales + panel * panel_rows / lanes);
      });
    });
    if (!layout.format.has_zeros) return;
    const Byte* zeros = header + panel_rows * layout.scale_bytes;
    unrolled<tile_vectors>([&](int vector) {
      const Byte* source = zeros + panel_of(vector) * stream_bytes + row_of(vector);
      group.zeros[vector] = to_floats(load_bytes(source) - Arithmetic::centre);
    });
  }
}

MOEFUSE_INLINE void start_sums(const GemmTile& product) {
  for (int token = 0; token < product.tokens; ++token) {
    for (int row = 0; row < tile_rows; row += lanes) {
      store(product.sums[token] + row, product.bias ? load<Floats>(product.bias + row) : Floats{});
    }
  }
}

}  // namespace moefuse::MOEFUSE_ISA
