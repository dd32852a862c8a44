// From packed weights to the A operand of an MMA.
//
// Each element's dequantizer has one interface. `start_group` reads a group's scales. `dequantize`
// gives one register: two neighbouring columns of the thread's first or second row, in the near or
// the far half of a k16 step. With LEAVES_SCALES the caller applies `scales`, to the operands or to
// their sums. The finished sums are to be multiplied by RESULT_UNIT.
#pragma once

#include "dequantize_floats.cuh"
#include "dequantize_integers.cuh"

template <class Format, class Type>
inline auto dequantizer_for() {
  if constexpr (Format::ELEMENT == Element::float16) {
    return HalfDequantizer<Format, Type>{};
  } else if constexpr (Format::ELEMENT == Element::fp8) {
    return Fp8Dequantizer<Format, Type>{};
  } else if constexpr (Format::ELEMENT == Element::fp4) {
    return Fp4Dequantizer<Format, Type>{};
  } else {
    return IntegerDequantizer<Format, Type>{};
  }
}

// Reads a K tile step by step, in an unrolled loop.
template <class Format, class Type>
struct Dequantizer : decltype(dequantizer_for<Format, Type>()) {
  uint32 words[4];

  void read(uint32 (&operand)[4], const Weights& weights, int chunk_bytes, int step) {
    if (step % Format::CHUNK_STEPS == 0) {
      const Shared at = weights.codes + step / Format::CHUNK_STEPS * chunk_bytes;
      if constexpr (Format::BITS >= 8) {
        ldmatrix(words, at);
      } else {
        const uint4 chunk = load_vector(at);
        words[0] = chunk.x, words[1] = chunk.y, words[2] = chunk.z, words[3] = chunk.w;
      }
    }
    if (step % Format::GROUP_STEPS == 0) this->start_group(weights, step / Format::GROUP_STEPS);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      operand[index] = this->dequantize(words, step % Format::CHUNK_STEPS, index % 2, index / 2);
    }
  }
};
