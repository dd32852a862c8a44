// AVX-512 with VNNI. portable.h says what each name means.
#pragma once

// GCC 12 warns about the undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define MOEFUSE_LANES 16
#include "simd/vectors.h"

namespace moefuse::avx512_vnni {

constexpr int sum_registers = 24;
constexpr int register_tokens = 6;
constexpr int streaming_tokens = 5;
constexpr int prefetch_distance = 2048;  // covers a Xeon's long memory latency
constexpr bool has_narrow_sums = false;
constexpr bool has_signed_codes = false;
constexpr bool saves_multiplies = false;

MOEFUSE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

MOEFUSE_INLINE Floats add_pairs(Floats a, Floats b) {
  const Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return _mm512_permutex2var_ps(a, as<__m512i>(even), b) +
         _mm512_permutex2var_ps(a, as<__m512i>(even + 1), b);
}

MOEFUSE_INLINE Ints dot_bytes(Ints sums, Words codes, Ints values) {
  return as<Ints>(_mm512_dpbusd_epi32(as<__m512i>(sums), as<__m512i>(codes), as<__m512i>(values)));
}

MOEFUSE_INLINE Ints dot_shorts(Ints sums, Ints a, Ints b) {
  return as<Ints>(_mm512_dpwssd_epi32(as<__m512i>(sums), as<__m512i>(a), as<__m512i>(b)));
}

MOEFUSE_INLINE bool is_any(Ints values) {
  return _mm512_test_epi32_mask(as<__m512i>(values), as<__m512i>(values));
}

MOEFUSE_INLINE Ints load_bytes(const Byte* source) {
  return as<Ints>(_mm512_cvtepu8_epi32(load<__m128i>(source)));
}

MOEFUSE_INLINE Words load_shorts(const Byte* source) {
  return as<Words>(_mm512_cvtepu16_epi32(load<__m256i>(source)));
}

MOEFUSE_INLINE Floats load_float16(const Byte* source) {
  return _mm512_cvtph_ps(load<__m256i>(source));
}

MOEFUSE_INLINE Words e2m1_bytes(Words codes) {
  const __m512i table = _mm512_broadcast_i32x4(load<__m128i>(offset_e2m1));
  return as<Words>(_mm512_shuffle_epi8(table, as<__m512i>(codes)));
}

constexpr int e2m1_excess = 0;
MOEFUSE_INLINE Floats twice_e2m1(Words words, int byte, int nibble) {
  const Floats table = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  // Without this GCC loads the words again for each shift, often across two cache lines.
  asm("" : "+v"(words));
  return _mm512_permutexvar_ps(as<__m512i>(words >> (8 * byte + 4 * nibble)), table);
}

MOEFUSE_INLINE Halves to_float16(Floats values) {
  return as<Halves>(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace moefuse::avx512_vnni
