// What the wide kernel's warps share: its arguments, a queue of work items and a ring of stages.
#pragma once

#include "product.cuh"
#include "tiles.cuh"

constexpr int CONSUMERS = 4;   // warpgroups; a stage holds one piece for each
constexpr int GATHERERS = 64;  // threads
constexpr int MAX_STAGES = 8;
constexpr int QUEUED_ITEMS = 4;

// One product of a layer, and how its work is cut.
struct Phase {
  Matrix matrix;
  int strips;
  int split;        // warpgroups that share a strip, each taking every `split`th piece
  int item_strips;  // a multiple of the strips that run side by side
  int row_items;    // for each tile

  int side_by_side() const { return CONSUMERS >> (split >> 1); }
};

struct WideArguments {
  Schedule schedule;
  const uint8* x;
  uint8* hidden;        // for each tile, [row / 8][token / 8][8 rows][8 tokens]
  uint8* y;             // [sorted slots, pitch]
  Phase first, second;  // a dense layer has only the first
  int tokens;
  int columns;  // of x; like the next two, a multiple of 8
  int hidden_rows;
  int pitch;
  int stages;
  int input_bytes;  // in a stage
  int warm_strips;  // the first `warm_bytes` of this many are prefetched before routing is known
  int warm_bytes;
  int spares_cache;  // weights that are read once leave the L2 cache first
  int head_start;    // turns of gate and up before down begins
};

// Some strips of one expert, times one tile.
struct Item {
  int width;  // 0 ends the kernel
  int phase;
  int expert;
  int tile;
  int start;
  int tokens;
  int first_strip;
  int end_strip;
  bool shares_weights;  // with other teams
};

// A place in a ring of barriers, with the parity of the current lap.
struct Place {
  int index = 0, parity = 0;

  void advance(int length) {
    if (++index == length) index = 0, parity ^= 1;
  }
};

// Every thread that read a place arrives for itself. One lane for each warp was no faster, and
// compute-sanitizer can follow neither that nor named barriers among several warpgroups.
struct alignas(1024) Pipeline {
  uint4 staging[CONSUMERS][256];
  Barrier filled[MAX_STAGES], emptied[MAX_STAGES];
  Barrier posted[QUEUED_ITEMS];    // the item is known, so its weights can be copied
  Barrier unlocked[QUEUED_ITEMS];  // and so can its input
  Barrier retired[QUEUED_ITEMS];
  Barrier running_out;
  Barrier pair_joins[2], all_join;    // for warpgroups that share a strip
  Barrier number_sent[QUEUED_ITEMS];  // in a team of two
  int numbers[QUEUED_ITEMS];
  Item items[QUEUED_ITEMS];
  uint32 row_offsets[QUEUED_ITEMS][ceil_divide(MAX_WIDTH, 32) * 32];  // in x, of an item's tokens

  // For the whole block.
  void initialize(int team) {
    const int index = threadIdx.x;
    if (index < MAX_STAGES) {
      filled[index].initialize(1 + GATHERERS);
      emptied[index].initialize(128 * CONSUMERS * team);
    }
    if (index < QUEUED_ITEMS) {
      posted[index].initialize(1);
      number_sent[index].initialize(1);
      unlocked[index].initialize(32);
      retired[index].initialize(128 * CONSUMERS + 32 + GATHERERS);
    }
    if (index < 2) pair_joins[index].initialize(256);
    if (index == 0) running_out.initialize(1), all_join.initialize(128 * CONSUMERS);
    order_before_bulk_copies();
    __syncthreads();
    if (team == 2) cluster_arrive(), cluster_wait();
  }

  // For a consumer. In a team either block copies into both, so both must hear of it.
  void release(int stage, int team) {
    emptied[stage].arrive();
    if (team == 2) arrive_in_block(emptied[stage], ~blockIdx.x & 1);
  }

  // The stages follow this structure: all inputs, whose swizzle needs the alignment, then weights.
  Shared input(const WideArguments& arguments, int stage) const {
    return shared_address(this + 1) + stage * arguments.input_bytes;
  }
  template <int PIECE_BYTES>
  Shared weights(const WideArguments& arguments, int stage, int consumer) const {
    return input(arguments, arguments.stages) + (stage * CONSUMERS + consumer) * PIECE_BYTES;
  }

  // Runs `work(item, slot)` in a warp for each item, once `ready` says so.
  template <class Work>
  void for_each_item(Barrier (&ready)[QUEUED_ITEMS], Work work) {
    for (Place place;; place.advance(QUEUED_ITEMS)) {
      ready[place.index].wait(place.parity);
      if (items[place.index].width == 0) return;
      work(items[place.index], place.index);
      retired[place.index].arrive();
    }
  }
};
