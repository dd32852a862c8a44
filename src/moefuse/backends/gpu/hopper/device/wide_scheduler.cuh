// The wide kernel's scheduling warp: it draws work items, and tells other blocks what is done.
#pragma once

#include "wide_pipeline.cuh"

// An expert's turns take each weight in succession, a *band* at a time, while it is in the L2
// cache. The band's tokens stay there too. On an H100, bands of 2 were 4% slower, of 4 no faster.
constexpr int BAND_TURNS = 16;

struct Numbered {
  int phase, number;  // within the phase
};

// Gate and up run alone for their head start. Then they alternate with down, a turn of each.
inline Numbered find_phase(const WideArguments& arguments, int number, int turns) {
  const int first = arguments.first.row_items, second = arguments.second.row_items;
  const int ahead = min(turns, max(BAND_TURNS, arguments.head_start));
  if (number < ahead * first) return {0, number};
  const int turn = uint32(number - ahead * first) / (first + second);
  const int within = number - ahead * first - turn * (first + second);
  if (ahead + turn >= turns) return {1, number - turns * first};
  if (within < first) return {0, (ahead + turn) * first + within};
  return {1, turn * second + within - first};
}

// This block's part of the item with this number.
template <bool DENSE>
inline Item find_item(const WideArguments& arguments, int drawn, int turns) {
  const auto [which, number] = DENSE ? Numbered{0, drawn} : find_phase(arguments, drawn, turns);
  const Phase& phase = which ? arguments.second : arguments.first;
  const int team = arguments.schedule.team;
  int turn = uint32(number) / phase.row_items;
  if (turn >= turns) return {};
  const Span span =
      DENSE ? Span{0, uint32(turns), 0, 0, arguments.tokens} : arguments.schedule.spans[turn];
  uint32 row_item = number - turn * phase.row_items;
  if (span.turns > 1) {
    const int before = (turn - span.first_turn) / BAND_TURNS * BAND_TURNS;
    const uint32 band = min(BAND_TURNS, int(span.turns) - before);
    const uint32 within = number - (span.first_turn + before) * phase.row_items;
    turn = span.first_turn + before + within % band, row_item = within / band;
  }
  const int index = turn * team + (blockIdx.x & (team - 1)), strip = row_item * phase.item_strips;
  const Tile tile =
      Tiling{span.tokens, int(span.turns) * team}.tile(index - span.first_turn * team);
  return {.width = tile.width,
          .phase = which,
          .expert = int(span.expert),
          .tile = index,
          .start = span.start + tile.start,
          .tokens = tile.tokens,
          .first_strip = strip,
          .end_strip = min(strip + phase.item_strips, phase.strips),
          .shares_weights = span.turns > 1};
}

// Items are drawn in order from one counter, and an item waits only for earlier ones. Those belong
// to running blocks, so the kernel cannot deadlock even when it has just part of the device.
inline int draw_number(Pipeline& pipeline, const Schedule& schedule, const Place& place) {
  int* mailbox = pipeline.numbers + place.index;
  Barrier& sent = pipeline.number_sent[place.index];
  int number;
  if (lane_index() == 0) {
    if (blockIdx.x & (schedule.team - 1)) {
      sent.arrive_expecting(sizeof(int));
      sent.wait(place.parity);
      number = *mailbox;
    } else {
      number = atomicAdd(schedule.counters + NEXT_ITEM, 1);
      if (schedule.team == 2) send_to_block(mailbox, number, sent, 1);
    }
  }
  return __shfl_sync(ALL_LANES, number, 0);
}

// The items that a block has in hand. Announcing gate and up's results waits about 1 µs for their
// stores, so this warp does it: left to the consumers, it cost up to 5% on an H100.
template <bool DENSE>
struct OpenItems {
  Pipeline& pipeline;
  int* finished_strips;
  Place oldest;
  int count = 0;

  // Gives up soon, so that the caller can watch for something else too. 50 ns was no faster.
  void try_to_close() {
    if (!pipeline.retired[oldest.index].passes_within(oldest.parity, 200)) return;
    const Item& item = pipeline.items[oldest.index];
    if (!DENSE && lane_index() == 0 && item.phase == 0) {
      add_releasing(finished_strips + item.tile, item.end_strip - item.first_strip);
    }
    __syncwarp();
    oldest.advance(QUEUED_ITEMS), --count;
  }
  void close_until(int left) {
    while (count > left) try_to_close();
  }
};

template <bool DENSE>
inline void schedule_items(Pipeline& pipeline, const WideArguments& arguments) {
  const Schedule& schedule = arguments.schedule;
  const int lane = lane_index();
  const int turns = DENSE ? schedule.turns(arguments.tokens) : schedule.counters[TURN_COUNT];
  OpenItems<DENSE> open{pipeline, schedule.counters + FINISHED_STRIPS};
  Place place;
  for (int round = 0;; ++round, place.advance(QUEUED_ITEMS)) {
    open.close_until(QUEUED_ITEMS - 1);  // so the partner's mailbox is free too
    const int number = DENSE ? (blockIdx.x + round * gridDim.x) >> (schedule.team - 1)
                             : draw_number(pipeline, schedule, place);
    const Item item = find_item<DENSE>(arguments, number, turns);
    if (lane == 0) pipeline.items[place.index] = item, pipeline.posted[place.index].arrive();

    if (item.phase == 0) {
      int tokens[ceil_divide(MAX_WIDTH, 32)] = {};
#pragma unroll
      for (int each = 0; each < ceil_divide(MAX_WIDTH, 32); ++each) {
        const int slot = item.start + 32 * each + lane;
        if (32 * each + lane < item.tokens)
          tokens[each] = DENSE ? slot : schedule.sorted_tokens[slot];
      }
#pragma unroll
      for (int each = 0; each < ceil_divide(MAX_WIDTH, 32); ++each) {
        pipeline.row_offsets[place.index][32 * each + lane] = 2 * tokens[each] * arguments.columns;
      }
    } else {
      const int* finished = open.finished_strips + item.tile;
      while (__any_sync(ALL_LANES, load_acquiring(finished) < arguments.first.strips)) {
        open.close_until(0);  // what is missing may be this block's own work
      }
    }
    pipeline.unlocked[place.index].arrive();
    if (item.width == 0) return open.close_until(0);
    ++open.count;
    // An item drawn early could wait here while another block has nothing to do. The barrier is
    // tested first, because PTX wants each of its phases seen before the next one's arrival.
    while (!pipeline.running_out.has_passed(round & 1) && open.count) open.try_to_close();
  }
}
