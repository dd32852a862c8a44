// The persistent grouped GEMM: both GEMMs of a layer, or a dense one, for any number of tokens.
//
// One warp-specialized CTA stays on each multiprocessor and draws work items, gate and up's ahead
// of down's. Down waits for its own N tile only, and loads its weights meanwhile, so memory never
// idles between the two. Each N tile is multiplied at its own size, from 8 tokens to 160.
#pragma once

#include "grouped_consumers.cuh"
#include "grouped_producers.cuh"
#include "grouped_scheduler.cuh"
#include "paired_consumers.cuh"
#include "w4a8_consumers.cuh"
#include "w8a8_consumers.cuh"

// N is part of the wgmma instruction, so each size has its own copy of the mainloop.
template <class Gemm, int SLOT_BYTES, int LARGEST_N, int TILE_N = 8>
__forceinline__ void multiply_any_item(Pipeline& pipeline, const GroupedArguments& arguments,
                                       const WorkItem& item, int tile_n, PipelineState& state) {
  if (TILE_N == LARGEST_N || tile_n == TILE_N) {
    if constexpr (LARGEST_N == MAX_TILE_N) {
      multiply_paired_item<Gemm, SLOT_BYTES, TILE_N>(pipeline, arguments, item, state);
    } else {
      multiply_item<Gemm, SLOT_BYTES, TILE_N>(pipeline, arguments, item, state);
    }
  } else if constexpr (TILE_N < LARGEST_N) {
    multiply_any_item<Gemm, SLOT_BYTES, LARGEST_N, tile_n_for(TILE_N + 1)>(pipeline, arguments,
                                                                           item, tile_n, state);
  }
}

template <class Gemm, int SLOT_BYTES, int LARGEST_N>
__forceinline__ void consume(Pipeline& pipeline, const GroupedArguments& arguments,
                             const WorkItem& item, int tile_n, PipelineState& state) {
  if constexpr (Gemm::W8A8) {
    multiply_w8a8_item<Gemm, SLOT_BYTES>(pipeline, arguments, item, state);
  } else if constexpr (Gemm::QUANTIZED) {
    multiply_any_w4a8_item<Gemm, SLOT_BYTES>(pipeline, arguments, item, tile_n, state);
  } else {
    multiply_any_item<Gemm, SLOT_BYTES, LARGEST_N>(pipeline, arguments, item, tile_n, state);
  }
}

// Routing takes a few microseconds, in which the first experts' weights can be on their way.
template <class Format>
inline void warm_cache(const GroupedArguments& arguments) {
  const Matrix& matrix = arguments.first.matrix;
  const int m_tile = blockIdx.x + lane_index() * gridDim.x;
  if (m_tile < arguments.warm_m_tiles) {
    const int expert = m_tile / arguments.first.m_tiles, within = m_tile % arguments.first.m_tiles;
    const int64 offset = int64(within) * matrix.k_tiles * Format::K_TILE_BYTES;
    tma_prefetch(matrix.of(expert) + offset, arguments.warm_bytes);
  }
}

// WARPGROUPS counts the consumers. For a dense layer, `Second` repeats `First` and is not used.
// Left as a call, which the compiler chooses once the code is large, each wgmma would wait for the
// one before.
template <class First, class Second, int WARPGROUPS>
__forceinline__ void grouped_gemm(const GroupedArguments& arguments) {
  using FirstFormat = typename First::Format;
  using SecondFormat = typename Second::Format;
  constexpr bool DENSE = First::ROLE == Role::dense, QUANTIZED = First::QUANTIZED;
  constexpr int CONSUMER_WARPS = 4 * WARPGROUPS;
  constexpr int SLOT_BYTES = larger(FirstFormat::K_TILE_BYTES, SecondFormat::K_TILE_BYTES);
  constexpr int LARGEST_N = WARPGROUPS == 2 && !QUANTIZED               ? MAX_TILE_N
                            : First::FROM_SHARED && Second::FROM_SHARED ? SHARED_TILE_N
                                                                        : REGISTER_TILE_N;
  extern __shared__ Pipeline dynamic_shared[];
  Pipeline& pipeline = dynamic_shared[0];
  const int warp = warp_index();
  if (warp == 1) warm_cache<FirstFormat>(arguments);
  pipeline.initialize(WARPGROUPS, arguments.schedule.cluster_size);
  pdl_wait();
  pdl_launch_dependents();

  PipelineState state;
  if (warp < CONSUMER_WARPS) {
    claim_registers<WARPGROUPS == 2 ? 224 : 104>();
    pipeline.for_each_item(
        pipeline.posted, [&](const WorkItem& item, int) __attribute__((always_inline)) {
          const int tile_n = __shfl_sync(ALL_LANES, item.tile_n, 0);
          if (DENSE || __shfl_sync(ALL_LANES, item.problem, 0) == 0) {
            consume<First, SLOT_BYTES, LARGEST_N>(pipeline, arguments, item, tile_n, state);
          } else if constexpr (!DENSE) {
            consume<Second, SLOT_BYTES, LARGEST_N>(pipeline, arguments, item, tile_n, state);
          }
        });
    // The partner's consumers may still be signalling this CTA's barriers.
    if (arguments.schedule.cluster_size == 2) cluster_arrive(), cluster_wait();
  } else {
    release_registers<WARPGROUPS == 2 ? 56 : 64>();
    if (warp == CONSUMER_WARPS) {
      schedule_items<First>(pipeline, arguments);
    } else if (warp == CONSUMER_WARPS + 1) {
      pipeline.for_each_item(pipeline.posted, [&](const WorkItem& item, int) {
        if (DENSE || item.problem == 0) {
          load_weights<FirstFormat, SLOT_BYTES>(pipeline, arguments, arguments.first, item, state);
        } else {
          load_weights<SecondFormat, SLOT_BYTES>(pipeline, arguments, arguments.second, item,
                                                 state);
        }
      });
    } else {
      pipeline.for_each_item(pipeline.unlocked, [&](const WorkItem& item, int slot) {
        const uint32* rows = pipeline.row_offsets[slot];
        if (!DENSE && item.problem) {
          constexpr int TOKEN_BYTES = QUANTIZED ? QUANTIZED_TOKEN_BYTES : 2 * SecondFormat::TILE_K;
          load_hidden<TOKEN_BYTES>(pipeline, arguments, item, state);
        } else if constexpr (QUANTIZED) {
          gather_quantized(pipeline, arguments, item, rows, state);
        } else {
          gather_tokens<FirstFormat, LARGEST_N>(pipeline, arguments, item, rows, state);
        }
      });
    }
  }
}
