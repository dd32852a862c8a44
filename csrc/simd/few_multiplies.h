// Products of integers where the instruction that multiplies is the scarce one.
//
// Each way here reaches the same exact sums as `IntegerArithmetic`, with fewer multiplications.
// Each has a few inputs that it cannot take, which a block's header flags.
#pragma once

#include "simd/arithmetic.h"

namespace moefuse::MOEFUSE_ISA {

MOEFUSE_INLINE Ints add_shorts(Ints a, Ints b) {
  return as<Ints>(as<UnsignedShorts>(a) + as<UnsignedShorts>(b));
}

MOEFUSE_INLINE Words add_bytes(Words a, Words b) {
  return as<Words>(as<UnsignedBytes>(a) + as<UnsignedBytes>(b));
}

MOEFUSE_INLINE void store_short(Byte* target, int value) {
  store(target, static_cast<std::int16_t>(value));
}

MOEFUSE_INLINE Words values_of(const Byte* block, int quad) {
  return as<Words>(splat_word(block + sizeof(BlockHeader) + 4 * quad));
}

// Winograd's inner product (1968). Column p of the block's first half pairs with column q of its
// second. With values a and centred digits d,
//
//   (a[p] + d[q] + 128) (a[q] + d[p])
//       = a[p] d[p] + a[q] d[q] + (a[p] + 128) a[q] + (d[q] + 128) d[p]
//
// so one multiplication makes two products. The third term is the token's alone and the fourth the
// row's, and sums start from minus both. `largest_activation` keeps each factor within a byte.
template <class Dequantizer, int quads>
struct PairedBlock {
  static constexpr int columns = 4 * quads, digits = Dequantizer::bits / 4, pairs = quads / 2;
  static constexpr int middle = middle_digit<is_fp4_integer<Dequantizer>>;
  static constexpr int refusal = BlockHeader::pairs_may_saturate;

  Words earlier[digits][pairs][tile_vectors];  // d[p]
  Words later[digits][pairs][tile_vectors];    // d[q] + 128
  Ints starts[digits][tile_vectors];

  template <class Source>
  MOEFUSE_INLINE void set(const Source& source) {
    for (int digit = 0; digit < digits; ++digit) {
      for (int v = 0; v < tile_vectors; ++v) {
        Ints own = {};
        unrolled<pairs>([&](int pair) {
          const auto code = [&](int quad) { return source.at(quad / 4, 4 * digit + quad % 4, v); };
          const Words first = add_bytes(code(pair), Words{} + 0x01010101u * (256 - middle));
          const Words second = code(pairs + pair) + 0x01010101 * (128 - middle);
          earlier[digit][pair][v] = first;
          later[digit][pair][v] = second;
          own = dot_bytes(own, second, as<Ints>(first));
        });
        starts[digit][v] = as<Ints>(-as<UnsignedShorts>(own));
      }
    }
  }

  MOEFUSE_INLINE void multiply(const Byte* block, Ints (&totals)[tile_vectors]) const {
    unrolled<digits>([&](int digit) {
      if (digit) asm volatile("" : "+r"(block));  // or GCC would keep the values, and spill them
      const Ints start = splat_word(block + offsetof(BlockHeader, pairing));
      Ints sums[tile_vectors];
      unrolled<tile_vectors>([&](int v) { sums[v] = add_shorts(start, starts[digit][v]); });
      unrolled<pairs>([&](int pair) {
        const Words first = values_of(block, pair), second = values_of(block, pairs + pair);
        unrolled<tile_vectors>([&](int v) {
          sums[v] = dot_bytes(sums[v], add_bytes(first, later[digit][pair][v]),
                              as<Ints>(add_bytes(second, earlier[digit][pair][v])));
        });
      });
      unrolled<tile_vectors>([&](int v) {
        totals[v] = dot_shorts(digit ? totals[v] : Ints{}, sums[v], splat(0x00010001 << 4 * digit));
      });
    });
  }
};

// Six-bit codes, widened after 32 columns in place of 8. A sum starts from -32 times its values,
// and so ends within 32 times the sum of their magnitudes.
struct SixBitArithmetic : IntegerArithmetic<6> {
  static constexpr int refusal = BlockHeader::sixes_may_wrap;
  static constexpr int most_streaming_tokens = 5;  // six spill their sums
  static constexpr int fewest_dequantized_tokens = 16;

  template <int tokens, int vectors, class Source>
  MOEFUSE_INLINE static void accumulate(const Source& source, const Group& group,
                                        const Block& block, int first) {
    Ints totals[tokens][vectors];
    const auto run = [&](int number) {
      Ints sums[tokens][vectors];
      unrolled<tokens>([&](int t) {
        const Ints start =
            splat_word(block.of(t) + offsetof(BlockHeader, six_centring) + 4 * number);
        unrolled<vectors>([&](int v) { sums[t][v] = start; });
      });
      int step = 2 * number;
      asm("" : "+r"(step));  // or GCC would unroll the loop, and run out of registers
      do {
        unrolled<vectors>([&](int v) { source.start_step(step, first + v); });
        add_step(source, block, step, 0, first, sums);
      } while (++step % 2);
      unrolled<tokens>([&](int t) {
        unrolled<vectors>([&](int v) {
          totals[t][v] = dot_shorts(number ? totals[t][v] : Ints{}, sums[t][v], splat(0x00010001));
        });
      });
    };
    run(0);
    if (block.steps == most_steps) run(1);
    unrolled<tokens>([&](int t) { block.add_exact<false>(t, first, totals[t], group); });
  }
};

// The same for many tokens.
template <int quads>
struct SixBitBlock {
  static constexpr int columns = 4 * quads;
  static constexpr int refusal = BlockHeader::sixes_may_wrap;

  Words codes[quads][tile_vectors];

  template <class Source>
  MOEFUSE_INLINE void set(const Source& source) {
    for (int step = 0; step < quads / 4; ++step) {
      unrolled<tile_vectors>([&](int v) {
        unrolled<4>([&](int quad) { codes[4 * step + quad][v] = source.at(step, quad, v); });
      });
    }
  }

  MOEFUSE_INLINE void multiply(const Byte* block, Ints (&totals)[tile_vectors]) const {
    unrolled<quads / 8>([&](int run) {
      const Ints start = splat_word(block + offsetof(BlockHeader, six_centring) + 4 * run);
      Ints sums[tile_vectors];
      unrolled<tile_vectors>([&](int v) { sums[v] = start; });
      unrolled<8>([&](int turn) {
        const int quad = 8 * run + turn;
        const Ints values = as<Ints>(values_of(block, quad));
        unrolled<tile_vectors>(
            [&](int v) { sums[v] = dot_bytes(sums[v], codes[quad][v], values); });
      });
      unrolled<tile_vectors>([&](int v) {
        totals[v] = dot_shorts(run ? totals[v] : Ints{}, sums[v], splat(0x00010001));
      });
    });
  }
};

// The sums of neighbouring lanes within each half of the vectors, as 16-bit numbers.
template <class Vector>
MOEFUSE_INLINE Vector fold(Vector a, Vector b) {
  return add_shorts(__builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14),
                    __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15));
}

// Sets what only these kernels read of a header, gives the values' sums and returns the flags.
// `Vector` is `Ints`, as a parameter so that other widths never compile this.
template <int columns, bool is_fp4, class Vector>
MOEFUSE_INLINE int describe_for_few_multiplies(Byte* block, int (&sums)[2]) {
  const Byte* values = block + sizeof(BlockHeader);
  Vector halves[2] = {}, totals[2] = {}, magnitudes[2] = {};
  unrolled<2>(
      [&](int half) { __builtin_memcpy(&halves[half], values + half * columns / 2, columns / 2); });
  unrolled<divide_up(columns, 32)>([&](int run) {
    SignedBytes bytes = {};
    __builtin_memcpy(&bytes, values + 32 * run, smaller(columns, 32));
    totals[run] = dot_bytes(Ints{}, Words{} + 0x01010101, as<Ints>(bytes));
    magnitudes[run] = dot_bytes(Ints{}, as<Words>(bytes < 0 ? -bytes : bytes), splat(0x01010101));
  });
  const Vector products = dot_bytes(Ints{}, as<Words>(halves[0]) ^ 0x80808080, halves[1]);
  // A digit adds at most this to each factor, and two products share a sum.
  constexpr int digit = middle_digit<is_fp4>;
  constexpr std::int16_t limit =
      0x7FFF - 2 * digit * (128 + 2 * largest_activation<is_fp4> + digit);
  const Shorts risks =
      (as<Shorts>(products) > limit) | (as<Shorts>(products) < std::int16_t{-limit});

  const Vector first = fold(fold(totals[0], totals[1]), fold(magnitudes[0], magnitudes[1]));
  const Vector second = fold(fold(products, as<Vector>(risks)), Vector{});
  const auto all =
      as<Shorts>(add_shorts(__builtin_shufflevector(first, second, 0, 1, 2, 3, 8, 9, 10, 11),
                            __builtin_shufflevector(first, second, 4, 5, 6, 7, 12, 13, 14, 15)));
  int flags = 0;
  unrolled<2>([&](int half) {
    sums[half] = all[half] + all[2 + half];
    store_short(block + offsetof(BlockHeader, pairing) + 2 * half, -all[8 + half]);
    flags |= (all[10 + half] != 0) * BlockHeader::pairs_may_saturate;
    unrolled<2>([&](int run) {
      const int place = 2 * run + half;
      store_short(block + offsetof(BlockHeader, six_centring) + 2 * place, -32 * all[place]);
      flags |= (32 * all[4 + place] > 0x7FFF) * BlockHeader::sixes_may_wrap;
    });
  });
  return flags;
}

}  // namespace moefuse::MOEFUSE_ISA
