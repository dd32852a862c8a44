// The grouped GEMM's producer warps: one loads weights by TMA, and two load the input.
#pragma once

#include "grouped_pipeline.cuh"
#include "warp_mma.cuh"

// Stages left in an item when the next is drawn: enough to hide the time that drawing takes.
constexpr int LEAD_STAGES = 7;

// Each of the first lanes loads one M tile's K tile. In a cluster, each CTA multicasts half.
template <class Format, int SLOT_BYTES>
inline void load_weights(Pipeline& pipeline, const GroupedArguments& arguments,
                         const Problem& problem, const WorkItem& item, PipelineState& state) {
  const int lane = lane_index(), k_tiles = problem.matrix.k_tiles, end_m_tile = item.end_m_tile;
  const int own_m_tile = lane >> (problem.split_k >> 1), own_k_tile = lane & (problem.split_k - 1);
  const uint8* expert = problem.matrix.of(item.expert);
  const uint64 policy =
      arguments.spares_cache && !item.shares_weights ? EVICT_FIRST : EVICT_NORMALLY;
  int left = ceil_divide(end_m_tile - item.first_m_tile, problem.side_by_side()) *
             ceil_divide(k_tiles, problem.split_k);
  const int lead = min(left, LEAD_STAGES);
  for (int m_tile = item.first_m_tile; m_tile < end_m_tile; m_tile += problem.side_by_side()) {
    const uint8* from =
        expert + int64((m_tile + own_m_tile) * k_tiles + own_k_tile) * Format::K_TILE_BYTES;
    for (int k_tile = 0; k_tile < k_tiles;
         k_tile += problem.split_k, state.advance(arguments.stages)) {
      if (left-- == lead && lane == 0) pipeline.running_out.arrive();
      const bool copies =
          lane < CONSUMERS && m_tile + own_m_tile < end_m_tile && k_tile + own_k_tile < k_tiles;
      const int count = __popc(__ballot_sync(ALL_LANES, copies));
      Barrier& full = pipeline.full[state.index];
      pipeline.empty[state.index].wait(state.parity ^ 1);
      if (lane == 0) full.arrive_expecting(count * Format::K_TILE_BYTES);
      __syncwarp();
      const Shared to = pipeline.weights<SLOT_BYTES>(arguments, state.index, lane);
      const uint8* source = from + k_tile * Format::K_TILE_BYTES;
      if (arguments.schedule.cluster_size == 1) {
        if (copies) tma_load(to, source, Format::K_TILE_BYTES, full, policy);
      } else if (copies && lane % 2 == blockIdx.x % 2) {
        tma_load_multicast(to, source, Format::K_TILE_BYTES, full, policy);
      }
    }
  }
}

// Copies the N tile's rows of x as swizzled slabs. A thread keeps its rows' addresses in registers:
// the tensor cores read shared memory at full rate, so looking them up would starve the pipeline.
template <class Format, int LARGEST_N>
inline void gather_tokens(Pipeline& pipeline, const GroupedArguments& arguments,
                          const WorkItem& item, const uint32* row_offsets, PipelineState& state) {
  constexpr int STRIDE = GATHER_THREADS / 8, ROWS = LARGEST_N / STRIDE, SLABS = Format::TILE_K / 64;
  const Problem& problem = arguments.first;
  const int first_row = threadIdx.x % GATHER_THREADS / 8, vector = threadIdx.x % 8;
  const int tile_n = __shfl_sync(ALL_LANES, item.tile_n, 0), k_tiles = problem.matrix.k_tiles;
  const int passes = __shfl_sync(
      ALL_LANES, ceil_divide(item.end_m_tile - item.first_m_tile, problem.side_by_side()), 0);
  const int rows = item.tokens - first_row;
  for (int pass = 0; pass < passes; ++pass) {
    const uint8* from[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      from[row] = arguments.x + (row_offsets[first_row + row * STRIDE] + vector * 16);
    }
    int columns_left = arguments.columns - vector * 8;
    for (int first = 0; first < k_tiles;
         first += problem.split_k, state.advance(arguments.stages)) {
      pipeline.empty[state.index].wait(state.parity ^ 1);
      Shared to = pipeline.input(arguments, state.index) + swizzled(first_row, vector);
#pragma unroll 1
      for (int k_tile = first; k_tile < min(first + problem.split_k, k_tiles); ++k_tile) {
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
          if ((row == 2 || row == 8) && row * STRIDE >= tile_n) break;  // few branches: each stalls
#pragma unroll
          for (int slab = 0; slab < SLABS; ++slab) {
            if (row * STRIDE >= rows) continue;
            cp_async_or_zero(to + slab * tile_n * 128 + row * STRIDE * 128, from[row] + slab * 128,
                             slab * 64 < columns_left);
          }
          from[row] += 2 * Format::TILE_K;
          asm("" : "+l"(from[row]));  // or all rows would share one register, and wait for it
        }
        to += SLABS * tile_n * 128, columns_left -= Format::TILE_K;
      }
      pipeline.full[state.index].arrive_after_cp_async();
    }
  }
}

// The same for 8-bit rows, which are padded to whole K tiles. The tokens' scales follow their slab.
// Here a stage is half as long, and its instructions hold up the consumers', so the addresses move
// only once for several K tiles. Rows past the last token repeat the first of x.
inline void gather_quantized(Pipeline& pipeline, const GroupedArguments& arguments,
                             const WorkItem& item, const uint32* row_offsets,
                             PipelineState& state) {
  constexpr int STRIDE = GATHER_THREADS / 8, ROWS = REGISTER_TILE_N / STRIDE, UNROLLED = 4;
  const int thread = threadIdx.x % GATHER_THREADS, first_row = thread / 8, vector = thread % 8;
  const int tile_n = __shfl_sync(ALL_LANES, item.tile_n, 0), tokens = item.tokens;
  for (int m_tile = item.first_m_tile; m_tile < item.end_m_tile; m_tile += CONSUMERS) {
    const uint8* from[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      from[row] = arguments.x + (row_offsets[first_row + row * STRIDE] + vector * 16);
    }
    const uint8* scales[2] = {arguments.x_scales + row_offsets[thread] / 32,
                              arguments.x_scales + row_offsets[thread + GATHER_THREADS] / 32};
    for (int left = arguments.first.matrix.k_tiles; left > 0; left -= UNROLLED) {
#pragma unroll
      for (int k_tile = 0; k_tile < UNROLLED; ++k_tile, state.advance(arguments.stages)) {
        if (k_tile == left) break;
        pipeline.empty[state.index].wait(state.parity ^ 1);
        const Shared input = pipeline.input(arguments, state.index);
        const auto copy = [&](int row) {
          cp_async(input + swizzled(first_row, vector) + row * STRIDE * 128,
                   from[row] + k_tile * QUANTIZED_TILE_K);
        };
        if (tile_n == REGISTER_TILE_N) {
#pragma unroll
          for (int row = 0; row < ROWS; ++row) copy(row);
        } else {
#pragma unroll
          for (int row = 0; row < ROWS - 1; ++row) {
            if ((row == 2 || row == 8) && row * STRIDE >= tile_n) break;
            if (row * STRIDE < tile_n) copy(row);
          }
        }
#pragma unroll
        for (int each = 0, token = thread; each < 2; ++each, token += GATHER_THREADS) {
          if (token >= tokens) continue;
          cp_async_word(input + tile_n * QUANTIZED_TILE_K + 4 * token, scales[each] + 4 * k_tile);
        }
        pipeline.full[state.index].arrive_after_cp_async();
      }
#pragma unroll
      for (const uint8*& row : from) row += UNROLLED * QUANTIZED_TILE_K;
      scales[0] += UNROLLED * 4, scales[1] += UNROLLED * 4;
    }
  }
}

// Gate and up wrote each N tile as down reads it, so a stage's input is one TMA load.
template <int TOKEN_BYTES>
inline void load_hidden(Pipeline& pipeline, const GroupedArguments& arguments, const WorkItem& item,
                        PipelineState& state) {
  const Problem& problem = arguments.second;
  const int k_tile_bytes = TOKEN_BYTES * item.tile_n, k_tiles = problem.matrix.k_tiles;
  const uint8* tile = arguments.hidden + 2 * int64(item.start) * arguments.hidden_rows;
  const bool copies = threadIdx.x % GATHER_THREADS == 0;
  if (copies) fence_async_proxy();
  for (int m_tile = item.first_m_tile; m_tile < item.end_m_tile; m_tile += problem.side_by_side()) {
    for (int k_tile = 0; k_tile < k_tiles;
         k_tile += problem.split_k, state.advance(arguments.stages)) {
      Barrier& full = pipeline.full[state.index];
      pipeline.empty[state.index].wait(state.parity ^ 1);
      if (copies) {
        const int bytes = min(problem.split_k, k_tiles - k_tile) * k_tile_bytes;
        full.arrive_expecting(bytes);
        tma_load(pipeline.input(arguments, state.index), tile + k_tile * k_tile_bytes, bytes, full,
                 EVICT_NORMALLY);
      } else {
        full.arrive();
      }
      __syncwarp();
    }
  }
}
