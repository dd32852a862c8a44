// One K tile of the grouped GEMM's mainloop, where 4-bit weights meet 8-bit activations.
//
// As with 16-bit activations, an M tile is widened into registers as wgmma's A, and the tokens are
// its B. Each group's sums are made apart, and promoted with their row's scale and their token's.
// While one warpgroup promotes, the other keeps the tensor cores busy.
#pragma once

#include "gemm.cuh"
#include "warp_mma.cuh"
#include "wgmma.cuh"
#include "widen.cuh"

template <Role ROLE>
inline uint64 quantized_input_descriptor(Shared codes, int step) {
  if constexpr (ROLE == Role::down) return matrix_descriptor(codes, step * 256, 128, 1024);
  return SWIZZLED | matrix_descriptor(codes, step * 32, 16, 1024);
}

// `token_scales` points to those of the thread's first two tokens.
template <class Gemm, int TILE_N>
__forceinline__ void multiply_w4a8_k_tile(float (&sums)[TILE_N / 2], const Weights& weights,
                                          Shared input, Shared token_scales) {
  using Widener = ::Widener<typename Gemm::Format, typename Gemm::Quantized>;
  constexpr int GROUP_STEPS = QUANTIZED_TILE_K / 32 / Widener::GROUPS;
  const uint4 chunks[2] = {load_vector(weights.codes), load_vector(weights.codes + 2048)};
#pragma unroll
  for (int group = 0; group < Widener::GROUPS; ++group) {
    const Widener widener(weights, group);
    typename Gemm::Quantized::Sum partial[TILE_N / 2];
    uint32 operands[GROUP_STEPS][4];
#pragma unroll
    for (int each = 0; each < GROUP_STEPS; ++each) {
      const int step = group * GROUP_STEPS + each;
      widen_step(widener, operands[each], chunks, step);
#pragma unroll
      for (uint32& operand : operands[each]) keep_here(operand);
      wgmma_fence();
      const uint64 tokens = quantized_input_descriptor<Gemm::ROLE>(input, step);
      if (each == 0) {
        wgmma<false>(typename Widener::Operand{}, partial, operands[each], tokens);
      } else {
        wgmma<true>(typename Widener::Operand{}, partial, operands[each], tokens);
      }
    }
    wgmma_commit();
    wgmma_wait<0>(partial);
#pragma unroll
    for (int first = 0; first < TILE_N / 2; first += 4) {
      const uint2 scales = load_two_words(token_scales + 8 * first);
#pragma unroll
      for (int each = 0; each < 4; ++each) {
        const float scaled =
            partial[first + each] * __uint_as_float(each % 2 ? scales.y : scales.x);
        sums[first + each] += scaled * (each / 2 ? widener.scales.y : widener.scales.x);
        keep_here(sums[first + each]);
      }
    }
  }
}
