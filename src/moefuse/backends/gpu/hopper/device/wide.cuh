// The wide kernel: both products of a layer, or a dense one, for any number of tokens.
//
// One block stays on each multiprocessor and draws work items, gate and up's ahead of down's.
// Down waits for its own tile only, and loads its weights meanwhile, so memory never idles between
// the two. Each tile is multiplied at its own width, from 8 tokens to 136.
#pragma once

#include "wide_consumers.cuh"
#include "wide_producers.cuh"
#include "wide_scheduler.cuh"

constexpr int WIDE_THREADS = 128 * (CONSUMERS + 1);

// Routing takes a few microseconds, in which the first experts' weights can be on their way.
template <class Format>
inline void warm_cache(const WideArguments& arguments) {
  const Matrix& matrix = arguments.first.matrix;
  const int strip = blockIdx.x + lane_index() * gridDim.x;
  if (strip < arguments.warm_strips) {
    const int expert = strip / arguments.first.strips, within = strip % arguments.first.strips;
    const int64 offset = int64(within) * matrix.pieces * Format::PIECE_BYTES;
    prefetch_to_cache(matrix.data + expert * matrix.expert_bytes + offset, arguments.warm_bytes);
  }
}

// For a dense layer, `Second` repeats `First` and is not used. Left as a call, which the compiler
// chooses once the code is large, each wgmma would wait for the one before.
template <class First, class Second>
__forceinline__ void wide_products(const WideArguments& arguments) {
  using FirstFormat = typename First::Format;
  using SecondFormat = typename Second::Format;
  constexpr bool DENSE = First::ROLE == Role::dense;
  constexpr int SLOT_BYTES = larger(FirstFormat::PIECE_BYTES, SecondFormat::PIECE_BYTES);
  constexpr int WIDEST = First::IN_PLACE && Second::IN_PLACE ? MAX_WIDTH : DECODED_WIDTH;
  extern __shared__ Pipeline dynamic_shared[];
  Pipeline& pipeline = dynamic_shared[0];
  const int warp = warp_index();
  if (warp == 1) warm_cache<FirstFormat>(arguments);
  pipeline.initialize(arguments.schedule.team);
  wait_for_earlier_kernels();
  let_next_kernel_start();

  Place place;
  if (warp < 4 * CONSUMERS) {
    claim_registers<104>();
    pipeline.for_each_item(pipeline.posted, [&](const Item& item, int) {
      const int width = __shfl_sync(ALL_LANES, item.width, 0);
      if (DENSE || __shfl_sync(ALL_LANES, item.phase, 0) == 0) {
        multiply_any_item<First, SLOT_BYTES, WIDEST>(pipeline, arguments, item, width, place);
      } else if constexpr (!DENSE) {
        multiply_any_item<Second, SLOT_BYTES, WIDEST>(pipeline, arguments, item, width, place);
      }
    });
    // The partner's consumers may still be signalling this block's barriers.
    if (arguments.schedule.team == 2) cluster_arrive(), cluster_wait();
  } else {
    release_registers<64>();
    if (warp == 4 * CONSUMERS) {
      schedule_items<DENSE>(pipeline, arguments);
    } else if (warp == 4 * CONSUMERS + 1) {
      pipeline.for_each_item(pipeline.posted, [&](const Item& item, int) {
        if (DENSE || item.phase == 0) {
          copy_weights<FirstFormat, SLOT_BYTES>(pipeline, arguments, arguments.first, item, place);
        } else {
          copy_weights<SecondFormat, SLOT_BYTES>(pipeline, arguments, arguments.second, item,
                                                 place);
        }
      });
    } else {
      pipeline.for_each_item(pipeline.unlocked, [&](const Item& item, int slot) {
        if (DENSE || item.phase == 0) {
          gather_tokens<FirstFormat, WIDEST>(pipeline, arguments, item, pipeline.row_offsets[slot],
                                             place);
        } else {
          copy_hidden<SecondFormat>(pipeline, arguments, item, place);
        }
      });
    }
  }
}
