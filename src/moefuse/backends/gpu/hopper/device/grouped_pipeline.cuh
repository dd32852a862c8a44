// What the grouped GEMM's warps share: its arguments, a queue of work items and a ring of stages.
#pragma once

#include "gemm.cuh"
#include "tiles.cuh"

constexpr int CONSUMERS = 4;  // warpgroups, at most; a stage holds this many K tiles of weights
constexpr int GATHER_THREADS = 64;  // which load the input
constexpr int MAX_STAGES = 8;
constexpr int QUEUED_ITEMS = 4;

// One GEMM of a layer, and how it is cut into work items.
struct Problem {
  Matrix matrix;
  int m_tiles;
  int split_k;       // warpgroups that share an M tile, each taking every `split_k`th K tile
  int item_m_tiles;  // a multiple of the M tiles that run side by side
  int row_items;     // for each N tile

  int side_by_side() const { return CONSUMERS >> (split_k >> 1); }
};

struct GroupedArguments {
  Schedule schedule;
  const uint8* x;
  const uint8* x_scales;  // where x has 8 bits
  uint8* hidden;          // each N tile as down's mainloop reads it, in room for 16-bit values
  uint8* y;               // [sorted slots, pitch]
  Problem first, second;  // a dense layer has only the first
  int tokens;
  int columns;  // of x; like the next two, a multiple of 8
  int hidden_rows;
  int pitch;
  int stages;
  int input_bytes;   // in a stage
  int warm_m_tiles;  // this many have their first `warm_bytes` prefetched during routing
  int warm_bytes;
  int spares_cache;  // weights that are read once leave the L2 cache first
  int head_start;    // cluster tiles of gate and up before down begins
  int halved_items;  // down's last ones are cut in two, so that the CTAs end closer together
};

template <class Gemm>
inline const Problem& problem_of(const GroupedArguments& arguments) {
  return Gemm::ROLE == Role::down ? arguments.second : arguments.first;
}

// Some M tiles of one expert, times one N tile.
struct WorkItem {
  int tile_n;  // 0 ends the kernel
  int problem;
  int expert;
  int tile;
  int start;
  int tokens;
  int first_m_tile;
  int end_m_tile;
  bool shares_weights;  // with other clusters
};

// A position in a ring of barriers, with the parity of the current phase.
struct PipelineState {
  int index = 0, parity = 0;

  void advance(int length) {
    if (++index == length) index = 0, parity ^= 1;
  }
};

// Every thread that read a stage arrives for itself: compute-sanitizer can follow neither one
// arrival for each warp nor named barriers among several warpgroups.
struct alignas(1024) Pipeline {
  uint4 staging[CONSUMERS][256];  // of two consumers, each owns every other one
  Barrier full[MAX_STAGES], empty[MAX_STAGES];
  Barrier posted[QUEUED_ITEMS];    // the item is known, so its weights can be copied
  Barrier unlocked[QUEUED_ITEMS];  // and so can its input
  Barrier retired[QUEUED_ITEMS];
  Barrier running_out;
  Barrier pair_reductions[2], quad_reduction;  // for warpgroups that share an M tile
  Barrier number_sent[QUEUED_ITEMS];           // in a cluster of two
  int numbers[QUEUED_ITEMS];
  WorkItem items[QUEUED_ITEMS];
  uint32 row_offsets[QUEUED_ITEMS][ceil_divide(MAX_TILE_N, 32) * 32];  // of an item's tokens in x

  // For the whole CTA.
  void initialize(int consumers, int cluster_size) {
    const int index = threadIdx.x;
    if (index < MAX_STAGES) {
      full[index].initialize(1 + GATHER_THREADS);
      empty[index].initialize(128 * consumers * cluster_size);
    }
    if (index < QUEUED_ITEMS) {
      posted[index].initialize(1);
      number_sent[index].initialize(1);
      unlocked[index].initialize(32);
      retired[index].initialize(128 * consumers + 32 + GATHER_THREADS);
    }
    if (index < 2) pair_reductions[index].initialize(256);
    if (index == 0) running_out.initialize(1), quad_reduction.initialize(128 * CONSUMERS);
    fence_async_proxy();
    __syncthreads();
    if (cluster_size == 2) cluster_arrive(), cluster_wait();
  }

  // For a consumer. In a cluster either CTA multicasts into both, so both must hear of it.
  void release(int stage, int cluster_size) {
    empty[stage].arrive();
    if (cluster_size == 2) arrive_in_cta(empty[stage], ~blockIdx.x & 1);
  }

  // The stages follow this structure: all inputs, whose swizzle needs the alignment, then weights.
  Shared input(const GroupedArguments& arguments, int stage) const {
    return shared_address(this + 1) + stage * arguments.input_bytes;
  }
  template <int K_TILE_BYTES>
  Shared weights(const GroupedArguments& arguments, int stage, int consumer) const {
    return input(arguments, arguments.stages) + (stage * CONSUMERS + consumer) * K_TILE_BYTES;
  }

  // Runs `work(item, slot)` in a warp for each item, once `ready` says so.
  template <class Work>
  __forceinline__ void for_each_item(Barrier (&ready)[QUEUED_ITEMS], Work work) {
    for (PipelineState state;; state.advance(QUEUED_ITEMS)) {
      ready[state.index].wait(state.parity);
      if (items[state.index].tile_n == 0) return;
      work(items[state.index], state.index);
      retired[state.index].arrive();
    }
  }
};
