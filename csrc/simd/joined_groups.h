// MXFP4 in blocks of 64 columns, for AMX, where a block costs the same however short it is.
//
// Scales are powers of two, and twice an E2M1 value is at most 12. So where two neighbouring
// groups' scales are within a factor of 8, the larger one's codes can be shifted left and still fit
// a signed byte. The pair then has one scale and one exact sum. Its activations always share their
// scale.
#pragma once

#include "simd/gemm.h"

namespace moefuse::MOEFUSE_ISA {

struct GroupPair {
  using Arithmetic = PlainArithmetic<Fp4IntegerDequantizer>;
  static constexpr int columns = 32, steps = columns / step_columns, largest_shift = 3;
  static constexpr int block_bytes = sizeof(BlockHeader) + columns;

  const Byte* codes[2];
  Group groups[2];  // if they are joined, both have the smaller scales
  Ints shifts[2][tile_vectors];
  bool is_joined;  // in all rows of the tile, or else in none

  MOEFUSE_INLINE void read(const Layout& layout, Walk& walk) {
    Ints exponents[2][tile_vectors], excess = {};
    unrolled<2>([&](int half) {
      const Byte* header = walk.next().begin;
      codes[half] = header + layout.header_bytes;
      unrolled<tile_vectors>([&](int v) {
        exponents[half][v] = load_bytes(header + panel_of(v) * layout.stream_bytes + row_of(v));
      });
    });
    unrolled<tile_vectors>([&](int v) {
      const Ints least = smaller(exponents[0][v], exponents[1][v]);
      unrolled<2>([&](int half) { excess |= shifts[half][v] = exponents[half][v] - least; });
    });
    is_joined = !is_any(excess & ~largest_shift);
    unrolled<2 * tile_vectors>([&](int each) {
      const int half = each / tile_vectors, v = each % tile_vectors;
      if (!is_joined) [[unlikely]]
        shifts[half][v] = Ints{};
      groups[half].scales[v] = from_e8m0(exponents[half][v] - shifts[half][v]);
    });
  }
};

// A few tokens on the vector instructions, with the bits that they get on AMX.
template <int tokens>
[[gnu::noinline, gnu::flatten]] void multiply_group_pairs(const GemmTile& given) {
  using Arithmetic = GroupPair::Arithmetic;
  constexpr int vectors = 4;
  const Layout layout = given.layout;
  const GemmTile product = given;
  start_sums(product);
  Walk walk(layout, product, GroupPair::columns), prefetcher = walk;
  for (Index lead = 0; lead < prefetch_distance;) lead += prefetcher.next().bytes;
  for (Index run = 0; run < layout.padded_columns / column_alignment; ++run) {
    GroupPair pair;
    pair.read(layout, walk);
    const Stretch ahead[] = {prefetcher.next(), prefetcher.next()};
    for (int first = 0; first < tile_vectors; first += vectors) {
      Ints totals[2][tokens][vectors] = {};
      const auto block = [&](int half) {
        return Block{GroupPair::steps, product.activations,
                     (2 * run + half) * GroupPair::block_bytes, product.sums};
      };
      unrolled<2>([&](int half) {
        const PackedBlock<Arithmetic, Fp4IntegerDequantizer> packed{pair.codes[half],
                                                                    pair.groups[half], ahead[half]};
        Arithmetic::multiply(packed, block(half), first, totals[half]);
      });
      unrolled<tokens>([&](int t) {
        if (pair.is_joined) [[likely]] {
          unrolled<vectors>([&](int v) {
            totals[1][t][v] = (totals[0][t][v] << pair.shifts[0][first + v]) +
                              (totals[1][t][v] << pair.shifts[1][first + v]);
          });
        } else {
          block(0).template add_exact<false>(t, first, totals[0][t], pair.groups[0]);
        }
        block(1).template add_exact<false>(t, first, totals[1][t], pair.groups[1]);
      });
    }
    for (const Stretch& each : ahead) each.prefetch_rest(GroupPair::columns * layout.column_bytes);
  }
}

}  // namespace moefuse::MOEFUSE_ISA
