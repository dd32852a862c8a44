// The sizes of packed weights (see layout.py), and where a thread's parts of them lie.
#pragma once

#include "numbers.cuh"

enum class Element { int4, int8, fp4, fp8, float16 };  // the last: either 16-bit type

// The one-byte scales of fp4.
struct E4M3 {
  uint8 bits;
};
struct E8M0 {
  uint8 bits;
};

// `Stored` is the type of the scales, or of the elements where there are none.
template <Element ELEMENT_, int GROUPS_, class Stored_, bool HAS_ZEROS_, bool HAS_ROW_SCALES_>
struct Format {
  using Stored = Stored_;
  static constexpr Element ELEMENT = ELEMENT_;
  static constexpr int BITS = ELEMENT == Element::float16                           ? 16
                              : ELEMENT == Element::int4 || ELEMENT == Element::fp4 ? 4
                                                                                    : 8;
  static constexpr int GROUPS = GROUPS_;  // in a block; 0 for 16-bit elements
  static constexpr bool HAS_ZEROS = HAS_ZEROS_, HAS_ROW_SCALES = HAS_ROW_SCALES_;

  // A mainloop advances by one K tile: a block, or half of one for 16-bit elements.
  static constexpr int TILE_K = BITS == 16 ? 64 : 128;
  static constexpr int STEPS = TILE_K / 16;      // k16 MMAs in a K tile
  static constexpr int CHUNK_STEPS = 16 / BITS;  // of which one 16-byte load feeds this many
  static constexpr int GROUP_STEPS = STEPS / larger(GROUPS, 1);
  static constexpr int CODE_BYTES = 64 * TILE_K * BITS / 8;
  static constexpr int SCALE_SIZE = sizeof(Stored), SCALE_BYTES = 64 * GROUPS * SCALE_SIZE;
  static constexpr int ZERO_BYTES = 64 * GROUPS * HAS_ZEROS;
  static constexpr int K_TILE_BYTES = CODE_BYTES + SCALE_BYTES + ZERO_BYTES;
};

struct Weights {
  Shared codes, scales, zeros;
};

// In a warpgroup that has this K tile of one M tile.
template <class Format>
inline Weights weights_of_thread(Shared k_tile) {
  const int thread = threadIdx.x % 128, groups = thread / 4 * 2 * Format::GROUPS;
  return {k_tile + thread * 16, k_tile + Format::CODE_BYTES + groups * Format::SCALE_SIZE,
          k_tile + Format::CODE_BYTES + Format::SCALE_BYTES + groups};
}

// The float scales of one group, for the thread's two rows.
template <class Stored>
inline float2 load_scales(const Weights& weights, int group, float factor) {
  float2 stored;
  if constexpr (sizeof(Stored) == 4) {
    stored.x = __uint_as_float(load_word(weights.scales + 8 * group));
    stored.y = __uint_as_float(load_word(weights.scales + 8 * group + 4));
  } else {
    stored = Stored::widen(load_word(weights.scales + 4 * group));
  }
  return {stored.x * factor, stored.y * factor};
}
