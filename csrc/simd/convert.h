// Between float32 and the 16-bit float types.
#pragma once

#include MOEFUSE_ISA_HEADER

namespace moefuse::MOEFUSE_ISA {

// Adding this rounds a float to an integer, which lands in the low bits of the sum.
constexpr float rounding_shift = 0x1.8p23f;

MOEFUSE_INLINE int float_bytes(Element type) { return type == Element::float32 ? 4 : 2; }

// As a float's bits. Compared as integers NaN is the largest, where a float maximum would drop it.
template <int count>
MOEFUSE_INLINE std::int32_t largest_magnitude(const float* values) {
  std::int32_t largest = 0;
  for (int index = 0; index < count; ++index) {
    largest = larger(largest, as<std::int32_t>(values[index]) & 0x7FFFFFFF);
  }
  return largest;
}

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

}  // namespace moefuse::MOEFUSE_ISA
