// One K tile of the grouped GEMM's mainloop, for a warpgroup.
#pragma once

#include "gemm.cuh"
#include "tiles.cuh"
#include "warp_mma.cuh"
#include "wgmma.cuh"

template <Role ROLE, int TILE_N>
inline uint64 input_descriptor(Shared k_tile, int step) {
  if constexpr (ROLE == Role::down)
    return matrix_descriptor(k_tile, step * 32 * TILE_N, 16 * TILE_N, 128);
  return SWIZZLED | matrix_descriptor(k_tile, step / 4 * TILE_N * 128 + step % 4 * 32, 16, 1024);
}

// Weights of the input's type never pass through registers.
template <class Gemm, int TILE_N>
inline void wgmma_from_shared(float (&sums)[TILE_N / 2], Shared k_tile, Shared input) {
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < Gemm::Format::STEPS; ++step) {
    wgmma<Gemm::ROLE == Role::down>(typename Gemm::Input{}, sums,
                                    matrix_descriptor(k_tile, step * 2048, 128, 256),
                                    input_descriptor<Gemm::ROLE, TILE_N>(input, step));
  }
  wgmma_commit();
  wgmma_wait<0>(sums);
}

template <class Gemm, int BATCH, class Dequantizer>
inline void dequantize_steps(uint32 (&operands)[BATCH][4], Dequantizer& dequantizer,
                             const Weights& weights, int first) {
  using Type = typename Gemm::Input;
#pragma unroll
  for (int each = 0; each < BATCH; ++each) {
    dequantizer.read(operands[each], weights, 2048, first + each);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      uint32& operand = operands[each][index];
      if constexpr (Dequantizer::LEAVES_SCALES) {
        const float scale = index % 2 ? dequantizer.scales.y : dequantizer.scales.x;
        operand = Type::multiply(operand, Type::pair(scale, scale));
      }
      keep_here(operand);  // or it would sink below the fence
    }
  }
}

// The operands are in use until these end.
template <class Gemm, int TILE_N, int BATCH>
inline void start_steps(float (&sums)[TILE_N / 2], const uint32 (&operands)[BATCH][4], Shared input,
                        int first) {
  wgmma_fence();
#pragma unroll
  for (int each = 0; each < BATCH; ++each) {
    wgmma<Gemm::ROLE == Role::down>(typename Gemm::Input{}, sums, operands[each],
                                    input_descriptor<Gemm::ROLE, TILE_N>(input, first + each));
  }
  wgmma_commit();
}

template <class Gemm, int TILE_N>
inline void wgmma_from_registers(float (&sums)[TILE_N / 2], const Weights& weights, Shared input) {
  using Format = typename Gemm::Format;
  // As many steps at a time as the registers allow.
  constexpr int BATCH = TILE_N <= 64 ? Format::STEPS : TILE_N < REGISTER_TILE_N ? 4 : 2;
  Dequantizer<Format, typename Gemm::Input> dequantizer;
#pragma unroll
  for (int first = 0; first < Format::STEPS; first += BATCH) {
    uint32 operands[BATCH][4];
    dequantize_steps<Gemm>(operands, dequantizer, weights, first);
    start_steps<Gemm, TILE_N>(sums, operands, input, first);
    wgmma_wait<0>(sums);
  }
}

template <class Gemm, int TILE_N>
inline void multiply_k_tile(float (&sums)[TILE_N / 2], Shared k_tile, Shared input) {
  using Format = typename Gemm::Format;
  const int lane = lane_index();
  const Weights weights = weights_of_thread<Format>(k_tile);
  // A warp scales each group's sum and a warpgroup each weight, which rounds differently.
  if constexpr (Format::GROUPS && TILE_N <= 16 && !Gemm::BATCH_INVARIANT) {
    const auto load_input = [&](uint32(&right)[4], int step, int tile) {
      if constexpr (Gemm::ROLE == Role::down) {
        ldmatrix_transposed(
            right, input + (2 * step + lane / 8) * 16 * TILE_N + tile * 128 + lane % 8 * 16);
      } else {
        ldmatrix(right, input + (step / 4 * TILE_N + tile * 8) * 128 +
                            swizzled(lane % 8, step % 4 * 2 + lane / 8));
      }
    };
    warp_mma<Format, typename Gemm::Input, 2048>(sums, weights, load_input);
  } else if constexpr (Gemm::FROM_SHARED) {
    wgmma_from_shared<Gemm, TILE_N>(sums, k_tile, input);
  } else {
    wgmma_from_registers<Gemm, TILE_N>(sums, weights, input);
  }
}
