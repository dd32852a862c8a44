// The grouped GEMM's epilogue: reducing split-K, and storing hidden values or results.
#pragma once

#include "grouped_pipeline.cuh"

// Consumers are the CTA's first warpgroups.
inline int consumer_index() { return warp_index() / 4; }
inline void synchronize_consumer(int consumer) { synchronize(1 + consumer, 128); }

// Adds up the sums of warpgroups that split an M tile's K, in the first of them.
template <int TILE_N>
inline void reduce_split_k(float (&sums)[TILE_N / 2], Pipeline& pipeline, int consumer,
                           int split_k) {
  constexpr int VECTORS = TILE_N % 16 ? 1 : 2;
  Barrier& barrier =
      split_k == CONSUMERS ? pipeline.quad_reduction : pipeline.pair_reductions[consumer / 2];
  const int thread = threadIdx.x % 128;
  const bool leads = (consumer & (split_k - 1)) == 0;
  const auto staged = [&](int owner, int vector) -> float4& {
    return reinterpret_cast<float4&>(pipeline.staging[owner][128 * vector + thread]);
  };
#pragma unroll
  for (int first = 0; first < TILE_N / 2; first += 4 * VECTORS) {
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) {
      const float* own = sums + first + 4 * vector;
      if (!leads) staged(consumer, vector) = {own[0], own[1], own[2], own[3]};
    }
    barrier.arrive(), barrier.wait(0);
#pragma unroll 1
    for (int other = 1; leads && other < split_k; ++other) {
#pragma unroll
      for (int vector = 0; vector < VECTORS; ++vector) {
        const float4 more = staged(consumer + other, vector);
        float* own = sums + first + 4 * vector;
        own[0] += more.x, own[1] += more.y, own[2] += more.z, own[3] += more.w;
      }
    }
    barrier.arrive(), barrier.wait(1);
  }
}

// The global scales of a thread's two rows, if the format has them and the item has this M tile.
template <class Gemm>
inline float2 load_row_scales(const Matrix& matrix, const WorkItem& item, int m_tile) {
  if (!Gemm::Format::HAS_ROW_SCALES || m_tile >= item.end_m_tile) return {1, 1};
  const int warp_tile = 4 * m_tile + threadIdx.x % 128 / 32;
  return Gemm::row_scales(matrix, item.expert, warp_tile)[lane_index() / 4];
}

// Scales a thread's two rows and adds their biases.
template <class Gemm, int COUNT>
inline void finish_sums(float (&sums)[COUNT], float2 scales, const Matrix& matrix, int expert,
                        int warp_tile) {
#pragma unroll
  for (int index = 0; index < COUNT; ++index) sums[index] *= index % 4 < 2 ? scales.x : scales.y;
  if constexpr (Gemm::HAS_BIAS) {
    const float biases[2] = {Gemm::bias(matrix, expert, warp_tile, 0),
                             Gemm::bias(matrix, expert, warp_tile, 1)};
#pragma unroll
    for (int index = 0; index < COUNT; ++index) sums[index] += biases[index / 2 % 2];
  }
  if constexpr (same_type<typename Gemm::Output, StretchedFloat16>) {
    StretchedFloat16::squeeze(sums);
  }
}

template <class Gemm>
inline uint32 output_pair(const float* tile, int half) {
  return Gemm::Output::pair(Gemm::output(tile, half, 0), Gemm::output(tile, half, 1));
}

// An N tile is [row / 8][token / 8][8 rows][8 tokens]. A warp's 8 rows by 8 tokens are thus already
// one of the core matrices that down's wgmma reads.
template <class Gemm, int TILE_N>
inline void store_hidden(const float (&sums)[TILE_N / 2], const GroupedArguments& arguments,
                         const WorkItem& item, int warp_tile) {
  constexpr int HALVES = 2 / Gemm::PARTS;
  uint8* tile = arguments.hidden + 2 * int64(item.start) * arguments.hidden_rows;
  uint32* to = reinterpret_cast<uint32*>(tile) + (warp_tile * HALVES * 4 * TILE_N + lane_index());
#pragma unroll
  for (int half = 0; half < HALVES; ++half) {
#pragma unroll
    for (int block = 0; block < TILE_N / 8; ++block) {
      to[half * 4 * TILE_N + block * 32] = output_pair<Gemm>(sums + 4 * block, half);
    }
  }
}

// In 8 bits, an N tile's K tile is codes [token / 8][column / 16][8 tokens][16], and then scales.
struct HiddenTile {
  uint8* first;
  float* scales;

  HiddenTile(const GroupedArguments& arguments, const WorkItem& item, int k_tile) {
    first = arguments.hidden + 2 * int64(item.start) * arguments.hidden_rows +
            k_tile * item.tile_n * QUANTIZED_TOKEN_BYTES;
    scales = reinterpret_cast<float*>(first + item.tile_n * QUANTIZED_TILE_K);
  }
  uint8* codes(int token) const { return first + token / 8 * 1024 + token % 8 * 16; }
};

// Transposes through shared memory, 32 tokens at a time, so that each token gets a whole line.
template <class Gemm, int TILE_N>
inline void store_rows(const float (&sums)[TILE_N / 2], Pipeline& pipeline,
                       const GroupedArguments& arguments, const WorkItem& item, int m_tile) {
  const int consumer = consumer_index(), thread = threadIdx.x % 128, lane = lane_index();
  const int row = thread / 8, column = m_tile * 64 + thread % 8 * 8;
  const Shared staging = shared_address(pipeline.staging[consumer]);
  const Shared write_at =
      staging + lane % 8 * 128 + ((thread / 32 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
  const Shared read_at = staging + row * 128 + (thread % 8 ^ row % 8) * 16;
  const int tokens = column < arguments.pitch ? item.tokens - row : 0;
  uint8* to = arguments.y + 2 * (int64(item.start + row) * arguments.pitch + column);
#pragma unroll
  for (int first = 0; first < TILE_N; first += 32) {
#pragma unroll
    for (int token = first; token < min(first + 32, TILE_N); token += 8) {
      stmatrix_transposed(write_at + token % 32 * 128, output_pair<Gemm>(sums + token / 2, 0),
                          output_pair<Gemm>(sums + token / 2, 1));
    }
    synchronize_consumer(consumer);
#pragma unroll
    for (int token = first; token < min(first + 32, TILE_N); token += 16) {
      if (token >= tokens) continue;
      *reinterpret_cast<uint4*>(to + 2 * token * arguments.pitch) =
          load_vector(read_at + token % 32 * 128);
    }
    synchronize_consumer(consumer);
  }
}

// With 16-bit activations, all that follows an M tile's mainloop.
template <class Gemm, int TILE_N>
__forceinline__ void store_m_tile(float (&sums)[TILE_N / 2], float2 row_scales, Pipeline& pipeline,
                                  const GroupedArguments& arguments, const WorkItem& item,
                                  int m_tile) {
  const int warp_tile = 4 * m_tile + threadIdx.x % 128 / 32;
  row_scales = {row_scales.x * Gemm::RESULT_UNIT, row_scales.y * Gemm::RESULT_UNIT};
  finish_sums<Gemm>(sums, row_scales, problem_of<Gemm>(arguments).matrix, item.expert, warp_tile);
  if constexpr (Gemm::ROLE == Role::gate_up) {
    store_hidden<Gemm, TILE_N>(sums, arguments, item, warp_tile);
  } else {
    store_rows<Gemm, TILE_N>(sums, pipeline, arguments, item, m_tile);
  }
}
