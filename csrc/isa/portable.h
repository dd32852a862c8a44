// Any CPU: 128-bit vectors in plain C++, which the compiler maps to SSE2, NEON or scalar code.
// This file also says what each instruction set must provide.
#pragma once

#define MOEFUSE_LANES 4
#include "simd/vectors.h"

namespace moefuse::portable {

// How many vectors of sums a kernel may keep in registers, and for at most how many tokens.
constexpr int sum_registers = 8;
constexpr int register_tokens = 2;
// For at most how many tokens there are also registers left to dequantize the weights in.
constexpr int streaming_tokens = 2;
// At least how many bytes ahead each panel is prefetched.
constexpr int prefetch_distance = 2048;

// Whether `dot_bytes` sums in 16 bits, and so takes codes four bits at a time.
constexpr bool has_narrow_sums = true;
// Whether it reads the bytes of `codes` as signed.
constexpr bool has_signed_codes = false;
// Whether to spare the multiplier as simd/few_multiplies.h does. That needs narrow sums, 8 lanes
// and `byte_products`, as AVX2 has them.
constexpr bool saves_multiplies = false;

MOEFUSE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

// The sums of neighbouring lanes: those of `a`, then those of `b`.
MOEFUSE_INLINE Floats add_pairs(Floats a, Floats b) {
  return Floats{a[0], a[2], b[0], b[2]} + Floats{a[1], a[3], b[1], b[3]};
}

// Adds the products of `codes` and signed `values`: two to each 16-bit half of a lane,
// wrapping around, if sums are narrow, and otherwise four to each lane.
MOEFUSE_INLINE Ints dot_bytes(Ints sums, Words codes, Ints values) {
  const auto pairs = as<UnsignedShorts>(codes);
  const auto even = as<UnsignedShorts>(as<Shorts>(as<UnsignedShorts>(values) << 8) >> 8);
  const auto odd = as<UnsignedShorts>(as<Shorts>(values) >> 8);
  return as<Ints>(as<UnsignedShorts>(sums) + (pairs & 0xFF) * even + (pairs >> 8) * odd);
}

// Adds to each lane the two products of its signed 16-bit halves.
MOEFUSE_INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
  return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}

// Whether any lane is not zero. Only the AMX kernel asks.
MOEFUSE_INLINE bool is_any(Ints values) { return values[0] | values[1] | values[2] | values[3]; }

// One unsigned byte, or 16 bits, to each lane.
MOEFUSE_INLINE Ints load_bytes(const Byte* source) {
  return Ints{source[0], source[1], source[2], source[3]};
}
MOEFUSE_INLINE Words load_shorts(const Byte* source) {
  return __builtin_convertvector(load<Halves>(source), Words);
}

MOEFUSE_INLINE Floats load_float16(const Byte* source) {
  const Words half = load_shorts(source), magnitude = half & 0x7FFF;
  const Words normal = (magnitude << 13) + ((127 - 15) << 23);
  const Words subnormal = as<Words>(to_floats(as<Ints>(magnitude)) * 0x1p-24f);
  const Words finite = magnitude < 0x0400 ? subnormal : normal;
  return as<Floats>((magnitude < 0x7C00 ? finite : normal | 0x7F800000) | (half & 0x8000) << 16);
}

// Replaces the E2M1 code in each byte by its entry in `offset_e2m1`.
MOEFUSE_INLINE Words e2m1_bytes(Words codes) {
  const SignedBytes low = as<SignedBytes>(codes) & 7, negative = as<SignedBytes>(codes) > 7;
  const SignedBytes magnitudes = low + ((low > 4) & (low - 4)) + ((low > 6) & 2);
  return as<Words>((magnitudes ^ negative) - negative + e2m1_offset);
}

// Twice the value of the E2M1 code in one nibble of one byte of each lane, times 2 to the power of
// `e2m1_excess`. A compiler shares the work on whole words among the calls for their four bytes.
constexpr int e2m1_excess = 0;
MOEFUSE_INLINE Floats twice_e2m1(Words words, int byte, int nibble) {
  const Words codes = words >> 4 * nibble & 0x0F0F0F0F;
  return byte_to_floats(as<SignedBytes>(e2m1_bytes(codes)) - e2m1_offset, byte);
}

// Rounds to nearest, ties to even.
MOEFUSE_INLINE Halves to_float16(Floats values) {
  const Words bits = as<Words>(values), magnitude = bits & 0x7FFFFFFF;
  const Words normal = (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // Beside 0.5, float32's last place is float16's smallest value.
  const Words subnormal = as<Words>(as<Floats>(magnitude) + 0.5f) - as<Words>(splat(0.5f));
  const Words finite = magnitude < as<Words>(splat(0x1p-14f)) ? subnormal : normal;
  const Words special = 0x7C00 | (as<Words>(magnitude > 0x7F800000) & 0x0200);
  const Words half = magnitude < as<Words>(splat(0x1p16f)) ? finite : special;
  return __builtin_convertvector(half | (bits >> 16 & 0x8000), Halves);
}

}  // namespace moefuse::portable
