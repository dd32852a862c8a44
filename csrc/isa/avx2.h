// AVX2 with FMA and F16C. portable.h says what each name means.
#pragma once

#include <immintrin.h>

#define MOEFUSE_LANES 8
#include "simd/vectors.h"

namespace moefuse::avx2 {

constexpr int sum_registers = 12;
constexpr int register_tokens = 6;
constexpr int streaming_tokens = 4;
constexpr bool has_narrow_sums = true;
constexpr bool has_signed_codes = false;

MOEFUSE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

MOEFUSE_INLINE Floats add_pairs(Floats a, Floats b) {
  const Floats sums = _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xDD);
  return as<Floats>(_mm256_permute4x64_pd(as<__m256d>(sums), 0xD8));
}

MOEFUSE_INLINE Ints dot_bytes(Ints sums, Words codes, Ints values) {
  const __m256i products = _mm256_maddubs_epi16(as<__m256i>(codes), as<__m256i>(values));
  sums = as<Ints>(_mm256_add_epi16(as<__m256i>(sums), products));
  // Without this GCC regroups the sums into trees, which no longer fit in the registers.
  asm("" : "+x"(sums));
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

// Looks up the two bytes of each code's bfloat16, and interleaves them.
MOEFUSE_INLINE Floats twice_e2m1(Words words, int byte, int nibble) {
  const auto table = [](std::uint64_t low, std::uint64_t high) {
    return _mm256_set_epi64x(high, low, high, low);
  };
  const __m256i lows = table(0x4000C08040008000, 0x4000C08040008000);
  const __m256i highs = table(0x4141404040403F00, 0xC1C1C0C0C0C0BF80);
  // Each lane's first two bytes, then each lane's last two, as interleaving takes them.
  const __m256i halved =
      _mm256_shuffle_epi8(as<__m256i>(words), table(0x0D0C090805040100, 0x0F0E0B0A07060302));
  const auto codes = as<__m256i>(as<Words>(halved) >> 4 * nibble & 0x0F0F0F0F);
  const __m256i low = _mm256_shuffle_epi8(lows, codes), high = _mm256_shuffle_epi8(highs, codes);
  const auto pairs =
      as<Words>(byte < 2 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high));
  return as<Floats>(byte % 2 ? pairs & 0xFFFF0000 : pairs << 16);
}

MOEFUSE_INLINE Halves to_float16(Floats values) {
  return as<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace moefuse::avx2
