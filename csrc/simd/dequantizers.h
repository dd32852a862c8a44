// One dequantizer for each element type. It reads a step, which is 16 columns of one panel, for
// the `lanes` rows that start at `row`:
//
//   column(step, row, index, zeros)  one column as floats, less the zero points and not yet scaled
//   quad(step, row, index)           four columns as a byte each; only for int8 activations
#pragma once

#include "simd/convert.h"

namespace moefuse::MOEFUSE_ISA {

constexpr int step_columns = 16;

template <int element_bits>
struct IntegerDequantizer {
  static constexpr int bits = element_bits;
  static constexpr bool has_scales = true;
  static constexpr int middle_code = 1 << (bits - 1);
  static constexpr std::uint32_t mask = (1 << bits) - 1;

  MOEFUSE_INLINE static Words quad(const Byte* step, int row, int index) {
    return shifted_word(step, row, index, 0) & mask * 0x01010101;
  }

  MOEFUSE_INLINE static Floats column(const Byte* step, int row, int index, Floats zeros) {
    return to_floats(as<Ints>(shifted_word(step, row, index / 4, index % 4) & mask)) - zeros;
  }

 private:
  MOEFUSE_INLINE static Words shifted_word(const Byte* step, int row, int quad, int column) {
    const int line = quad * bits / 8, shift = quad * bits % 8 + 8 * column;
    return load<Words>(step + (line * panel_rows + row) * 4) >> shift;
  }
};

struct Int6Dequantizer {
  static constexpr int bits = 6;
  static constexpr bool has_scales = true;
  static constexpr int middle_code = 32;

  MOEFUSE_INLINE static Words quad(const Byte* step, int row, int index) {
    const auto line = [&](int number) {
      return load<Words>(step + (number * panel_rows + row) * 4);
    };
    if (index < 3) return line(index) & 0x3F3F3F3F;
    Words last = {};
    unrolled<3>([&](int number) { last = (last | (line(number) & 0xC0C0C0C0)) >> 2; });
    return last;
  }

  MOEFUSE_INLINE static Floats column(const Byte* step, int row, int index, Floats zeros) {
    return to_floats(as<Ints>(quad(step, row, index / 4) >> 8 * (index % 4) & 0xFF)) - zeros;
  }
};

template <Element type>
struct FloatDequantizer {
  static constexpr int bits = bits_of(type);
  static constexpr bool has_scales = false;
  static constexpr int middle_code = 0;

  MOEFUSE_INLINE static Floats column(const Byte* step, int row, int index, Floats) {
    return load_floats(step + (index * panel_rows + row) * (bits / 8), type);
  }
};

}  // namespace moefuse::MOEFUSE_ISA
