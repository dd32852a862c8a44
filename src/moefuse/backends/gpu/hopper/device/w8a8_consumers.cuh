// The grouped GEMM's consumers and their epilogue, where weights and activations both have 8 bits.
//
// Each of the two warpgroups takes 64 tokens of the N tile, times all four M tiles of a stage. For
// gate and up that is one K tile of down, so four lanes hold all of a token's values in it, and
// quantize them at once. Where there are only 64 tokens, each takes two of the M tiles instead.
#pragma once

#include "grouped_epilogue.cuh"
#include "w8a8_mainloop.cuh"

template <class Gemm, int COUNT>
inline void add_biases(float (&sums)[COUNT], const Matrix& matrix, int expert, int m_tile) {
#pragma unroll
  for (int run = 0; run < COUNT / 4; ++run) {
    const int first = (8 * m_tile + run) / Gemm::PARTS * 8 + lane_index() % 4 * 2;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float bias = Gemm::bias_of_row(matrix, expert, run % Gemm::PARTS, first + row);
      sums[4 * run + row] += bias, sums[4 * run + 2 + row] += bias;
    }
  }
}

// Each warp has 2 KB, within its warpgroup's share.
inline uint4* staging_of_warp(Pipeline& pipeline, int warp) {
  return pipeline.staging[warp / 4 + (warp & 2)] + warp % 2 * 128;
}

// Where each warpgroup has half of its tokens' group.
inline void share_largest(float (&largest)[2], Pipeline& pipeline) {
  const auto of_warp = [&](int warp) -> float2& {
    return reinterpret_cast<float2*>(staging_of_warp(pipeline, warp))[lane_index()];
  };
  Barrier& barrier = pipeline.pair_reductions[0];
  of_warp(warp_index()) = {largest[0], largest[1]};
  barrier.arrive(), barrier.wait(0);
  const float2 other = of_warp(warp_index() ^ 4);
  largest[0] = larger_magnitude(largest[0], other.x);
  largest[1] = larger_magnitude(largest[1], other.y);
  barrier.arrive(), barrier.wait(1);
}

template <class Gemm, int COUNT>
inline void store_quantized_hidden(const float (&sums)[COUNT], Pipeline& pipeline,
                                   const GroupedArguments& arguments, const WorkItem& item,
                                   int m_tile, int first_token) {
  constexpr int PARTS = Gemm::PARTS, GROUP_TILES = 2 * PARTS;
  constexpr bool SHARED = COUNT < GROUP_TILES * TILE_SUMS;
  constexpr int VALUES = SHARED ? 16 : 32;  // of a token's group, in this thread
  const int lane = lane_index();
#pragma unroll
  for (int first = 0; first < COUNT; first += GROUP_TILES * TILE_SUMS) {
    float values[2][VALUES], largest[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
#pragma unroll
      for (int each = 0; each < VALUES; ++each) {
        const float* gate = sums + first + each / 2 * 4 * PARTS + 2 * side + each % 2;
        values[side][each] = Gemm::hidden(gate[0], gate[4 * (PARTS - 1)]);
      }
      largest[side] = largest_magnitude<4>(values[side]);
    }
    if constexpr (SHARED) share_largest(largest, pipeline);
    const HiddenTile tile(arguments, item, (m_tile + first / TILE_SUMS) / GROUP_TILES);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int run = first_token + 8 * side, half = SHARED ? m_tile / 2 % 2 : 0;
      if (run >= item.tokens) continue;
      const GroupQuantizer<typename Gemm::Quantized> quantizer(largest[side]);
      uint32* codes = reinterpret_cast<uint32*>(tile.codes(run)) + 128 * half + lane;
#pragma unroll
      for (int word = 0; word < VALUES / 4; ++word) {
        codes[32 * word] = quantizer.word(values[side] + 4 * word, values[side] + 4 * word + 2);
      }
      if (lane % 4 == 0 && !half) tile.scales[run + lane / 4] = quantizer.scale;
    }
  }
}

// Each warp passes an M tile at a time through shared memory, so that a token gets a whole line.
template <class Gemm, int COUNT>
inline void store_results(const float (&sums)[COUNT], Pipeline& pipeline,
                          const GroupedArguments& arguments, const WorkItem& item, int m_tile,
                          int first_token) {
  const int lane = lane_index(), token = first_token + lane / 8;
  const int column = 64 * m_tile + lane % 8 * 8, tokens = item.tokens - token;
  const Shared staging = shared_address(staging_of_warp(pipeline, warp_index()));
  uint8* to = arguments.y + 2 * (int64(item.start + token) * arguments.pitch + column);
#pragma unroll
  for (int tile = 0; tile < COUNT / TILE_SUMS; ++tile) {
#pragma unroll
    for (int run = 0; run < 8; run += 2) {
      const float* own = sums + tile * TILE_SUMS + 4 * run;
      uint32 pairs[4];
#pragma unroll
      for (int each = 0; each < 4; ++each) {
        pairs[each] = Gemm::Output::pair(own[2 * each], own[2 * each + 1]);
      }
      stmatrix(staging + swizzled(lane % 16, run + lane / 16), pairs);
    }
    __syncwarp();
#pragma unroll
    for (int row = 0; row < 16; row += 4) {
      const uint4 vector = load_vector(staging + swizzled(row + lane / 8, lane % 8));
      if (row < tokens && column + 64 * tile < arguments.pitch) {
        *reinterpret_cast<uint4*>(to + 2 * (row * arguments.pitch + 64 * tile)) = vector;
      }
    }
    __syncwarp();
  }
}

// Where the item has fewer M tiles, the last sums are of stale bytes, and not stored.
template <class Gemm, int SLOT_BYTES, int M_TILES>
__forceinline__ void multiply_w8a8_pass(Pipeline& pipeline, const GroupedArguments& arguments,
                                        const WorkItem& item, int m_tile, int first_slot,
                                        int first_token, PipelineState& state) {
  const Matrix& matrix = problem_of<Gemm>(arguments).matrix;
  W8A8Mainloop<Gemm, M_TILES, SLOT_BYTES> mainloop(item.tile_n, first_token);
  const auto weights = [&] {
    return pipeline.weights<SLOT_BYTES>(arguments, state.index, first_slot);
  };
  const auto leave_stage = [&] {
    pipeline.release(state.index, arguments.schedule.cluster_size);
    state.advance(arguments.stages);
  };
  // With `finish` inside the loop, the compiler would wait for wgmmas that it need not.
#pragma unroll 1
  for (int left = matrix.k_tiles;; leave_stage()) {
    pipeline.full[state.index].wait(state.parity);
    mainloop.multiply(weights(), pipeline.input(arguments, state.index));
    if (!--left) break;
  }
  mainloop.finish(weights());
  leave_stage();

  if constexpr (Gemm::HAS_BIAS) add_biases<Gemm>(mainloop.sums, matrix, item.expert, m_tile);
  if constexpr (same_type<typename Gemm::Output, StretchedFloat16>) {
    StretchedFloat16::squeeze(mainloop.sums);
  }
  if constexpr (Gemm::ROLE == Role::gate_up) {
    store_quantized_hidden<Gemm>(mainloop.sums, pipeline, arguments, item, m_tile, first_token);
  } else if (first_token < item.tokens) {
    store_results<Gemm>(mainloop.sums, pipeline, arguments, item, m_tile, first_token);
  }
}

template <class Gemm, int SLOT_BYTES>
__forceinline__ void multiply_w8a8_item(Pipeline& pipeline, const GroupedArguments& arguments,
                                        const WorkItem& item, PipelineState& state) {
  const Matrix& matrix = problem_of<Gemm>(arguments).matrix;
  const bool few_tokens = __shfl_sync(ALL_LANES, item.tokens, 0) <= 64;
  const int first_slot = few_tokens ? 2 * consumer_index() : 0;
  const int first_token = 16 * warp_index() - 32 * first_slot;
  const int end = __shfl_sync(ALL_LANES, item.end_m_tile, 0);
  for (int first = __shfl_sync(ALL_LANES, item.first_m_tile, 0); first < end; first += 4) {
    const int m_tile = first + first_slot;
    if (m_tile >= end) {
      for (int left = matrix.k_tiles; left--; state.advance(arguments.stages)) {
        pipeline.full[state.index].wait(state.parity);
        pipeline.release(state.index, arguments.schedule.cluster_size);
      }
    } else if (few_tokens || end - m_tile <= 2) {
      multiply_w8a8_pass<Gemm, SLOT_BYTES, 2>(pipeline, arguments, item, m_tile, first_slot,
                                              first_token, state);
    } else {
      multiply_w8a8_pass<Gemm, SLOT_BYTES, 4>(pipeline, arguments, item, m_tile, 0, first_token,
                                              state);
    }
  }
}
