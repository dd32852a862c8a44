// Dequantizers for FP8 and FP4 elements, and for FP4's one-byte scales.
//
// Each gives whatever power of two times the true value is cheapest to make. `unit` undoes that,
// once for each finished sum. None passes through a subnormal float32 that its value does not
// need, since some CPUs take a hundred cycles over those.
#pragma once

#include <type_traits>

#include "simd/dequantizers.h"

namespace moefuse::MOEFUSE_ISA {

// The E4M3 codes in the high bytes, over 256. With its exponent field one bit wider, a code is
// a float16, subnormals included. Weights are checked for NaN before they are packed.
MOEFUSE_INLINE Floats from_e4m3(Halves codes) {
  using SignedHalves [[gnu::vector_size(2 * lanes)]] = std::int16_t;
  const Halves halves = as<Halves>(as<SignedHalves>(codes) >> 1) & 0xBF80;
  return load_float16(reinterpret_cast<const Byte*>(&halves));
}

MOEFUSE_INLINE Floats from_e8m0(Ints codes) {
  return as<Floats>(larger(codes << 23, splat(as<std::int32_t>(0x1p-127f))));
}

struct Fp8Dequantizer {
  static constexpr int bits = 8;
  static constexpr bool has_scales = true;
  static constexpr int middle_code = 0;
  static constexpr float unit = 256;

  MOEFUSE_INLINE static Floats column(const Byte* step, int row, int index, Floats) {
    const auto pairs = load<Halves>(step + (index / 2 * panel_rows + row) * 2);
    return from_e4m3(index % 2 ? pairs : pairs << 8);
  }

  // For AVX2, where a panel is two vectors. Zen 2 has one shifter, which also stores. So both
  // are shifted at once, the second is converted from memory, and half the shifts are products.
  template <class Vector = Ints>
  MOEFUSE_INLINE static void panel_column(const Byte* step, int index, Floats* vectors) {
    const auto pairs = load<Vector>(step + index / 2 * panel_rows * 2);
    const auto shifted =
        index % 2 ? as<Vector>(as<Shorts>(pairs) >> 1) : byte_products(Words{} + 0x00800080, pairs);
    auto halves = as<UnsignedShorts>(shifted) & 0xBF80;
    const auto* const bytes = reinterpret_cast<const Byte*>(&halves);
    vectors[0] = load_float16(bytes);
    asm("" : "+m"(halves));
    vectors[1] = load_float16(bytes + sizeof(Halves));
  }
};

template <Element type>
struct Fp4Dequantizer {
  static constexpr Element scale_type = type;
  static constexpr int bits = 4;
  static constexpr bool has_scales = true;
  static constexpr int middle_code = 0;
  static constexpr float scale_unit = scale_type == Element::fp8 ? 256 : 1;
  static constexpr float unit =
      scale_unit / 2 / (scale_type == Element::fp8 ? 1 << e2m1_excess : 1);

  MOEFUSE_INLINE static Floats column(const Byte* step, int row, int index, Floats) {
    return twice_e2m1(load<Words>(step + (index / 8 * panel_rows + row) * 4), index % 4,
                      index / 4 % 2);
  }
};

// FP4 for int8 activations: codes from 0 to 24, with a fixed zero point.
struct Fp4IntegerDequantizer {
  static constexpr int bits = 4;
  static constexpr bool has_scales = true;
  static constexpr int middle_code = e2m1_offset;

  MOEFUSE_INLINE static Words quad(const Byte* step, int row, int index) {
    return e2m1_bytes(IntegerDequantizer<4>::quad(step, row, index));
  }

  MOEFUSE_INLINE static Floats column(const Byte* step, int row, int index, Floats zeros) {
    return byte_to_floats(as<SignedBytes>(quad(step, row, index / 4)), index % 4) - zeros;
  }

  MOEFUSE_INLINE static float unit(Element scale_type) {
    return (scale_type == Element::fp8 ? Fp4Dequantizer<Element::fp8>::scale_unit : 1) / 2;
  }
};

template <class Dequantizer>
constexpr bool is_fp4_integer = std::is_same_v<Dequantizer, Fp4IntegerDequantizer>;

// The scales of a panel's rows, from a group's header.
template <Element type>
MOEFUSE_INLINE void load_scales(const Byte* header, Floats* scales) {
  if constexpr (is_plain_float(type)) {
    unrolled<panel_rows / lanes>(
        [&](int v) { scales[v] = load_floats(header + v * lanes * float_bytes(type), type); });
  } else if constexpr (type == Element::fp8) {
    std::uint16_t halves[panel_rows];
    for (int row = 0; row < panel_rows; ++row)
      halves[row] = as<std::int8_t>(header[row]) * 128 & 0xBF80;
    unrolled<panel_rows / lanes>([&](int v) {
      scales[v] = load_float16(reinterpret_cast<const Byte*>(halves + v * lanes));
    });
  } else {
    unrolled<panel_rows / lanes>(
        [&](int v) { scales[v] = from_e8m0(load_bytes(header + v * lanes)); });
  }
}

// Calls `body.operator()<type>()` for a type of scale that this dequantizer can meet.
template <class Dequantizer, class Body>
MOEFUSE_INLINE void with_scale_type(Element type, const Body& body) {
  if constexpr (requires { Dequantizer::scale_type; }) {
    body.template operator()<Dequantizer::scale_type>();
  } else if constexpr (is_fp4_integer<Dequantizer>) {
    if (type == Element::fp8) return body.template operator()<Element::fp8>();
    body.template operator()<Element::e8m0>();
  } else {
    with_float_type(type, body);
  }
}

// A unit and the global scales apply to finished sums, and so the bias comes last.
inline void multiply_in_units(const GemmTile& product, float unit,
                              void (*multiply)(const GemmTile&)) {
  GemmTile unbiased = product;
  unbiased.bias = nullptr;
  multiply(unbiased);
  const Layout& layout = product.layout;
  for (int token = 0; token < product.tokens; ++token) {
    for (int row = 0; row < tile_rows; row += lanes) {
      Floats sums = load<Floats>(product.sums[token] + row) * unit;
      if (layout.format.has_global_scale) {
        const Byte* panel = product.tile + row / panel_rows * layout.stream_bytes;
        sums *= load<Floats>(panel + layout.panel_bytes + row % panel_rows * sizeof(float));
      }
      if (product.bias) sums += load<Floats>(product.bias + row);
      store(product.sums[token] + row, sums);
    }
  }
}

}  // namespace moefuse::MOEFUSE_ISA
