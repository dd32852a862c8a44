// The grouped GEMM's consumers and their epilogue, where weights and activations both have 8 bits.
//
// Promoting takes a second set of sums, so there are two warpgroups with twice the registers. Each
// takes 64 tokens of the N tile, times all four M tiles of a stage. For gate and up that is one K
// tile of down, so four lanes hold all of a token's values in it, and quantize them at once.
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

template <class Gemm, int COUNT>
inline void store_quantized_hidden(const float (&sums)[COUNT], const GroupedArguments& arguments,
                                   const WorkItem& item, int m_tile, int first_token) {
  constexpr int PARTS = Gemm::PARTS, VALUES = QUANTIZED_TILE_K / 4;
  const int lane = lane_index();
#pragma unroll
  for (int group = 0; group < COUNT / (2 * PARTS * VALUES); ++group) {
    const int first = group * 2 * PARTS * VALUES;
    const HiddenTile tile(arguments, item, m_tile / (2 * PARTS) + group);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int run = first_token + 8 * side;
      if (run >= item.tokens) continue;
      float values[VALUES];
#pragma unroll
      for (int each = 0; each < VALUES; ++each) {
        const float* gate = sums + first + each / 2 * 4 * PARTS + 2 * side + each % 2;
        values[each] = Gemm::hidden(gate[0], gate[4 * (PARTS - 1)]);
      }
      const GroupQuantizer<typename Gemm::Quantized, 4> quantizer(values);
      uint32* codes = reinterpret_cast<uint32*>(tile.codes(run)) + lane;
#pragma unroll
      for (int word = 0; word < VALUES / 4; ++word) {
        codes[32 * word] = quantizer.word(values + 4 * word, values + 4 * word + 2);
      }
      if (lane % 4 == 0) tile.scales[run + lane / 4] = quantizer.scale;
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
  const int warp = first_token / 16;
  const Shared staging = shared_address(pipeline.staging[warp / 4 + (warp & 2)]) + warp % 2 * 2048;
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

// Where the item has fewer M tiles than `M_TILES`, the last sums are of stale bytes, and not
// stored.
template <class Gemm, int SLOT_BYTES, int M_TILES>
inline void multiply_w8a8_pass(Pipeline& pipeline, const GroupedArguments& arguments,
                               const WorkItem& item, int m_tile, PipelineState& state) {
  const Matrix& matrix = (Gemm::ROLE == Role::down ? arguments.second : arguments.first).matrix;
  const int first_token = 16 * warp_index(), tile_n = __shfl_sync(ALL_LANES, item.tile_n, 0);
  W8A8Mainloop<Gemm, M_TILES, SLOT_BYTES> mainloop(tile_n, first_token);
  for (int left = matrix.k_tiles; left--; state.advance(arguments.stages)) {
    const Shared weights = pipeline.weights<SLOT_BYTES>(arguments, state.index, 0);
    pipeline.full[state.index].wait(state.parity);
    mainloop.multiply(weights, pipeline.input(arguments, state.index));
    if (Gemm::SCALING == Scaling::rows && !left) mainloop.scale_rows(weights);
    pipeline.release(state.index, arguments.schedule.cluster_size);
  }
  if (first_token >= tile_n) return;

  if constexpr (Gemm::HAS_BIAS) add_biases<Gemm>(mainloop.sums, matrix, item.expert, m_tile);
  if constexpr (same_type<typename Gemm::Output, StretchedFloat16>) {
    StretchedFloat16::squeeze(mainloop.sums);
  }
  if constexpr (Gemm::ROLE == Role::gate_up) {
    store_quantized_hidden<Gemm>(mainloop.sums, arguments, item, m_tile, first_token);
  } else {
    store_results<Gemm>(mainloop.sums, pipeline, arguments, item, m_tile, first_token);
  }
}

template <class Gemm, int SLOT_BYTES>
inline void multiply_w8a8_item(Pipeline& pipeline, const GroupedArguments& arguments,
                               const WorkItem& item, PipelineState& state) {
  const Matrix& matrix = (Gemm::ROLE == Role::down ? arguments.second : arguments.first).matrix;
  const bool has_tokens = 64 * (warp_index() / 4) < __shfl_sync(ALL_LANES, item.tokens, 0);
  const int end = __shfl_sync(ALL_LANES, item.end_m_tile, 0);
  for (int m_tile = __shfl_sync(ALL_LANES, item.first_m_tile, 0); m_tile < end; m_tile += 4) {
    if (!has_tokens) {
      for (int left = matrix.k_tiles; left--; state.advance(arguments.stages)) {
        pipeline.full[state.index].wait(state.parity);
        pipeline.release(state.index, arguments.schedule.cluster_size);
      }
    } else if (Gemm::PARTS == 2 || end - m_tile > 2) {
      multiply_w8a8_pass<Gemm, SLOT_BYTES, 4>(pipeline, arguments, item, m_tile, state);
    } else if constexpr (Gemm::PARTS == 1) {
      multiply_w8a8_pass<Gemm, SLOT_BYTES, 2>(pipeline, arguments, item, m_tile, state);
    }
  }
}
