// The grouped GEMM's consumers for large and busy experts with 4-bit weights. Two warpgroups
// take a pair of M tiles each, and dequantize one while the other is multiplied. They have the
// registers for N tiles of 160, so weights are dequantized fewer times than by four.
#pragma once

#include "grouped_epilogue.cuh"
#include "grouped_mainloop.cuh"

// The compiler serializes wgmmas that are in flight at the end of a loop. So each K tile's are
// waited for, but only after the next one's first operands have been read.
template <class Gemm, int SLOT_BYTES, int TILE_N>
__forceinline__ void multiply_pair(float (&sums)[2][TILE_N / 2], Pipeline& pipeline,
                                   const GroupedArguments& arguments, PipelineState& state) {
  using Format = typename Gemm::Format;
  constexpr int BATCH = TILE_N > 144 ? 2 : 4;  // as many steps as the registers allow
  const int consumer = consumer_index();
  uint32 operands[2][BATCH][4];
  Dequantizer<Format, typename Gemm::Input> dequantizers[2];
  const auto dequantize = [&](int own, int step) {
    const Shared k_tile = pipeline.weights<SLOT_BYTES>(arguments, state.index, consumer + 2 * own);
    dequantize_steps<Gemm>(operands[own], dequantizers[own], weights_of_thread<Format>(k_tile),
                           step);
  };
  pipeline.full[state.index].wait(state.parity);
  dequantize(0, 0);
  int left = problem_of<Gemm>(arguments).matrix.k_tiles;
#pragma unroll 1
  do {
    const int stage = state.index;
    const Shared input = pipeline.input(arguments, stage);
#pragma unroll
    for (int step = 0; step < Format::STEPS; step += BATCH) {
      start_steps<Gemm, TILE_N>(sums[0], operands[0], input, step);
      if (step) wgmma_wait<1>();
      dequantize(1, step);
      start_steps<Gemm, TILE_N>(sums[1], operands[1], input, step);
      wgmma_wait<1>();
      if (step + BATCH < Format::STEPS) dequantize(0, step + BATCH);
    }
    if (--left) state.advance(arguments.stages);  // or else the last is read again, to no effect
    pipeline.full[state.index].wait(state.parity);
    dequantize(0, 0);
    wgmma_wait<0>(sums[0]), wgmma_wait<0>(sums[1]);
    pipeline.release(stage, arguments.schedule.cluster_size);
  } while (left);
  state.advance(arguments.stages);
}

// Where the item has fewer M tiles, the last sums are of stale bytes, and not stored.
template <class Gemm, int SLOT_BYTES, int TILE_N>
__forceinline__ void multiply_paired_item(Pipeline& pipeline, const GroupedArguments& arguments,
                                          const WorkItem& item, PipelineState& state) {
  const int consumer = consumer_index(), end = __shfl_sync(ALL_LANES, item.end_m_tile, 0);
  for (int first = __shfl_sync(ALL_LANES, item.first_m_tile, 0); first < end; first += 4) {
    float sums[2][TILE_N / 2] = {};
    multiply_pair<Gemm, SLOT_BYTES, TILE_N>(sums, pipeline, arguments, state);
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const int m_tile = first + consumer + 2 * own;
      if (m_tile >= end) continue;
      const float2 scales = load_row_scales<Gemm>(problem_of<Gemm>(arguments).matrix, item, m_tile);
      store_m_tile<Gemm, TILE_N>(sums[own], scales, pipeline, arguments, item, m_tile);
    }
  }
}
