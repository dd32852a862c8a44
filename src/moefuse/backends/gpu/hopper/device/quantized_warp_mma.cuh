// One warp's share of a K tile in the small-batch GEMM, with 8-bit activations.
//
// A token's values in a K tile share a scale, so the warp that multiplies them can quantize them
// too. That repeats work, but a kernel of its own would take longer to launch.
#pragma once

#include "gemm.cuh"
#include "warp_mma.cuh"
#include "widen.cuh"

// sums [16, 8] += a [16, 32] times b [32, 8], across a warp. The first argument is a's type.
#define DEFINE_MMA(Weight, Sum, TYPES, SUM)                                      \
  inline void mma(Weight, Sum(&sums)[4], const uint32(&a)[4], const uint32* b) { \
    asm("mma.sync.aligned.m16n8k32.row.col." TYPES                               \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
        : SUM(sums[0]), SUM(sums[1]), SUM(sums[2]), SUM(sums[3])                 \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));     \
  }
DEFINE_MMA(Fp8, float, "f32.e4m3.e4m3.f32", "+f")
DEFINE_MMA(E5M2, float, "f32.e5m2.e4m3.f32", "+f")
DEFINE_MMA(Int8, int, "s32.s8.s8.s32", "+r")
DEFINE_MMA(Uint8, int, "s32.u8.s8.s32", "+r")
#undef DEFINE_MMA

// Replaces the token's row of the first slab by its codes, a word from each lane. Gives its scale.
template <class Quantized, class Input>
inline float quantize_in_place(Shared slabs, int tokens, int token) {
  const int lane = lane_index();
  float values[4];
#pragma unroll
  for (int far = 0; far < 2; ++far) {
    const int byte = (lane / 4 * 16 + far * 8 + lane % 4 * 2) * sizeof(Input);
    const Shared at =
        slabs + byte / 128 * tokens * 128 + swizzled(token, byte / 16 % 8) + byte % 16;
    const float2 pair = load_pair<Input>(at);
    values[2 * far] = pair.x, values[2 * far + 1] = pair.y;
  }
  // As integers, magnitudes keep their order, and NaN is the largest.
  const uint32 own = __float_as_uint(largest_magnitude<1>(values));
  const GroupQuantizer<Quantized> quantizer(__uint_as_float(__reduce_max_sync(ALL_LANES, own)));
  __syncwarp();
  store_word(slabs + swizzled(token, lane / 4) + lane % 4 * 4, quantizer.word(values, values + 2));
  return quantizer.scale;
}

template <class Gemm>
inline void add_4_bit_products(float (&sums)[4], const Weights& weights, const uint32* codes) {
  using Widener = ::Widener<typename Gemm::Format, typename Gemm::Quantized>;
  constexpr int GROUP_STEPS = 4 / Widener::GROUPS;
  const uint4 chunks[2] = {load_vector(weights.codes), load_vector(weights.codes + 512)};
#pragma unroll
  for (int group = 0; group < Widener::GROUPS; ++group) {
    const Widener widener(weights, group);
    typename Gemm::Quantized::Sum partial[4] = {};
#pragma unroll
    for (int step = group * GROUP_STEPS; step < (group + 1) * GROUP_STEPS; ++step) {
      uint32 operands[4];
      widen_step(widener, operands, chunks, step);
      mma(typename Widener::Operand{}, partial, operands, codes + 2 * step);
    }
#pragma unroll
    for (int each = 0; each < 4; ++each) {
      const float scale = each < 2 ? widener.scales.x : widener.scales.y;
      sums[each] += partial[each] * (scale * Widener::RESULT_UNIT);
    }
  }
}

// int8 codes are unsigned, so the product of their zero points is taken off.
template <class Gemm>
inline void add_8_bit_products(float (&sums)[4], const Weights& weights, const uint32* codes) {
  using Format = typename Gemm::Format;
  constexpr bool UNSIGNED = Format::ELEMENT == Element::int8;
  const uint32 both = Format::HAS_ZEROS ? load_half_word(weights.zeros) : 0x8080;
  const uint32 zeros[2] = {__byte_perm(both, 0, 0x0000), __byte_perm(both, 0, 0x1111)};
  typename Gemm::Quantized::Sum partial[4] = {}, offsets[4] = {};
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    uint32 words[4];
    ldmatrix(words, weights.codes + 512 * step);
    mma(Conditional<UNSIGNED, Uint8, Fp8>{}, partial, {words[0], words[2], words[1], words[3]},
        codes + 2 * step);
    if constexpr (UNSIGNED) {
      mma(Uint8{}, offsets, {zeros[0], zeros[1], zeros[0], zeros[1]}, codes + 2 * step);
    }
  }
  const float2 scales = load_scales<typename Format::Stored>(weights, 0, 1);
#pragma unroll
  for (int each = 0; each < 4; ++each) {
    sums[each] += (partial[each] - offsets[each]) * (each < 2 ? scales.x : scales.y);
  }
}

// `routed` has a bit for each token whose row of the slabs is not zeros.
template <class Gemm>
inline void quantized_warp_mma(float (&sums)[4], const Weights& weights, Shared slabs, int tokens,
                               uint32 routed) {
  const int lane = lane_index();
  float scales[2] = {}, unscaled[4] = {};
  for (; routed; routed &= routed - 1) {
    const int token = __ffs(routed) - 1;
    const float scale =
        quantize_in_place<typename Gemm::Quantized, typename Gemm::Input>(slabs, tokens, token);
    if (token == lane % 4 * 2) scales[0] = scale;
    if (token == lane % 4 * 2 + 1) scales[1] = scale;
  }
  __syncwarp();
  uint32 codes[2][4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    ldmatrix(codes[half], slabs + swizzled(min(lane % 8, tokens - 1), 4 * half + lane / 8));
  }
  if constexpr (Gemm::W8A8) {
    add_8_bit_products<Gemm>(unscaled, weights, codes[0]);
  } else {
    add_4_bit_products<Gemm>(unscaled, weights, codes[0]);
  }
#pragma unroll
  for (int each = 0; each < 4; ++each) sums[each] += unscaled[each] * scales[each % 2];
}
