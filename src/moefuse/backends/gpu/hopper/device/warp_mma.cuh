// One warp's share of a K tile, times 8 or 16 tokens. With so few, dequantizing is the bottleneck,
// and scaling each group's sums in place of each weight saves a third of it.
#pragma once

#include "dequantize.cuh"

// `load_input(right, step, tile)` gives the operands of two steps, for the 8 tokens of `tile`.
template <class Format, class Type, int CHUNK_BYTES, int SUMS, class LoadInput>
inline void warp_mma(float (&sums)[SUMS], const Weights& weights, LoadInput load_input) {
  constexpr int TILES = SUMS / 4;
  Dequantizer<Format, Type> dequantizer;
  constexpr bool SCALES = decltype(dequantizer)::LEAVES_SCALES;
  uint32 left[4], right[TILES][4];
  float partial[SUMS] = {};
#pragma unroll
  for (int step = 0; step < Format::STEPS; ++step) {
    dequantizer.read(left, weights, CHUNK_BYTES, step);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      if (step % 2 == 0) load_input(right[tile], step, tile);
      Type::mma((SCALES ? partial : sums) + 4 * tile, left, right[tile] + step % 2 * 2);
    }
    if constexpr (SCALES) {
      if ((step + 1) % Format::GROUP_STEPS) continue;
#pragma unroll
      for (int each = 0; each < SUMS; ++each) {
        sums[each] += partial[each] * (each % 4 < 2 ? dequantizer.scales.x : dequantizer.scales.y);
        partial[each] = 0;
      }
    }
  }
}

// Tokens lie in slabs of 64 columns: a 128-byte row for each, its vectors swizzled by the row.
inline int swizzled(int row, int vector) { return row * 128 + (vector ^ row % 8) * 16; }
