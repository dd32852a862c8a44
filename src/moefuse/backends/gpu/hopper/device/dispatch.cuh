// One cluster sorts the slots by expert and lists the tiles. It routes too, up to a token a warp.
// The order within an expert varies from run to run; no token's result depends on it.
#pragma once

#include "choices.cuh"
#include "tiles.cuh"

constexpr int MAX_EXPERTS = 1024;
constexpr int MAX_CLUSTER = 8;
constexpr int RANK_BITS = 21;

struct DispatchArguments {
  Choices choices;
  Schedule schedule;
  int* positions;  // of each slot among the sorted ones, or -1
  float* weights;  // written only when routing
};

inline int2 warp_running_sums(int2 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int x = __shfl_up_sync(ALL_LANES, value.x, distance);
    const int y = __shfl_up_sync(ALL_LANES, value.y, distance);
    if (lane_index() >= distance) value.x += x, value.y += y;
  }
  return value;
}

// The sums of `value` over the CTA's earlier threads.
inline int2 sums_before(int2 value) {
  __shared__ int2 totals[32];
  const int warp = warp_index();
  const int2 running = warp_running_sums(value);
  if (lane_index() == 31) totals[warp] = running;
  __syncthreads();
  const int2 earlier = lane_index() < warp ? totals[lane_index()] : int2{0, 0};
  return {running.x - value.x + __reduce_add_sync(ALL_LANES, earlier.x),
          running.y - value.y + __reduce_add_sync(ALL_LANES, earlier.y)};
}

// With a thread for each expert: writes the tiles, and gives where this CTA's slots of it start.
inline int list_tiles(const int* counts, int experts, const Schedule& schedule) {
  const int expert = threadIdx.x;
  int tokens = 0, in_earlier_blocks = 0;
  if (expert < experts) {
    int each[MAX_CLUSTER];
#pragma unroll
    for (int block = 0; block < MAX_CLUSTER; ++block) {
      each[block] = block < gridDim.x ? load_from_cta(counts + expert, block) : 0;
    }
#pragma unroll
    for (int block = 0; block < MAX_CLUSTER; ++block) {
      tokens += each[block];
      in_earlier_blocks += block < blockIdx.x ? each[block] : 0;
    }
  }
  const int cluster_tiles = schedule.cluster_tiles(tokens), cluster_size = schedule.cluster_size;
  const auto [first_cluster_tile, start] =
      sums_before({cluster_tiles, Tiling{tokens, cluster_tiles * cluster_size}.padded_tokens()});
  cluster_arrive_relaxed();  // no CTA may leave while another still reads its counts
  for (int cluster_tile = first_cluster_tile + blockIdx.x;
       cluster_tile < first_cluster_tile + cluster_tiles; cluster_tile += gridDim.x) {
    schedule.spans[cluster_tile] = {uint32(expert), uint32(cluster_tiles), first_cluster_tile,
                                    start, tokens};
    int* finished = schedule.counters + FINISHED_M_TILES + cluster_tile * cluster_size;
    finished[0] = finished[cluster_size - 1] = 0;
  }
  if (blockIdx.x == 0 && expert == experts - 1) {
    schedule.counters[NEXT_ITEM] = 0;
    schedule.counters[CLUSTER_TILE_COUNT] = first_cluster_tile + cluster_tiles;
  }
  return start + in_earlier_blocks;
}

// When REORDERED, each slot has a row of its own, and it lists those. When it OVERLAPS, it runs
// beside the kernel that reorders or quantizes the input, which has waited for all else.
template <class Source, bool REORDERED, bool OVERLAPS>
inline void dispatch(const DispatchArguments& arguments) {
  __shared__ int counts[MAX_EXPERTS], starts[MAX_EXPERTS];
  const Choices& choices = arguments.choices;
  const int slots = choices.tokens * Source::TOP_K, threads = gridDim.x * blockDim.x;
  pdl_launch_dependents();
  counts[threadIdx.x] = 0;
  __syncthreads();
  if constexpr (!OVERLAPS) pdl_wait();

  // A claim is an expert, and a rank among this CTA's slots of it.
  const auto claim = [&](int expert) {
    return expert < 0 ? -1 : expert << RANK_BITS | atomicAdd(counts + expert, 1);
  };
  // A thread's first claims stay in registers; any others wait in `positions`.
  constexpr int HELD = Source::ROUTES ? 1 : 6;
  int first_slot = slots, claims[HELD];
  if constexpr (Source::ROUTES) {
    const int token = warp_index() * gridDim.x + blockIdx.x;
    if (token < choices.tokens) {
      Source::choose(choices, token, [&](int place, int expert, float weight) {
        first_slot = token * Source::TOP_K + place, claims[0] = claim(expert);
        arguments.weights[first_slot] = weight;
      });
    }
  } else {
    first_slot = blockIdx.x * blockDim.x + threadIdx.x;
#pragma unroll
    for (int each = 0; each < HELD; ++each) {
      claims[each] = Source::expert(choices, min(first_slot + each * threads, slots - 1));
    }
#pragma unroll
    for (int each = 0; each < HELD; ++each) {
      if (first_slot + each * threads < slots) claims[each] = claim(claims[each]);
    }
    for (int slot = first_slot + HELD * threads; slot < slots; slot += threads) {
      arguments.positions[slot] = claim(Source::expert(choices, slot));
    }
  }
  __syncwarp();
  cluster_arrive();
  cluster_wait();
  starts[threadIdx.x] = list_tiles(counts, choices.experts, arguments.schedule);
  __syncthreads();

  const auto settle = [&](int slot, int position) {
    if (position >= 0) {
      position = starts[position >> RANK_BITS] + position % (1 << RANK_BITS);
      arguments.schedule.sorted_tokens[position] = REORDERED ? slot : slot / Source::TOP_K;
    }
    arguments.positions[slot] = position;
  };
#pragma unroll
  for (int each = 0; each < HELD; ++each) {
    if (first_slot + each * threads < slots) settle(first_slot + each * threads, claims[each]);
  }
  for (int slot = first_slot + HELD * threads; slot < slots; slot += threads) {
    settle(slot, arguments.positions[slot]);
  }
  cluster_wait();
  if constexpr (OVERLAPS) pdl_wait();
}
