// The wide kernel's loading warps: one takes work, one copies weights, two copy the input.
#pragma once

#include "wide_pipeline.cuh"

// The item with this number. Within a band, the tile changes fastest.
template <bool DENSE>
inline Item find_item(const WideArguments& arguments, int number, int tiles) {
  const int first_items = tiles * arguments.phases[0].row_items;
  const int which = !DENSE && number >= first_items;
  const Phase& phase = arguments.phases[which];
  number -= which * first_items;
  const int near_tile = uint32(number) / phase.row_items;
  if (near_tile >= tiles) return {};
  const Band band = DENSE ? Tiling(arguments.tokens, arguments.schedule.widest).band(near_tile, 0, 0, 0)
                          : arguments.schedule.bands[near_tile];
  const uint32 within = number - band.first_tile * phase.row_items;
  const int tile = within % band.tiles, strip = within / band.tiles * phase.item_strips;
  const int tokens = min(band.width, band.tokens - tile * band.width);
  return {.width = width_for(tokens),
          .phase = which,
          .expert = band.expert,
          .tile = band.first_tile + tile,
          .start = band.start + tile * band.width,
          .tokens = tokens,
          .first_strip = strip,
          .end_strip = min(strip + phase.item_strips, phase.strips),
          .shares_weights = band.tiles > 1};
}

// Items are drawn in order from one counter, and an item waits only for earlier ones. Those belong
// to running blocks, so the kernel cannot deadlock even when it has just part of the device.
template <bool DENSE>
inline void schedule_items(Pipeline& pipeline, const WideArguments& arguments) {
  const Schedule& schedule = arguments.schedule;
  const int lane = lane_index();
  const int tiles =
      DENSE ? ceil_divide(arguments.tokens, schedule.widest) : schedule.counters[TILE_COUNT];
  Turn turn;
  for (int round = 0;; ++round, turn.advance(QUEUED_ITEMS)) {
    int number = blockIdx.x + round * gridDim.x;
    if constexpr (!DENSE) {
      if (lane == 0) number = atomicAdd(schedule.counters + NEXT_ITEM, 1);
      number = __shfl_sync(ALL_LANES, number, 0);
    }
    const Item item = find_item<DENSE>(arguments, number, tiles);
    pipeline.retired[turn.index].wait(turn.parity ^ 1);
    if (lane == 0) pipeline.items[turn.index] = item, pipeline.posted[turn.index].arrive();

    if (item.phase == 0) {
      int tokens[MAX_WIDTH / 32];
#pragma unroll
      for (int each = 0; each < MAX_WIDTH / 32; ++each) {
        const int row = 32 * each + lane, slot = item.start + row;
        tokens[each] = DENSE || row >= item.tokens ? slot : schedule.sorted_tokens[slot];
      }
#pragma unroll
      for (int each = 0; each < MAX_WIDTH / 32; ++each) {
        pipeline.row_offsets[turn.index][32 * each + lane] = 2 * tokens[each] * arguments.columns;
      }
    } else {
      const int* finished = schedule.counters + FINISHED_STRIPS + item.tile;
      while (load_acquiring(finished) < arguments.phases[0].strips) continue;
    }
    pipeline.unlocked[turn.index].arrive();
    if (item.width == 0) return;
    // An item drawn early could wait here while another block has nothing to do.
    pipeline.running_out.wait(round & 1);
  }
}

// Each of the first lanes copies one consumer's piece.
template <class Format, int SLOT_BYTES>
inline void copy_weights(Pipeline& pipeline, const WideArguments& arguments, const Phase& phase,
                         const Item& item, Turn& turn) {
  const int lane = lane_index(), pieces = phase.matrix.pieces, end_strip = item.end_strip;
  const int own_strip = lane >> (phase.split >> 1), own_piece = lane & (phase.split - 1);
  const uint8* expert = phase.matrix.data + item.expert * phase.matrix.expert_bytes;
  const uint64 policy = item.shares_weights || arguments.flags & 1 ? EVICT_NORMALLY : EVICT_FIRST;
  int left = ceil_divide(end_strip - item.first_strip, phase.side_by_side()) *
             ceil_divide(pieces, phase.split);
  const int lead = min(left, arguments.lead);
  for (int strip = item.first_strip; strip < end_strip; strip += phase.side_by_side()) {
    const uint8* from = expert + int64((strip + own_strip) * pieces + own_piece) * Format::PIECE_BYTES;
    for (int piece = 0; piece < pieces; piece += phase.split, turn.advance(arguments.stages)) {
      if (left-- == lead && lane == 0) pipeline.running_out.arrive();
      const bool copies =
          lane < CONSUMERS && strip + own_strip < end_strip && piece + own_piece < pieces;
      const int count = __popc(__ballot_sync(ALL_LANES, copies));
      Barrier& filled = pipeline.filled[turn.index];
      pipeline.emptied[turn.index].wait(turn.parity ^ 1);
      if (lane == 0) filled.arrive_expecting(count * Format::PIECE_BYTES);
      __syncwarp();
      if (copies) {
        copy_bulk(pipeline.weights<SLOT_BYTES>(arguments, turn.index, lane),
                  from + piece * Format::PIECE_BYTES, Format::PIECE_BYTES, filled, policy);
      }
    }
  }
}

// Copies the tile's rows of x as slabs of 64 columns, in the 128-byte swizzle that wgmma reads.
template <class Format>
inline void gather_tokens(Pipeline& pipeline, const WideArguments& arguments, const Item& item,
                          const uint32* row_offsets, Turn& turn) {
  const Phase& phase = arguments.phases[0];
  const int first_row = threadIdx.x % GATHERERS / 8, vector = threadIdx.x % 8;
  const int tokens = item.tokens, slab_bytes = item.width * 128, pieces = phase.matrix.pieces;
  for (int strip = item.first_strip; strip < item.end_strip; strip += phase.side_by_side()) {
    for (int first = 0; first < pieces; first += phase.split, turn.advance(arguments.stages)) {
      pipeline.emptied[turn.index].wait(turn.parity ^ 1);
      Shared slab = pipeline.input(arguments, turn.index) + (vector ^ first_row) * 16;
      for (int piece = first; piece < min(first + phase.split, pieces); ++piece) {
        const int column = piece * Format::DEPTH + vector * 8;
        const uint8* from = arguments.x + 2 * column;
#pragma unroll 2
        for (int row = first_row; row < tokens; row += GATHERERS / 8) {
          const uint8* source = from + row_offsets[row];
#pragma unroll
          for (int each = 0; each < Format::DEPTH / 64; ++each) {
            copy_vector_or_zero(slab + each * slab_bytes + row * 128, source + each * 128,
                                column + each * 64 < arguments.columns);
          }
        }
        slab += Format::DEPTH / 64 * slab_bytes;
      }
      pipeline.filled[turn.index].arrive_after_copies();
    }
  }
}

// Gate and up wrote each tile as wgmma reads it, so a stage's input is one run of bytes.
template <class Format>
inline void copy_hidden(Pipeline& pipeline, const WideArguments& arguments, const Item& item,
                        Turn& turn) {
  const Phase& phase = arguments.phases[1];
  const int piece_bytes = 2 * Format::DEPTH * item.width, pieces = phase.matrix.pieces;
  const uint8* tile = arguments.hidden + 2 * int64(item.start) * arguments.hidden_rows;
  const bool copies = threadIdx.x % GATHERERS == 0;
  if (copies) order_before_bulk_copies();
  for (int strip = item.first_strip; strip < item.end_strip; strip += phase.side_by_side()) {
    for (int piece = 0; piece < pieces; piece += phase.split, turn.advance(arguments.stages)) {
      Barrier& filled = pipeline.filled[turn.index];
      pipeline.emptied[turn.index].wait(turn.parity ^ 1);
      if (copies) {
        const int bytes = min(phase.split, pieces - piece) * piece_bytes;
        filled.arrive_expecting(bytes);
        copy_bulk(pipeline.input(arguments, turn.index), tile + piece * piece_bytes, bytes, filled,
                  EVICT_NORMALLY);
      } else {
        filled.arrive();
      }
      __syncwarp();
    }
  }
}
