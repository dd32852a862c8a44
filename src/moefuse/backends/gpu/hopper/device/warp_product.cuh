// One warp's share of a piece, times 8 or 16 tokens. With so few, decoding is the bottleneck, and
// scaling each group's sums in place of each weight saves a third of it.
#pragma once

#include "decoding.cuh"

// `load_input(right, step, tile)` gives the operands of two steps, for the 8 tokens of `tile`.
template <class Format, class Type, int CHUNK_BYTES, int SUMS, class LoadInput>
inline void multiply_in_warp(float (&sums)[SUMS], const Weights& weights, LoadInput load_input) {
  constexpr int TILES = SUMS / 4;
  Decoder<Format, Type> decoder;
  constexpr bool SCALES = decltype(decoder)::LEAVES_SCALES;
  uint32 left[4], right[TILES][4];
  float partial[SUMS] = {};
#pragma unroll
  for (int step = 0; step < Format::STEPS; ++step) {
    decoder.read(left, weights, CHUNK_BYTES, step);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      if (step % 2 == 0) load_input(right[tile], step, tile);
      Type::multiply_tiles((SCALES ? partial : sums) + 4 * tile, left, right[tile] + step % 2 * 2);
    }
    if constexpr (SCALES) {
      if ((step + 1) % Format::GROUP_STEPS) continue;
#pragma unroll
      for (int each = 0; each < SUMS; ++each) {
        sums[each] += partial[each] * (each % 4 < 2 ? decoder.scales.x : decoder.scales.y);
        partial[each] = 0;
      }
    }
  }
}

// Tokens lie in slabs of 64 columns: a 128-byte row for each, its vectors swizzled by the row.
inline int swizzled(int row, int vector) { return row * 128 + (vector ^ row % 8) * 16; }
