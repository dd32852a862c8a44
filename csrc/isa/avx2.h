// AVX2 with FMA and F16C. portable.h says what each name means.
#pragma once

#include <immintrin.h>

#define MOEFUSE_LANES 8
#include "simd/vectors.h"

namespace moefuse::avx2 {

constexpr int sum_registers = 12;
constexpr int register_tokens = 6;
constexpr int streaming_tokens = 6;
constexpr int prefetch_distance = 512;  // tuned on Zen 2
constexpr bool has_narrow_sums = true;
constexpr bool has_signed_codes = false;
constexpr bool saves_multiplies = true;  // Zen 2 has one multiplier beside three adders

MOEFUSE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

MOEFUSE_INLINE Floats add_pairs(Floats a, Floats b) {
  const Floats sums = _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
  return as<Floats>(_mm256_permute4x64_pd(as<__m256d>(sums), 0xD8));
}

// `dot_bytes` from sums of zero, for the code that only AVX2 compiles.
MOEFUSE_INLINE Ints byte_products(Words codes, Ints values) {
  return as<Ints>(_mm256_maddubs_epi16(as<__m256i>(codes), as<__m256i>(values)));
}

MOEFUSE_INLINE Ints dot_bytes(Ints sums, Words codes, Ints values) {
  const Ints products = byte_products(codes, values);
  // Given an intrinsic, GCC regroups the sums into trees and copies them, and runs out of
  // registers.
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(products));
  return sums;
}

MOEFUSE_INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
  sums += as<Ints>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
  asm("" : "+x"(sums));
  return sums;
}

MOEFUSE_INLINE Ints load_bytes(const Byte* source) {
  return as<Ints>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<long long>(source))));
}

MOEFUSE_INLINE Words load_shorts(const Byte* source) {
  return as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(source)));
}

MOEFUSE_INLINE Floats load_float16(const Byte* source) {
  return _mm256_cvtph_ps(load<__m128i>(source));
}

MOEFUSE_INLINE Words e2m1_bytes(Words codes) {
  const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(offset_e2m1));
  return as<Words>(_mm256_shuffle_epi8(table, as<__m256i>(codes)));
}

// Looks up four codes at once, as signed bytes, and converts one from the top of its lane.
// A block's sum therefore overflows where activations pass about 1e28.
constexpr int e2m1_excess = 24;
MOEFUSE_INLINE Floats twice_e2m1(Words words, int byte, int nibble) {
  constexpr long long positive = 0x0C08060403020100, negative = 0xF4F8FAFCFDFEFF00;
  const __m256i table = _mm256_set_epi64x(negative, positive, negative, positive);
  const __m256i doubled = _mm256_shuffle_epi8(table, as<__m256i>(words >> 4 * nibble & 0x0F0F0F0F));
  if (byte == 0) return to_floats(as<Ints>(as<Words>(doubled) << 24));
  if (byte == 3) return to_floats(as<Ints>(as<Words>(doubled) & 0xFF000000));
  const Words places = (Words{0, 4, 8, 12, 0, 4, 8, 12} + byte) << 24 | 0x808080;
  return to_floats(as<Ints>(_mm256_shuffle_epi8(doubled, as<__m256i>(places))));
}

MOEFUSE_INLINE Halves to_float16(Floats values) {
  return as<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace moefuse::avx2
