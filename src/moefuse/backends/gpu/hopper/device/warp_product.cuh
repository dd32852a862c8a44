// One warp's share of a piece, times 8 or 16 tokens. With so few, decoding is the bottleneck, and
// scaling each group's sums in place of each weight saves a third of it.
#pragma once

#include "decoding.cuh"

// Where this thread's parts of a piece lie.
struct Weights {
  Shared codes, scales, zeros;
};

// `load_input(right, step, tile)` gives the operands of two steps, for the 8 tokens of `tile`.
template <class Format, class Type, int CHUNK_BYTES, int SUMS, class LoadInput>
inline void multiply_in_warp(float (&sums)[SUMS], const Weights& weights, LoadInput load_input) {
  constexpr int TILES = SUMS / 4;
  Decoder<Format, Type> decoder;
  uint4 chunk;
  uint32 left[4], right[TILES][4];
  float partial[SUMS];
#pragma unroll
  for (int step = 0; step < Format::STEPS; ++step) {
    const int group = step / Format::GROUP_STEPS;
    if (Format::GROUPS && step % Format::GROUP_STEPS == 0) {
      decoder.start_group(weights.zeros, group);
#pragma unroll
      for (float& sum : partial) sum = 0;
    }
    if (step % Format::CHUNK_STEPS == 0) {
      chunk = decoder.load_chunk(weights.codes + step / Format::CHUNK_STEPS * CHUNK_BYTES);
    }
    decoder.decode(left, chunk, step % Format::CHUNK_STEPS);
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
      if (step % 2 == 0) load_input(right[tile], step, tile);
      float* into = (Format::GROUPS ? partial : sums) + 4 * tile;
      Type::multiply_tiles(into, left, right[tile] + step % 2 * 2);
    }
    if (Format::GROUPS && (step + 1) % Format::GROUP_STEPS == 0) {
      const float2 scales = decoder.scales(weights.scales, group);
#pragma unroll
      for (int each = 0; each < SUMS; ++each) {
        sums[each] += partial[each] * (each % 4 < 2 ? scales.x : scales.y);
      }
    }
  }
}

// Tokens lie in slabs of 64 columns: a 128-byte row for each, its vectors swizzled by the row.
inline int swizzled(int row, int vector) { return row * 128 + (vector ^ row % 8) * 16; }
