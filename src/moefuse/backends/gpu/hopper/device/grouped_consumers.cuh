// The grouped GEMM's consumer warpgroups. Each dequantizes an M tile into registers and multiplies
// it by the N tile in shared memory; while one dequantizes, the others keep the tensor cores busy.
#pragma once

#include "grouped_epilogue.cuh"
#include "grouped_mainloop.cuh"

template <class Gemm, int SLOT_BYTES, int TILE_N>
__forceinline__ void multiply_item(Pipeline& pipeline, const GroupedArguments& arguments,
                                   const WorkItem& item, PipelineState& state) {
  const Problem& problem = problem_of<Gemm>(arguments);
  const int consumer = consumer_index(),
            split_k = 2 * TILE_N > REGISTER_TILE_N ? 1 : problem.split_k;
  const int own_m_tile = consumer >> (split_k >> 1), own_k_tile = consumer & (split_k - 1);
  for (int first = item.first_m_tile; first < item.end_m_tile; first += problem.side_by_side()) {
    const int m_tile = first + own_m_tile;
    const int own_end = m_tile < item.end_m_tile ? problem.matrix.k_tiles - own_k_tile : 0;
    const float2 row_scales = load_row_scales<Gemm>(problem.matrix, item, m_tile);
    float sums[TILE_N / 2] = {};
    for (int k_tile = 0; k_tile < problem.matrix.k_tiles;
         k_tile += split_k, state.advance(arguments.stages)) {
      pipeline.full[state.index].wait(state.parity);
      if (k_tile < own_end) {
        multiply_k_tile<Gemm, TILE_N>(
            sums, pipeline.weights<SLOT_BYTES>(arguments, state.index, consumer),
            pipeline.input(arguments, state.index) +
                own_k_tile * 2 * Gemm::Format::TILE_K * TILE_N);
      }
      pipeline.release(state.index, arguments.schedule.cluster_size);
    }
    if (m_tile >= item.end_m_tile) continue;
    if (split_k > 1) reduce_split_k<TILE_N>(sums, pipeline, consumer, split_k);
    if (own_k_tile) continue;
    store_m_tile<Gemm, TILE_N>(sums, row_scales, pipeline, arguments, item, m_tile);
  }
}
