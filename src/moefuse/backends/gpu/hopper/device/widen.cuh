// From 4-bit weights to the A operand of an 8-bit MMA. No value is rounded.
//
// A word of codes is one k16 step: its low nibbles are the thread's first row, and its high ones
// the second. Each widener is made for one group of a K tile. `widen` gives both rows' operands for
// a word, and the group's sums are to be multiplied by `scales` and by RESULT_UNIT.
#pragma once

#include "format.cuh"
#include "quantize.cuh"

constexpr uint32 LOW_NIBBLES = 0x0f0f0f0f, BYTE_SIGNS = 0x80808080;

template <class Format, class Quantized>
struct Int4Widener {
  static constexpr bool TO_FLOATS = same_type<Quantized, Fp8>;
  using Operand = Quantized;
  static constexpr int GROUPS = Format::GROUPS;
  static constexpr float RESULT_UNIT = TO_FLOATS ? 512 : Format::HAS_ZEROS ? 1 : 1.f / 16;
  float2 scales;
  uint32 zeros[2];  // in every byte

  Int4Widener(const Weights& weights, int group) {
    const uint32 both = Format::HAS_ZEROS ? load_half_word(weights.zeros + 2 * group) : 0x0808;
    zeros[0] = __byte_perm(both, 0, 0x0000), zeros[1] = __byte_perm(both, 0, 0x1111);
    scales = load_scales<typename Format::Stored>(weights, group, 1);
  }

  void widen(uint32* operands, uint32 word, int) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32 codes = word >> 4 * row & LOW_NIBBLES;
      if constexpr (TO_FLOATS) {  // as E4M3, a byte n below 16 is n / 512
        operands[row] =
            __vabsdiffu4(codes, zeros[row]) | (zeros[row] + ~BYTE_SIGNS - codes & BYTE_SIGNS);
      } else if constexpr (Format::HAS_ZEROS) {  // the sign bits keep borrows within their bytes
        operands[row] = BYTE_SIGNS - zeros[row] + codes ^ BYTE_SIGNS;
      } else {
        operands[row] = (row ? word : word << 4) & ~LOW_NIBBLES ^ BYTE_SIGNS;
      }
    }
  }
};

// Scales are powers of two, so a K tile's four fold into the codes: E5M2 has room for 26 octaves
// below a row's largest. A scale that lies even lower, under float32's precision, is taken as that.
template <class Format>
struct Mxfp4Widener {
  using Operand = E5M2;
  static constexpr int GROUPS = 1, OCTAVES = 26;
  static constexpr float RESULT_UNIT = 0x1p-13f;
  float2 scales;
  uint32 octaves_below[4];  // for each k32 step, a half-word for each row

  Mxfp4Widener(const Weights& weights, int) {
    const uint2 stored = load_two_words(weights.scales);
    uint32 exponents[4];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      exponents[step] = __byte_perm(step < 2 ? stored.x : stored.y, 0, step % 2 ? 0x4342 : 0x4140);
    }
    const uint32 largest =
        __vmaxu2(__vmaxu2(exponents[0], exponents[1]), __vmaxu2(exponents[2], exponents[3]));
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      octaves_below[step] = __vminu2(largest - exponents[step], OCTAVES * 0x00010001);
    }
    scales = BFloat16::widen(largest << 7);
  }

  // A code's magnitude picks a byte from a table of eight, which starts as 2^13 times their values.
  void widen(uint32* operands, uint32 word, int step) const {
    const uint32 magnitudes = word & 0x77777777;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32 below = row ? octaves_below[step] >> 16 : octaves_below[step] & 0xffff;
      const uint32 low = 0x72706c00 - below * 0x04040400, high = 0x7a787674 - below * 0x04040404;
      const uint32 bytes =
          pick_bytes(pick_bytes(low, high, magnitudes), pick_bytes(low, high, magnitudes >> 16),
                     row ? 0x7531 : 0x6420);
      operands[row] = bytes | ((row ? word : word << 4) & BYTE_SIGNS);
    }
  }
};

template <class Format, class Quantized>
using Widener = Conditional<Format::ELEMENT == Element::fp4, Mxfp4Widener<Format>,
                            Int4Widener<Format, Quantized>>;

// The operands of one k32 step, from the thread's two chunks of a K tile.
template <class Widener>
inline void widen_step(const Widener& widener, uint32 (&operands)[4], const uint4 (&chunks)[2],
                       int step) {
  const uint4 chunk = chunks[step / 2];
  widener.widen(operands, step % 2 ? chunk.z : chunk.x, step);
  widener.widen(operands + 2, step % 2 ? chunk.w : chunk.y, step);
}
