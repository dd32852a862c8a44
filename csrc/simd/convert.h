// Between float32 and the other forms of activations.
#pragma once

#include MOEFUSE_ISA_HEADER
#include "kernels.h"

namespace moefuse::MOEFUSE_ISA {

// Adding this rounds a float to an integer, which lands in the low bits of the sum.
constexpr float rounding_shift = 0x1.8p23f;

MOEFUSE_INLINE int float_bytes(Element type) { return type == Element::float32 ? 4 : 2; }

// Calls `body.operator()<type>()`, so that its loops need not test the type.
template <class Body>
MOEFUSE_INLINE void with_float_type(Element type, const Body& body) {
  if (type == Element::float16) return body.template operator()<Element::float16>();
  if (type == Element::bfloat16) return body.template operator()<Element::bfloat16>();
  body.template operator()<Element::float32>();
}

MOEFUSE_INLINE Floats load_floats(const Byte* source, Element type) {
  if (type == Element::float32) return load<Floats>(source);
  return type == Element::float16 ? load_float16(source) : as<Floats>(load_shorts(source) << 16);
}

MOEFUSE_INLINE Halves to_bfloat16(Floats values) {
  const Words bits = as<Words>(values), rounded = bits + 0x7FFF + (bits >> 16 & 1);
  return __builtin_convertvector((values == values ? rounded : bits | 0x00400000) >> 16, Halves);
}

MOEFUSE_INLINE void store_floats(Byte* target, Element type, Floats values) {
  if (type == Element::float32) return store(target, values);
  store(target, type == Element::float16 ? to_float16(values) : to_bfloat16(values));
}

MOEFUSE_INLINE void convert(const Byte* source, Element from, Index count, Byte* target,
                            Element to) {
  for (; count >= lanes; count -= lanes) {
    store_floats(target, to, load_floats(source, from));
    source += lanes * float_bytes(from);
    target += lanes * float_bytes(to);
  }
  if (count == 0) return;
  Byte tail[sizeof(Floats)] = {};
  __builtin_memcpy(tail, source, count * float_bytes(from));
  store_floats(tail, to, load_floats(tail, from));
  __builtin_memcpy(target, tail, count * float_bytes(to));
}

[[gnu::flatten]] inline void widen(const Byte* source, Element type, Index count, float* target) {
  with_float_type(type, [&]<Element from>() {
    convert(source, from, count, reinterpret_cast<Byte*>(target), Element::float32);
  });
}

[[gnu::flatten]] inline void narrow(const float* source, Index count, Byte* target, Element type) {
  with_float_type(type, [&]<Element to>() {
    convert(reinterpret_cast<const Byte*>(source), Element::float32, count, target, to);
  });
}

template <int columns>
MOEFUSE_INLINE void quantize_block(const float* __restrict values, Byte* __restrict block) {
  // Compared as integers, NaN is the largest magnitude, where a float maximum would drop it.
  std::int32_t largest_bits = 0;
  for (int column = 0; column < columns; ++column) {
    const std::int32_t bits = as<std::int32_t>(values[column]) & 0x7FFFFFFF;
    largest_bits = bits > largest_bits ? bits : largest_bits;
  }
  const float largest = as<float>(largest_bits);
  const float factor = largest < 0x1p-120f ? 0 : 127 / largest;

  std::int32_t rounded[columns];
  Ints lane_sums = {};
  for (int column = 0; column < columns; column += lanes) {
    const Floats shifted = load<Floats>(values + column) * factor + rounding_shift;
    const Ints low_byte = as<Ints>(shifted) << 24 >> 24;
    store(rounded + column, low_byte);
    lane_sums += low_byte;
  }
  for (int column = 0; column < columns; ++column) {
    block[sizeof(BlockHeader) + column] = static_cast<Byte>(rounded[column]);
  }
  std::int32_t sums[2] = {};
  for (int lane = 0; lane < lanes; ++lane) sums[lane / 2 % 2] += lane_sums[lane];
  store(block, BlockHeader{largest_bits < 0x7F800000 ? largest / 127 : __builtin_nanf(""),
                           -(sums[0] + sums[1]),
                           {static_cast<std::int16_t>(-8 * sums[0]),
                            static_cast<std::int16_t>(-8 * sums[1])}});
}

inline void quantize(const float* values, int block_columns, Byte* blocks) {
  constexpr int half = column_alignment / 2;
  if (block_columns == column_alignment) return quantize_block<column_alignment>(values, blocks);
  quantize_block<half>(values, blocks);
  quantize_block<half>(values + half, blocks + sizeof(BlockHeader) + half);
}

}  // namespace moefuse::MOEFUSE_ISA
