// What an instruction set provides, and the choice among those in this build.
#pragma once

#include <string_view>

#include "layout.h"
#include "types.h"

namespace moefuse {

// A token's int8 activations are a run of blocks: this header, then the block's values.
struct BlockHeader {
  float scale;                // NaN if the block held a value that is not finite
  std::int32_t negative_sum;  // of the values, to apply a zero point
  std::int16_t centring[2];   // -8 times the sums of columns 0, 1 and of columns 2, 3, modulo 4
};

// Adds the products of one tile with several tokens to `sums`.
struct TileProduct {
  const Layout& layout;
  const Byte* tile;
  const Byte* next_tile;  // only prefetched, so it may be any address
  int block_columns;      // of int8 activations, or 0 for float32 ones
  int tokens;
  const Byte* const* activations;  // of each token
  float (*sums)[tile_rows];        // of each token
};

struct Kernels {
  void (*widen)(const Byte* source, Element type, Index count, float* target);
  void (*narrow)(const float* source, Index count, Byte* target, Element type);
  // Turns `column_alignment` values into one or two blocks.
  void (*quantize)(const float* values, int block_columns, Byte* blocks);
  // In place on `gate`. `up` may be null, and `count` is a multiple of `tile_rows`.
  void (*activate)(const Activation& activation, float* gate, const float* up, Index count);
  void (*multiply)(const TileProduct& product);
};

// Throws std::invalid_argument, with the reason, if this CPU or build cannot run them.
const Kernels& kernels_named(std::string_view name);
const char* fastest_kernels();

// What a call runs on.
struct Processor {
  const Kernels& kernels;
  int threads;  // 1 to max_threads
};

}  // namespace moefuse
