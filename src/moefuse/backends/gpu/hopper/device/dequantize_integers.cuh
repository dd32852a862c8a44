// The dequantizer of int4 and int8.
#pragma once

#include "format.cuh"

// How a code in the low bits of a 16-bit field becomes `code - zero` in one exact multiply-add.
// A field may hold its code 4 bits up, which saves two of the three shifts of an int4 word.
template <class Type>
struct Centring;

// The field is read as the subnormal `code * 2^-133`. The largest factor leaves code / 64.
template <>
struct Centring<BFloat16> {
  static constexpr uint32 EXPONENT = 0, FACTOR = 0x7f007f00, RAISED_FACTOR = 0x7d007d00;
  static constexpr float UNIT = 64;
  static uint32 offset(uint32 zero, bool) { return BFloat16::multiply(zero, 0xff00ff00); }
};

// The field is read as 1024 + code.
template <>
struct Centring<Float16> {
  static constexpr uint32 EXPONENT = 0x64006400, FACTOR = 0x3c003c00, RAISED_FACTOR = 0x2c002c00;
  static constexpr float UNIT = 1;
  static uint32 offset(uint32 zero, bool raised) {
    return raised ? zero << 4 | 0xd400d400 : zero | 0xe400e400;  // -(64 + zero), -(1024 + zero)
  }
};

template <class Format, class Type>
struct IntegerDequantizer {
  using Centre = Centring<Type>;
  static constexpr bool LEAVES_SCALES = true;
  static constexpr float RESULT_UNIT = 1;
  float2 scales;
  uint32 offsets[2];

  template <uint32 MASK>
  static uint32 field(uint32 word) {
    // Given two constants, the compiler would make this two instructions.
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "n"(MASK), "r"(Centre::EXPONENT));
    return word;
  }

  void start_group(const Weights& weights, int group) {
    const uint32 zeros = Format::HAS_ZEROS ? load_half_word(weights.zeros + 2 * group)
                                           : 0x0101 << (Format::BITS - 1);
    offsets[0] = Centre::offset(__byte_perm(zeros, 0, 0x4040), false);
    offsets[1] = Centre::offset(__byte_perm(zeros, 0, 0x4141), Format::BITS == 4);
    scales = load_scales<typename Format::Stored>(weights, group, Centre::UNIT);
  }

  uint32 dequantize(const uint32 (&words)[4], int step, int row, int far) const {
    if constexpr (Format::BITS == 4) {
      const uint32 word = words[step] >> 8 * far;
      return row ? Type::multiply_add(field<0x00f000f0>(word), Centre::RAISED_FACTOR, offsets[1])
                 : Type::multiply_add(field<0x000f000f>(word), Centre::FACTOR, offsets[0]);
    } else {
      const uint32 code =
          __byte_perm(words[2 * row + step], Centre::EXPONENT, far ? 0x5351 : 0x5250);
      return Type::multiply_add(code, Centre::FACTOR, offsets[row]);
    }
  }
};
