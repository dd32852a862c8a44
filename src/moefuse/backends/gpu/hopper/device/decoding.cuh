// From packed weights (see layout.py) to the left operand of a tensor-core product.
#pragma once

#include "numbers.cuh"

// `Stored` is the type of the scales, or of the elements where there are none.
template <int BITS_, int GROUPS_, class Stored_, bool HAS_ZEROS_>
struct Format {
  using Stored = Stored_;
  static constexpr int BITS = BITS_;
  static constexpr int GROUPS = GROUPS_;  // in a block; 0 for float elements
  static constexpr bool HAS_ZEROS = HAS_ZEROS_;

  // Kernels advance by one *piece* of a strip: a block, or half of one for 16-bit elements.
  static constexpr int DEPTH = BITS == 16 ? 64 : 128;
  static constexpr int STEPS = DEPTH / 16;       // tensor-core products in a piece
  static constexpr int CHUNK_STEPS = 16 / BITS;  // of which one 16-byte load feeds this many
  static constexpr int GROUP_STEPS = STEPS / larger(GROUPS, 1);
  static constexpr int CODE_BYTES = 64 * DEPTH * BITS / 8;
  static constexpr int SCALE_SIZE = sizeof(Stored), SCALE_BYTES = 64 * GROUPS * SCALE_SIZE;
  static constexpr int ZERO_BYTES = 64 * GROUPS * HAS_ZEROS;
  static constexpr int PIECE_BYTES = CODE_BYTES + SCALE_BYTES + ZERO_BYTES;
};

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

// Decodes a thread's two rows, a group at a time, into `Type`.
template <class Format, class Type>
class Decoder {
  using Stored = typename Format::Stored;
  using Centre = Centring<Type>;
  uint32 offsets_[2];

  template <uint32 MASK>
  static uint32 field(uint32 word) {
    // Given two constants, the compiler would make this two instructions.
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "n"(MASK), "r"(Centre::EXPONENT));
    return word;
  }

 public:
  // A thread's part of a chunk. `at` is 16 bytes a lane into its warp's 512.
  static uint4 load_chunk(Shared at) {
    if constexpr (Format::BITS < 16) return load_vector(at);
    uint32 matrices[4];
    load_matrices(matrices, at);
    return {matrices[0], matrices[2], matrices[1], matrices[3]};
  }

  // `zeros` holds the groups of the thread's pair of rows.
  void start_group(Shared zeros, int group) {
    const uint32 both =
        Format::HAS_ZEROS ? load_half_word(zeros + 2 * group) : 0x0101 << (Format::BITS - 1);
    offsets_[0] = Centre::offset(__byte_perm(both, 0, 0x4040), false);
    offsets_[1] = Centre::offset(__byte_perm(both, 0, 0x4141), Format::BITS == 4);
  }

  // What each row's decoded values must be multiplied by.
  static float2 scales(Shared at, int group) {
    float2 stored;
    if constexpr (sizeof(Stored) == 4) {
      stored.x = __uint_as_float(load_word(at + 8 * group));
      stored.y = __uint_as_float(load_word(at + 8 * group + 4));
    } else {
      stored = Stored::widen(load_word(at + 4 * group));
    }
    return {stored.x * Centre::UNIT, stored.y * Centre::UNIT};
  }

  // The operand of step `step` within `chunk`, unscaled. Even words belong to the first row.
  void decode(uint32 (&operand)[4], const uint4& chunk, int step) const {
    const uint32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int row = index % 2, far = index / 2;
      if constexpr (Format::BITS == 4) {
        const uint32 word = words[step] >> 8 * far;
        operand[index] =
            row ? Type::multiply_add(field<0x00f000f0>(word), Centre::RAISED_FACTOR, offsets_[1])
                : Type::multiply_add(field<0x000f000f>(word), Centre::FACTOR, offsets_[0]);
      } else if constexpr (Format::BITS == 8) {
        const uint32 code =
            __byte_perm(words[2 * step + far], Centre::EXPONENT, row ? 0x5351 : 0x5250);
        operand[index] = Type::multiply_add(code, Centre::FACTOR, offsets_[row]);
      } else if constexpr (same_type<Stored, Type>) {
        operand[index] = words[index];
      } else {
        const float2 values = Stored::widen(words[index]);
        operand[index] = Type::pair(values.x, values.y);
      }
    }
  }
};
