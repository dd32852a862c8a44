// 64-bit Arm with the dot-product instructions. portable.h says what each name means.
#pragma once

#include <arm_neon.h>

#define MOEFUSE_LANES 4
#include "simd/vectors.h"

namespace moefuse::neon_dot {

constexpr int sum_registers = 24;
constexpr int register_tokens = 5;
constexpr int streaming_tokens = 4;
constexpr int prefetch_distance = 2048;
constexpr bool has_narrow_sums = false;
constexpr bool has_signed_codes = true;
constexpr bool saves_multiplies = false;

MOEFUSE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return as<Floats>(vfmaq_f32(as<float32x4_t>(c), as<float32x4_t>(a), as<float32x4_t>(b)));
}

MOEFUSE_INLINE Floats add_pairs(Floats a, Floats b) {
  return as<Floats>(vpaddq_f32(as<float32x4_t>(a), as<float32x4_t>(b)));
}

MOEFUSE_INLINE Ints dot_bytes(Ints sums, Words codes, Ints values) {
  return as<Ints>(vdotq_s32(as<int32x4_t>(sums), as<int8x16_t>(codes), as<int8x16_t>(values)));
}

MOEFUSE_INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
  const auto left = as<int16x8_t>(a), right = as<int16x8_t>(b);
  const int32x4_t low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
  return sums + as<Ints>(vpaddq_s32(low, vmull_high_s16(left, right)));
}

MOEFUSE_INLINE Ints load_bytes(const Byte* source) {
  const uint8x8_t bytes = vcreate_u8(load<std::uint32_t>(source));
  return as<Ints>(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
}

MOEFUSE_INLINE Words load_shorts(const Byte* source) {
  return as<Words>(vmovl_u16(load<uint16x4_t>(source)));
}

MOEFUSE_INLINE Floats load_float16(const Byte* source) {
  return as<Floats>(vcvt_f32_f16(load<float16x4_t>(source)));
}

MOEFUSE_INLINE Words e2m1_bytes(Words codes) {
  return as<Words>(vqtbl1q_u8(load<uint8x16_t>(offset_e2m1), as<uint8x16_t>(codes)));
}

constexpr int e2m1_excess = 0;
MOEFUSE_INLINE Floats twice_e2m1(Words words, int byte, int nibble) {
  const int8x16_t table = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  const auto codes = as<uint8x16_t>(words >> 4 * nibble & 0x0F0F0F0F);
  return byte_to_floats(as<SignedBytes>(vqtbl1q_s8(table, codes)), byte);
}

MOEFUSE_INLINE Halves to_float16(Floats values) {
  return as<Halves>(vcvt_f16_f32(as<float32x4_t>(values)));
}

}  // namespace moefuse::neon_dot
