// The grouped GEMM's consumers and their epilogue, where 4-bit weights meet 8-bit activations.
// Each of the two warpgroups takes every other M tile of a stage, times the whole N tile.
#pragma once

#include "grouped_epilogue.cuh"
#include "w4a8_mainloop.cuh"

// A token's 128 hidden values, which share a scale, lie in both warpgroups. So they meet in shared
// memory, 32 tokens at a time, as four pieces of [token][32 floats]. Eight lanes then take a token.
template <class Gemm, int TILE_N>
__forceinline__ void exchange_and_store_hidden(const float (&sums)[2][TILE_N / 2],
                                               Pipeline& pipeline,
                                               const GroupedArguments& arguments,
                                               const WorkItem& item, int m_tile, int end) {
  constexpr bool GATED = Gemm::PARTS == 2;
  const int lane = lane_index(), consumer = consumer_index(), warp = warp_index() % 4;
  const int reader = threadIdx.x / 8, run = lane % 8;  // a token, and 16 of its columns
  const auto staged = [&](int piece, int token, int vector) -> float4& {
    const int swizzle = token & 6 ^ piece;
    return reinterpret_cast<float4&>(pipeline.staging[piece][8 * token + (vector ^ swizzle)]);
  };
  Barrier& barrier = pipeline.pair_reductions[0];
  synchronize_consumer(consumer);
#pragma unroll
  for (int group = 0; group < (GATED ? 1 : 2); ++group) {
    if (m_tile + 2 * group >= end) continue;
    const HiddenTile tile(arguments, item, m_tile / (2 * Gemm::PARTS) + group);
#pragma unroll
    for (int first = 0; first < TILE_N; first += 32) {
#pragma unroll
      for (int each = 0; each < 16; ++each) {
        const int side = each % 2, piece = each / 2 % 2, token = each / 4 * 8;
        if (first + token >= TILE_N) continue;
        const float* own = sums[GATED ? piece : group] + (first + token) / 2;
        float4& vector =
            staged(consumer + 2 * piece, token + lane % 4 * 2 + side, 2 * warp + lane / 16);
        (&vector.x)[lane / 4 % 4] = Gemm::output(own, GATED ? 0 : piece, side);
      }
      barrier.arrive(), barrier.wait(0);
      float values[16];
#pragma unroll
      for (int each = 0; each < 4; ++each) {
        reinterpret_cast<float4*>(values)[each] =
            GATED ? staged(run / 2, reader, run % 2 * 4 + each)
                  : staged(run / 4 + each / 2 * 2, reader, run % 4 * 2 + each % 2);
      }
      barrier.arrive();
      const GroupQuantizer<typename Gemm::Quantized> quantizer(largest_magnitude<8>(values));
      if (const int token = first + reader; token < item.tokens) {
        *reinterpret_cast<uint4*>(tile.codes(token) + run * 128) = quantizer.vector(values);
        if (run == 0) tile.scales[token] = quantizer.scale;
      }
      barrier.wait(1);
    }
  }
}

// Tokens beyond the item's are multiplied as whatever the stage holds, and not stored.
template <class Gemm, int SLOT_BYTES, int TILE_N>
__forceinline__ void multiply_w4a8_item(Pipeline& pipeline, const GroupedArguments& arguments,
                                        const WorkItem& item, int tile_n, PipelineState& state) {
  using Format = typename Gemm::Format;
  const Matrix& matrix = problem_of<Gemm>(arguments).matrix;
  const int consumer = consumer_index(), end = __shfl_sync(ALL_LANES, item.end_m_tile, 0);
  for (int first = __shfl_sync(ALL_LANES, item.first_m_tile, 0); first < end; first += 4) {
    const auto is_present = [&](int own) {
      return Gemm::PARTS == 2 || first + consumer + 2 * own < end;
    };
    int scales_offset = tile_n * QUANTIZED_TILE_K + lane_index() % 4 * 8;
    keep_here(scales_offset);  // or each load of scales would work out its own address
    float sums[2][TILE_N / 2] = {};
    for (int left = matrix.k_tiles; left--; state.advance(arguments.stages)) {
      const Shared input = pipeline.input(arguments, state.index);
      const Shared k_tile = pipeline.weights<SLOT_BYTES>(arguments, state.index, consumer);
      pipeline.full[state.index].wait(state.parity);
#pragma unroll
      for (int own = 0; own < 2; ++own) {
        if (!is_present(own)) continue;
        multiply_w4a8_k_tile<Gemm, TILE_N>(sums[own],
                                           weights_of_thread<Format>(k_tile + 2 * own * SLOT_BYTES),
                                           input, input + scales_offset);
      }
      pipeline.release(state.index, arguments.schedule.cluster_size);
    }

    constexpr float UNIT = Widener<Format, typename Gemm::Quantized>::RESULT_UNIT;
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      if (!is_present(own)) continue;
      const int m_tile = first + consumer + 2 * own;
      finish_sums<Gemm>(sums[own], {UNIT, UNIT}, matrix, item.expert,
                        4 * m_tile + warp_index() % 4);
      if constexpr (Gemm::ROLE != Role::gate_up) {
        store_rows<Gemm, TILE_N>(sums[own], pipeline, arguments, item, m_tile);
      }
    }
    if constexpr (Gemm::ROLE == Role::gate_up) {
      exchange_and_store_hidden<Gemm, TILE_N>(sums, pipeline, arguments, item, first, end);
    }
  }
}

// N is part of the wgmma instruction, and for integers a multiple of 16.
template <class Gemm, int SLOT_BYTES, int TILE_N = 16>
__forceinline__ void multiply_any_w4a8_item(Pipeline& pipeline, const GroupedArguments& arguments,
                                            const WorkItem& item, int tile_n,
                                            PipelineState& state) {
  if (TILE_N == REGISTER_TILE_N || tile_n <= TILE_N) {
    multiply_w4a8_item<Gemm, SLOT_BYTES, TILE_N>(pipeline, arguments, item, tile_n, state);
  } else if constexpr (TILE_N < REGISTER_TILE_N) {
    multiply_any_w4a8_item<Gemm, SLOT_BYTES, TILE_N + 16>(pipeline, arguments, item, tile_n, state);
  }
}
