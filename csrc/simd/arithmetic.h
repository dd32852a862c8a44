// The two inner loops: one block of columns, for as many rows and tokens as the registers hold.
//
// Each has a `Weights` type, the vector that it multiplies by, of which a step has `step_vectors`
// for each vector of rows. `dequantize` makes one from packed bytes. `accumulate` gets them from a
// source, which either dequantizes as it goes or has done so beforehand.
#pragma once

#include "simd/small_floats.h"

namespace moefuse::MOEFUSE_ISA {

constexpr int tile_vectors = tile_rows / lanes;

MOEFUSE_INLINE int panel_of(int vector) { return vector / (panel_rows / lanes); }
MOEFUSE_INLINE int row_of(int vector) { return vector % (panel_rows / lanes) * lanes; }

// A tile's scales and zero points for one group.
struct Group {
  Floats scales[tile_vectors];
  Floats zeros[tile_vectors];  // less the arithmetic's `centre`
};

// One block of columns, from some token onwards.
struct Block {
  int steps;
  const Byte* const* activations;
  Index offset;  // of the block in each token's activations
  float (*sums)[tile_rows];

  MOEFUSE_INLINE const Byte* of(int token) const { return activations[token] + offset; }

  MOEFUSE_INLINE int flags(int token) const {
    return load<std::int32_t>(of(token) + offsetof(BlockHeader, flags));
  }

  MOEFUSE_INLINE void add(int token, int vector, Floats values, Floats scales) const {
    float* sum = sums[token] + vector * lanes;
    store(sum, multiply_add(values, scales, load<Floats>(sum)));
  }

  // Integer sums of a token. They and the zero points' terms are below 2^24, so exact as floats.
  template <bool has_zeros, int vectors>
  MOEFUSE_INLINE void add_exact(int token, int first, const Ints (&totals)[vectors],
                                const Group& group) const {
    const float scale = load<float>(of(token) + offsetof(BlockHeader, scale));
    const Floats sum = splat(load<float>(of(token) + offsetof(BlockHeader, negative_sum)));
    unrolled<vectors>([&](int v) {
      Floats exact = to_floats(totals[v]);
      if (has_zeros) exact = multiply_add(group.zeros[first + v], sum, exact);
      add(token, first + v, exact, group.scales[first + v] * scale);
    });
  }
};

// A block must not cross a group. Its sums are divided by 2^`excess` before they meet their scales.
template <int columns_of_block = 32, int excess = 0>
struct FloatArithmetic {
  using Weights = Floats;
  static constexpr bool has_fewer_multiplies = false;
  static constexpr int widest_bits = 32;
  static constexpr int centre = 0;
  static constexpr int most_streaming_tokens = 2;  // more are bound by arithmetic either way
  static constexpr int fewest_dequantized_tokens = most_streaming_tokens + 1;
  static constexpr int step_vectors = step_columns;
  static constexpr int most_steps = columns_of_block / step_columns;

  MOEFUSE_INLINE static int block_columns(const GemmTile&) { return most_steps * step_columns; }
  MOEFUSE_INLINE static int block_bytes(int columns) { return columns * sizeof(float); }

  template <class Dequantizer>
  MOEFUSE_INLINE static Weights dequantize(const Byte* step, int row, int index, Floats zeros) {
    return Dequantizer::column(step, row, index, zeros);
  }

  template <int tokens, int vectors, class Source>
  MOEFUSE_INLINE static void accumulate(const Source& source, const Group& group,
                                        const Block& block, int first) {
    Floats sums[tokens][vectors];  // given an initializer, GCC clears them in memory
    const Byte* values[tokens];
    unrolled<tokens>([&](int t) {
      values[t] = block.of(t);
      unrolled<vectors>([&](int v) { sums[t][v] = Floats{}; });
    });
#pragma GCC unroll 1
    for (int step = 0; step < most_steps; ++step) {
      unrolled<vectors>([&](int v) { source.start_step(step, first + v); });
      unrolled<step_columns>([&](int column) {
        Floats weights[vectors];
        source.fill(step, column, first, weights);
        unrolled<tokens>([&](int t) {
          const Floats x = splat(load<float>(values[t] + (step * step_columns + column) * 4));
          unrolled<vectors>([&](int v) { sums[t][v] = multiply_add(weights[v], x, sums[t][v]); });
        });
      });
    }
    unrolled<tokens>([&](int t) {
      unrolled<vectors>([&](int v) {
        if constexpr (excess) sums[t][v] *= 1.0f / (1 << excess);
        block.add(t, first + v, sums[t][v], group.scales[first + v]);
      });
    });
  }
};

// The middle of a 4-bit digit's codes, and the largest activation that still fits a byte with any
// centred digit added to it.
template <bool is_fp4>
constexpr int middle_digit = is_fp4 ? e2m1_offset : 8;
template <bool is_fp4>
constexpr int largest_activation = is_fp4 ? 115 : 120;

// A block's sum of (code - zero) * value is exact, and is scaled once.
//
// Where sums are 16 bits wide, codes are taken a 4-bit digit at a time, and a sum starts from -8
// times the values that it will meet. It may wrap on the way, but ends as at most 32 products of
// (digit - 8) and a value, which is within 32 * 8 * 120 < 2^15. Six-bit codes stay whole, and their
// sums are widened after four products, which are within 4 * 63 * 120.
//
// FP4's sums start from -12 times their values at any width, which applies its zero point. With at
// most 32 columns in a block, one of 16 bits ends within 16 * 12 * 115.
template <int bits, bool is_fp4 = false>
struct IntegerArithmetic {
  using Weights = Words;
  static constexpr bool has_fewer_multiplies = saves_multiplies;
  static constexpr int widest_bits = 8;
  static constexpr bool widens_pairs = has_narrow_sums && bits == 6;
  static constexpr int most_streaming_tokens = streaming_tokens;
  // Winograd's set-up for two digits costs more than a second pass over int8.
  static constexpr int fewest_dequantized_tokens =
      (saves_multiplies && bits == 8 ? 2 : 1) * streaming_tokens + 1;
  static constexpr bool sums_digits = has_narrow_sums && !widens_pairs;
  static constexpr int digits = sums_digits ? bits / 4 : 1;
  // Flipping a byte's top bit and reading it as signed takes 128 from it.
  static constexpr std::uint32_t flip = has_signed_codes && bits == 8 ? 0x80 : 0;
  static constexpr int centre = is_fp4         ? e2m1_offset
                                : !sums_digits ? flip
                                : digits == 1  ? 0x8
                                               : 0x88;
  static constexpr int quads = step_columns / 4;
  static constexpr int step_vectors = digits * quads;
  static constexpr int most_steps = column_alignment / step_columns;

  MOEFUSE_INLINE static int block_columns(const GemmTile& product) { return product.block_columns; }
  MOEFUSE_INLINE static int block_bytes(int columns) { return sizeof(BlockHeader) + columns; }

  template <class Dequantizer>
  MOEFUSE_INLINE static Weights dequantize(const Byte* step, int row, int index, Floats) {
    const Words codes = Dequantizer::quad(step, row, index % quads);
    return digits == 1 ? codes ^ flip * 0x01010101 : codes >> (index / quads * 4) & 0x0F0F0F0F;
  }

  template <int tokens, int vectors, class Source>
  MOEFUSE_INLINE static void accumulate(const Source& source, const Group& group,
                                        const Block& block, int first) {
    Ints totals[tokens][vectors] = {};
    multiply(source, block, first, totals);
    unrolled<tokens>([&](int t) { block.add_exact<!is_fp4>(t, first, totals[t], group); });
  }

  // `totals` start as zeros.
  template <int tokens, int vectors, class Source>
  MOEFUSE_INLINE static void multiply(const Source& source, const Block& block, int first,
                                      Ints (&totals)[tokens][vectors]) {
    unrolled<digits>([&](int digit) {
      Ints sums[tokens][vectors];
      unrolled<tokens>([&](int t) {
        const Ints start = sums_digits || is_fp4
                               ? splat_word(block.of(t) + offsetof(BlockHeader, centring))
                               : Ints{};
        unrolled<vectors>([&](int v) { sums[t][v] = start; });
      });
      int step = 0;
      do {
        if (digit == 0) unrolled<vectors>([&](int v) { source.start_step(step, first + v); });
        if constexpr (widens_pairs) {
          unrolled<vectors * quads / 2>([&](int turn) {
            const int v = turn / (quads / 2), quad = turn % (quads / 2) * 2;
            const Words even = source.at(step, quad, first + v),
                        odd = source.at(step, quad + 1, first + v);
            unrolled<tokens>([&](int t) {
              const Ints pair = dot_bytes(dot_bytes(Ints{}, even, values(block, t, step, quad)),
                                          odd, values(block, t, step, quad + 1));
              sums[t][v] = dot_shorts(sums[t][v], pair, splat(0x00010001));
            });
          });
        } else {
          add_step(source, block, step, digit, first, sums);
        }
      } while (++step < block.steps);
      const Ints place = splat(0x00010001 << 4 * digit);
      unrolled<tokens>([&](int t) {
        unrolled<vectors>([&](int v) {
          totals[t][v] = sums_digits ? dot_shorts(totals[t][v], sums[t][v], place) : sums[t][v];
        });
      });
    });
  }

 protected:
  MOEFUSE_INLINE static Ints values(const Block& block, int token, int step, int quad) {
    return splat_word(block.of(token) + sizeof(BlockHeader) + step * step_columns + quad * 4);
  }

  template <int tokens, int vectors, class Source>
  MOEFUSE_INLINE static void add_step(const Source& source, const Block& block, int step, int digit,
                                      int first, Ints (&sums)[tokens][vectors]) {
    unrolled<quads>([&](int quad) {
      Words codes[vectors];
      source.fill(step, digit * quads + quad, first, codes);
      unrolled<tokens>([&](int t) {
        const Ints x = values(block, t, step, quad);
        unrolled<vectors>([&](int v) { sums[t][v] = dot_bytes(sums[t][v], codes[v], x); });
      });
    });
  }
};

template <class Dequantizer>
using PlainArithmetic = IntegerArithmetic<Dequantizer::bits, is_fp4_integer<Dequantizer>>;

}  // namespace moefuse::MOEFUSE_ISA
