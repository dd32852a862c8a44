// Dequantizers of float elements. A small float becomes a 16-bit one by moving its sign to the top
// and the rest to the low end of the exponent: its value times a power of two, subnormals too.
#pragma once

#include "format.cuh"

template <class Format, class Type>
struct HalfDequantizer {
  static constexpr bool LEAVES_SCALES = false;
  static constexpr float RESULT_UNIT = 1;

  void start_group(const Weights&, int) {}
  uint32 dequantize(const uint32 (&words)[4], int, int row, int far) const {
    using Stored = typename Format::Stored;
    const uint32 word = words[2 * row + far];
    if constexpr (same_type<Stored, Type>) return word;
    const float2 values = Stored::widen(word);
    return Type::pair(values.x, values.y);
  }
};

// Two bytes of a word, which `SELECTOR` picks and sign-extends. As bfloat16 they are 2^120 times
// too small, and as float16 2^8 times.
template <class Type, int SELECTOR>
inline uint32 move_e4m3(uint32 word) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(SELECTOR));
  return same_type<Type, BFloat16> ? word << 4 & 0x87f087f0 : word << 7 & 0xbf80bf80;
}

template <class Format, class Type>
struct Fp8Dequantizer {
  static constexpr bool LEAVES_SCALES = true, BRAIN = same_type<Type, BFloat16>;
  static constexpr float RESULT_UNIT = 1;
  float2 scales;

  // float16 leaves its 2^8 to the scales, which lifts the usual ones clear of its subnormals.
  void start_group(const Weights& weights, int group) {
    scales = load_scales<typename Format::Stored>(weights, group, BRAIN ? 1 : 256);
  }
  uint32 dequantize(const uint32 (&words)[4], int step, int row, int far) const {
    const uint32 word = words[2 * row + step];
    const uint32 moved = far ? move_e4m3<Type, 0xb391>(word) : move_e4m3<Type, 0xa280>(word);
    return BRAIN ? Type::multiply(moved, 0x7b807b80) : moved;  // 2^120
  }
};

// Groups are so short that this one scales the weights itself. A code times a scale is exact.
template <class Format, class Type>
struct Fp4Dequantizer {
  static constexpr bool LEAVES_SCALES = false, BRAIN = same_type<Type, BFloat16>;
  // As bfloat16, moved codes are 2^126 times too small. The scales make up 2^100 and the sums the
  // rest, which saves a multiplication for each pair of weights.
  static constexpr float RESULT_UNIT = BRAIN ? 1 << 26 : 1;
  uint32 stored, scales[2];

  void start_group(const Weights& weights, int group) {
    if (group % 2 == 0) stored = load_word(weights.scales + 2 * group);
    uint32 both;
    if constexpr (same_type<typename Format::Stored, E4M3>) {
      both = group % 2 ? move_e4m3<Type, 0xb3a2>(stored) : move_e4m3<Type, 0x9180>(stored);
      both = Type::multiply(both, BRAIN ? 0x7b807b80 : 0x5c005c00);  // 2^120, 2^8
    } else {
      both = __byte_perm(stored, 0, group % 2 ? 0x4342 : 0x4140) << 7;
      if (!BRAIN) both = Type::pair(BFloat16::widen(both).x, BFloat16::widen(both).y);
    }
    if (BRAIN) both = Type::multiply(both, 0x71807180);  // 2^100
    scales[0] = __byte_perm(both, 0, 0x1010), scales[1] = __byte_perm(both, 0, 0x3232);
  }

  uint32 dequantize(const uint32 (&words)[4], int step, int row, int far) const {
    const uint32 word = words[step] >> 8 * far;
    uint32 moved;
    if constexpr (BRAIN) {  // one multiplication makes both shifts
      moved = (word & 0x000f000f << 4 * row) * (0x1040 >> 4 * row) & 0x81c081c0;
    } else {
      moved = (word & 0x00070007 << 4 * row) * (0x200 >> 4 * row) +
              (word & 0x00080008 << 4 * row) * (0x1000 >> 4 * row);
      moved = Type::multiply(moved, 0x74007400);  // 2^14
    }
    return Type::multiply(moved, scales[row]);
  }
};
