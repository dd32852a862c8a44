// The grouped GEMM's tile scheduler: a warp that draws work items and announces finished ones.
#pragma once

#include "grouped_pipeline.cuh"

// Rasterization: this many of an expert's cluster tiles take each weight in succession, while it is
// in the L2 cache. Their tokens stay there too.
constexpr int RASTER_GROUP = 16;

struct Numbered {
  int problem, number;  // within the problem
};

// Gate and up run alone for their head start. Then they alternate with down, a cluster tile each.
inline Numbered find_problem(const GroupedArguments& arguments, int number, int cluster_tiles) {
  const int first = arguments.first.row_items, second = arguments.second.row_items;
  const int ahead = min(cluster_tiles, max(RASTER_GROUP, arguments.head_start));
  if (number < ahead * first) return {0, number};
  const int cluster_tile = uint32(number - ahead * first) / (first + second);
  const int within = number - ahead * first - cluster_tile * (first + second);
  if (ahead + cluster_tile >= cluster_tiles) return {1, number - cluster_tiles * first};
  if (within < first) return {0, (ahead + cluster_tile) * first + within};
  return {1, cluster_tile * second + within - first};
}

// This CTA's part of the item with this number.
template <bool DENSE, bool W8A8>
inline WorkItem find_item(const GroupedArguments& arguments, int drawn, int cluster_tiles) {
  auto [which, number] = DENSE ? Numbered{0, drawn} : find_problem(arguments, drawn, cluster_tiles);
  const Problem& problem = which ? arguments.second : arguments.first;
  const int whole_items = max(0, cluster_tiles * problem.row_items - arguments.halved_items);
  const int half = which && arguments.halved_items ? number - whole_items : -1;
  if (half >= 0) number = whole_items + half / 2;
  const int cluster_size = arguments.schedule.cluster_size;
  int cluster_tile = uint32(number) / problem.row_items;
  if (cluster_tile >= cluster_tiles) return {};
  const Span span = DENSE ? Span{0, uint32(cluster_tiles), 0, 0, arguments.tokens}
                          : arguments.schedule.spans[cluster_tile];
  uint32 row_item = number - cluster_tile * problem.row_items;
  if (span.cluster_tiles > 1) {
    const int before = (cluster_tile - span.first_cluster_tile) / RASTER_GROUP * RASTER_GROUP;
    const uint32 raster_group = min(RASTER_GROUP, int(span.cluster_tiles) - before);
    const uint32 within = number - (span.first_cluster_tile + before) * problem.row_items;
    cluster_tile = span.first_cluster_tile + before + within % raster_group;
    row_item = within / raster_group;
  }
  const int index = cluster_tile * cluster_size + (blockIdx.x & (cluster_size - 1));
  const int m_tiles = problem.item_m_tiles >> (half >= 0);
  const int m_tile = row_item * problem.item_m_tiles + max(half, 0) % 2 * m_tiles;
  const Tiling tiling = {span.tokens, int(span.cluster_tiles) * cluster_size};
  const int own = index - span.first_cluster_tile * cluster_size;
  const Tile tile = W8A8 ? tiling.w8a8_tile(own) : tiling.tile(own);
  return {.tile_n = tile.tile_n,
          .problem = which,
          .expert = int(span.expert),
          .tile = index,
          .start = span.start + tile.start,
          .tokens = tile.tokens,
          .first_m_tile = m_tile,
          .end_m_tile = min(m_tile + m_tiles, problem.m_tiles),
          .shares_weights = span.cluster_tiles > 1};
}

// Items are drawn in order from one counter, and an item waits only for earlier ones. Those belong
// to running CTAs, so the kernel cannot deadlock even when it has just part of the device.
inline int draw_number(Pipeline& pipeline, const Schedule& schedule, const PipelineState& state) {
  int* mailbox = pipeline.numbers + state.index;
  Barrier& sent = pipeline.number_sent[state.index];
  int number;
  if (lane_index() == 0) {
    if (blockIdx.x & (schedule.cluster_size - 1)) {
      sent.arrive_expecting(sizeof(int));
      sent.wait(state.parity);
      number = *mailbox;
    } else {
      number = atomicAdd(schedule.counters + NEXT_ITEM, 1);
      if (schedule.cluster_size == 2) send_to_cta(mailbox, number, sent, 1);
    }
  }
  return __shfl_sync(ALL_LANES, number, 0);
}

// The items that a CTA has in hand. Announcing gate and up's results waits about 1 µs for their
// stores, so this warp does it, and the consumers carry on.
template <bool DENSE>
struct OpenItems {
  Pipeline& pipeline;
  int* finished_m_tiles;
  PipelineState oldest;
  int count = 0;

  // Gives up soon, so that the caller can watch for something else too.
  void try_to_close() {
    if (!pipeline.retired[oldest.index].passes_within(oldest.parity, 200)) return;
    const WorkItem& item = pipeline.items[oldest.index];
    if (!DENSE && lane_index() == 0 && item.problem == 0) {
      add_releasing(finished_m_tiles + item.tile, item.end_m_tile - item.first_m_tile);
    }
    __syncwarp();
    oldest.advance(QUEUED_ITEMS), --count;
  }
  void close_until(int left) {
    while (count > left) try_to_close();
  }
};

template <class First>
inline void schedule_items(Pipeline& pipeline, const GroupedArguments& arguments) {
  constexpr bool DENSE = First::ROLE == Role::dense;
  const Schedule& schedule = arguments.schedule;
  const int lane = lane_index();
  const int cluster_tiles =
      DENSE ? schedule.cluster_tiles(arguments.tokens) : schedule.counters[CLUSTER_TILE_COUNT];
  OpenItems<DENSE> open{pipeline, schedule.counters + FINISHED_M_TILES};
  PipelineState state;
  for (int round = 0;; ++round, state.advance(QUEUED_ITEMS)) {
    open.close_until(QUEUED_ITEMS - 1);  // so the partner's mailbox is free too
    const int number = DENSE ? (blockIdx.x + round * gridDim.x) >> (schedule.cluster_size - 1)
                             : draw_number(pipeline, schedule, state);
    const WorkItem item = find_item<DENSE, First::W8A8>(arguments, number, cluster_tiles);
    if (lane == 0) pipeline.items[state.index] = item, pipeline.posted[state.index].arrive();

    if (item.problem == 0) {
      int tokens[ceil_divide(MAX_TILE_N, 32)] = {};
#pragma unroll
      for (int each = 0; each < ceil_divide(MAX_TILE_N, 32); ++each) {
        const int slot = item.start + 32 * each + lane;
        if (32 * each + lane < item.tokens)
          tokens[each] = DENSE ? slot : schedule.sorted_tokens[slot];
      }
#pragma unroll
      for (int each = 0; each < ceil_divide(MAX_TILE_N, 32); ++each) {
        pipeline.row_offsets[state.index][32 * each + lane] =
            (First::QUANTIZED ? 1 : 2) * tokens[each] * arguments.columns;
      }
    } else {
      const int* finished = open.finished_m_tiles + item.tile;
      while (__any_sync(ALL_LANES, load_acquiring(finished) < arguments.first.m_tiles)) {
        open.close_until(0);  // what is missing may be this CTA's own work
      }
    }
    pipeline.unlocked[state.index].arrive();
    if (item.tile_n == 0) return open.close_until(0);
    ++open.count;
    // An item drawn early could wait here while another CTA has nothing to do. The barrier is
    // tested first, because PTX wants each of its phases seen before the next one's arrival.
    while (!pipeline.running_out.has_passed(round & 1) && open.count) open.try_to_close();
  }
}
