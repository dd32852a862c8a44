// The vector types, `MOEFUSE_LANES` 32-bit lanes wide. An instruction set's header includes this.
//
// Everything under simd/ is compiled once for each instruction set, into its own namespace. It
// calls no inline function from outside that namespace, even of the standard library: the linker
// keeps one copy of such a function, and might keep the one that this CPU cannot run.
#pragma once

#include <utility>

#include "kernels.h"

#define MOEFUSE_INLINE [[gnu::always_inline]] inline

namespace moefuse::MOEFUSE_ISA {

constexpr int lanes = MOEFUSE_LANES;
constexpr float minus_infinity = -__builtin_inff();

using Floats [[gnu::vector_size(4 * lanes)]] = float;
using Ints [[gnu::vector_size(4 * lanes)]] = std::int32_t;
using Words [[gnu::vector_size(4 * lanes)]] = std::uint32_t;
using Shorts [[gnu::vector_size(4 * lanes)]] = std::int16_t;
using UnsignedShorts [[gnu::vector_size(4 * lanes)]] = std::uint16_t;
using Halves [[gnu::vector_size(2 * lanes)]] = std::uint16_t;  // a 16-bit float for each lane
using UnsignedBytes [[gnu::vector_size(4 * lanes)]] = std::uint8_t;
using SignedBytes [[gnu::vector_size(4 * lanes)]] = std::int8_t;

// Twice each E2M1 value is whole. This offset also makes it unsigned, as dot products need.
constexpr int e2m1_offset = 12;
constexpr Byte offset_e2m1[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

template <class Target, class Source>
MOEFUSE_INLINE Target as(Source bits) {
  return __builtin_bit_cast(Target, bits);
}

template <class Value>
MOEFUSE_INLINE Value load(const void* source) {
  Value value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class Value>
MOEFUSE_INLINE void store(void* target, Value value) {
  __builtin_memcpy(target, &value, sizeof value);
}

MOEFUSE_INLINE Floats splat(float value) { return value - Floats{}; }
MOEFUSE_INLINE Ints splat(std::int32_t value) { return value - Ints{}; }
MOEFUSE_INLINE Ints splat_word(const Byte* source) { return splat(load<std::int32_t>(source)); }
MOEFUSE_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Byte `index` of each lane, which is signed.
MOEFUSE_INLINE Floats byte_to_floats(SignedBytes bytes, int index) {
  return to_floats(as<Ints>(as<Words>(bytes) << (24 - 8 * index)) >> 24);
}

template <class Value>
MOEFUSE_INLINE Value smaller(Value a, Value b) {
  return a < b ? a : b;
}

template <class Value>
MOEFUSE_INLINE Value larger(Value a, Value b) {
  return a > b ? a : b;
}

MOEFUSE_INLINE void prefetch(const void* line) {
  __builtin_prefetch(line);
  // Without this GCC finds that a lambda which only prefetches has no effect, and drops its calls.
  asm volatile("");
}

// Calls `body(0)` to `body(count - 1)` with no loop left, so that arrays it indexes are registers.
template <int count, class Body>
MOEFUSE_INLINE void unrolled(const Body& body) {
#pragma GCC unroll 32
  for (int index = 0; index < count; ++index) body(index);
}

// Calls `body.operator()<count>()` for a count that is only known at run time.
template <int most, class Body>
MOEFUSE_INLINE void with_count(int count, const Body& body) {
  if (count == most) return body.template operator()<most>();
  if constexpr (most > 1) with_count<most - 1>(count, body);
}

// Names each lane's number as a constant, which shuffles need.
template <int... lane>
using Lanes = std::integer_sequence<int, lane...>;
constexpr std::make_integer_sequence<int, lanes> each_lane;

template <int distance, int... lane>
MOEFUSE_INLINE Words swap_lanes(Words vector, Lanes<lane...>) {
  return __builtin_shufflevector(vector, vector, (lane ^ distance)...);
}

// Each lane becomes the sum of all those that are a multiple of `period` away. It wraps around.
template <int period>
MOEFUSE_INLINE Words sum_across(Words vector) {
  if constexpr (period == lanes) {
    return vector;
  } else {
    vector = sum_across<2 * period>(vector);
    return vector + swap_lanes<period>(vector, each_lane);
  }
}

}  // namespace moefuse::MOEFUSE_ISA
