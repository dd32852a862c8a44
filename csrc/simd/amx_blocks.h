// A tile's weights as AMX multiplies them: signed bytes, a block of columns at a time.
#pragma once

#include "simd/joined_groups.h"

namespace moefuse::MOEFUSE_ISA {

constexpr int tmm_rows = 16, tmm_row_bytes = 64;
constexpr int panel_vectors = panel_rows / lanes;

// The contents of a tile register, which is called a `tmm` here, since a tile is 64 rows of
// weights.
template <class Vector>
using Tmm = Vector[tmm_rows][panel_vectors];

// A panel's lines already have the form that AMX takes, with four columns in each row of a tmm.
struct alignas(64) AmxBlock {
  Tmm<Words> panels[tile_panels];

  // Each byte becomes (code << shift) - zero, both of which may differ from row to row.
  template <class Dequantizer>
  MOEFUSE_INLINE void set(int step, const Byte* codes, Index stream_bytes,
                          const Ints (&shifts)[tile_vectors], const Words (&zeros)[tile_vectors]) {
    unrolled<tile_vectors>([&](int v) {
      Words quads[4];  // all read before any is stored, or each would load its lines again
      unrolled<4>([&](int quad) {
        quads[quad] = Dequantizer::quad(codes + panel_of(v) * stream_bytes, row_of(v), quad);
        if constexpr (is_fp4_integer<Dequantizer>) quads[quad] <<= as<Words>(shifts[v]);
      });
      unrolled<4>([&](int quad) {
        panels[panel_of(v)][4 * step + quad][v % panel_vectors] =
            as<Words>(as<UnsignedBytes>(quads[quad]) - as<UnsignedBytes>(zeros[v]));
      });
    });
  }
};

// What else a block's product needs.
struct Scaling {
  Group group;
  Index offset;  // of the block in each token's activations
};

// Less its zero point, a code of under 8 bits still fits a signed byte.
template <class Dequantizer>
class IntegerBlocks {
 public:
  static constexpr int parts = 1;  // blocks of activations for each of these
  static constexpr bool applies_zeros = Dequantizer::bits < 8;
  static constexpr int centre = applies_zeros ? 0 : 128;

  MOEFUSE_INLINE explicit IntegerBlocks(const GemmTile& product)
      : walk(product.layout, product, product.block_columns),
        layout_(product.layout),
        columns_(product.block_columns) {}

  Walk walk;

  MOEFUSE_INLINE bool is_over() const { return blocks_ * columns_ == layout_.padded_columns; }

  MOEFUSE_INLINE void next(AmxBlock& block, Scaling& scaling) {
    constexpr int step_bytes = step_columns * panel_rows * Dequantizer::bits / 8;
    const Stretch here = walk.next();
    const Index code_bytes = columns_ * layout_.column_bytes;
    if (here.bytes > code_bytes)
      read_group<IntegerBlocks, Dequantizer>(layout_, here.begin, group_);
    Words zeros[tile_vectors];
    unrolled<tile_vectors>([&](int v) {
      const Ints zero =
          applies_zeros ? __builtin_convertvector(group_.zeros[v], Ints) : splat(centre);
      zeros[v] = as<Words>(zero) * 0x01010101;
      scaling.group.scales[v] = group_.scales[v];
      if (!applies_zeros) scaling.group.zeros[v] = group_.zeros[v];
    });
    const Byte* codes = here.begin + here.bytes - code_bytes;
    for (int step = 0; step < columns_ / step_columns; ++step, codes += step_bytes) {
      block.set<Dequantizer>(step, codes, here.stream_bytes, {}, zeros);
    }
    scaling.offset = blocks_++ * (sizeof(BlockHeader) + columns_);
  }

 private:
  const Layout& layout_;
  const int columns_;
  Group group_ = default_group<IntegerBlocks, Dequantizer>();
  Index blocks_ = 0;
};

// A pair of groups is one block if it is joined. Otherwise it is two, each of them half zeros.
class Mxfp4Blocks {
 public:
  static constexpr int parts = 2;

  MOEFUSE_INLINE explicit Mxfp4Blocks(const GemmTile& product)
      : walk(product.layout, product, GroupPair::columns), layout_(product.layout) {}

  Walk walk;

  MOEFUSE_INLINE bool is_over() const {
    return pairs_ * 2 * GroupPair::columns == layout_.padded_columns;
  }

  MOEFUSE_INLINE void next(AmxBlock& block, Scaling& scaling) {
    constexpr int step_bytes = step_columns * panel_rows / 2;
    const Index stream_bytes = layout_.stream_bytes;
    if (half_ == 0) pair_.read(layout_, walk);
    unrolled<tile_vectors>([&](int v) { scaling.group.scales[v] = pair_.groups[half_].scales[v]; });
    scaling.offset = pairs_ * parts * GroupPair::block_bytes;
    for (int half = 0; half < 2; ++half) {
      Ints shifts[tile_vectors];
      Words zeros[tile_vectors];
      unrolled<tile_vectors>([&](int v) {
        shifts[v] = pair_.shifts[half][v];
        zeros[v] = e2m1_offset * 0x01010101u << as<Words>(shifts[v]);
      });
      const Byte* codes = pair_.codes[half];
      unrolled<GroupPair::steps>([&](int step) {
        block.set<Fp4IntegerDequantizer>(half * GroupPair::steps + step, codes + step * step_bytes,
                                         stream_bytes, shifts, zeros);
      });
    }
    if (!pair_.is_joined) [[unlikely]] {
      half_ = 1 - half_;
      for (auto& panel : block.panels)
        __builtin_memset(panel + half_ * tmm_rows / 2, 0, sizeof panel / 2);
    }
    pairs_ += half_ == 0;
  }

 private:
  const Layout& layout_;
  GroupPair pair_{};
  Index pairs_ = 0;
  int half_ = 0;  // that comes next, of a pair that is not joined
};

}  // namespace moefuse::MOEFUSE_ISA
