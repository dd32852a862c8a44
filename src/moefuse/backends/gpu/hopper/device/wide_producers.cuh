// The wide kernel's loading warps: one copies weights, and two copy the input.
#pragma once

#include "warp_product.cuh"
#include "wide_pipeline.cuh"

// Stages left in an item when the next is drawn. On an H100, 3 was up to 3% slower.
constexpr int LEAD_STAGES = 7;

// Each of the first lanes copies one consumer's piece. In a team, each block copies half for both.
template <class Format, int SLOT_BYTES>
inline void copy_weights(Pipeline& pipeline, const WideArguments& arguments, const Phase& phase,
                         const Item& item, Place& place) {
  const int lane = lane_index(), pieces = phase.matrix.pieces, end_strip = item.end_strip;
  const int own_strip = lane >> (phase.split >> 1), own_piece = lane & (phase.split - 1);
  const uint8* expert = phase.matrix.data + item.expert * phase.matrix.expert_bytes;
  const uint64 policy =
      arguments.spares_cache && !item.shares_weights ? EVICT_FIRST : EVICT_NORMALLY;
  int left = ceil_divide(end_strip - item.first_strip, phase.side_by_side()) *
             ceil_divide(pieces, phase.split);
  const int lead = min(left, LEAD_STAGES);
  for (int strip = item.first_strip; strip < end_strip; strip += phase.side_by_side()) {
    const uint8* from =
        expert + int64((strip + own_strip) * pieces + own_piece) * Format::PIECE_BYTES;
    for (int piece = 0; piece < pieces; piece += phase.split, place.advance(arguments.stages)) {
      if (left-- == lead && lane == 0) pipeline.running_out.arrive();
      const bool copies =
          lane < CONSUMERS && strip + own_strip < end_strip && piece + own_piece < pieces;
      const int count = __popc(__ballot_sync(ALL_LANES, copies));
      Barrier& filled = pipeline.filled[place.index];
      pipeline.emptied[place.index].wait(place.parity ^ 1);
      if (lane == 0) filled.arrive_expecting(count * Format::PIECE_BYTES);
      __syncwarp();
      const Shared to = pipeline.weights<SLOT_BYTES>(arguments, place.index, lane);
      const uint8* source = from + piece * Format::PIECE_BYTES;
      if (arguments.schedule.team == 1) {
        if (copies) copy_bulk(to, source, Format::PIECE_BYTES, filled, policy);
      } else if (copies && lane % 2 == blockIdx.x % 2) {
        copy_bulk_to_pair(to, source, Format::PIECE_BYTES, filled, policy);
      }
    }
  }
}

// Copies the tile's rows of x as swizzled slabs. A thread keeps its rows' places in registers:
// with the tensor cores reading shared memory at full rate, looking them up starved the ring.
template <class Format, int WIDEST>
inline void gather_tokens(Pipeline& pipeline, const WideArguments& arguments, const Item& item,
                          const uint32* row_offsets, Place& place) {
  constexpr int STRIDE = GATHERERS / 8, ROWS = WIDEST / STRIDE, SLABS = Format::DEPTH / 64;
  const Phase& phase = arguments.first;
  const int first_row = threadIdx.x % GATHERERS / 8, vector = threadIdx.x % 8;
  const int width = __shfl_sync(ALL_LANES, item.width, 0), pieces = phase.matrix.pieces;
  const int passes = __shfl_sync(
      ALL_LANES, ceil_divide(item.end_strip - item.first_strip, phase.side_by_side()), 0);
  const int rows = item.tokens - first_row;
  for (int pass = 0; pass < passes; ++pass) {
    const uint8* from[ROWS];
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      from[row] = arguments.x + (row_offsets[first_row + row * STRIDE] + vector * 16);
    }
    int columns_left = arguments.columns - vector * 8;
    for (int first = 0; first < pieces; first += phase.split, place.advance(arguments.stages)) {
      pipeline.emptied[place.index].wait(place.parity ^ 1);
      Shared to = pipeline.input(arguments, place.index) + swizzled(first_row, vector);
#pragma unroll 1
      for (int piece = first; piece < min(first + phase.split, pieces); ++piece) {
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
          if ((row == 2 || row == 8) && row * STRIDE >= width) break;  // few branches: each stalls
#pragma unroll
          for (int slab = 0; slab < SLABS; ++slab) {
            if (row * STRIDE >= rows) continue;
            copy_vector_or_zero(to + slab * width * 128 + row * STRIDE * 128,
                                from[row] + slab * 128, slab * 64 < columns_left);
          }
          from[row] += 2 * Format::DEPTH;
          asm("" : "+l"(from[row]));  // or all rows would share one register, and wait for it
        }
        to += SLABS * width * 128, columns_left -= Format::DEPTH;
      }
      pipeline.filled[place.index].arrive_after_copies();
    }
  }
}

// Gate and up wrote each tile as wgmma reads it, so a stage's input is one run of bytes.
template <class Format>
inline void copy_hidden(Pipeline& pipeline, const WideArguments& arguments, const Item& item,
                        Place& place) {
  const Phase& phase = arguments.second;
  const int piece_bytes = 2 * Format::DEPTH * item.width, pieces = phase.matrix.pieces;
  const uint8* tile = arguments.hidden + 2 * int64(item.start) * arguments.hidden_rows;
  const bool copies = threadIdx.x % GATHERERS == 0;
  if (copies) order_before_bulk_copies();
  for (int strip = item.first_strip; strip < item.end_strip; strip += phase.side_by_side()) {
    for (int piece = 0; piece < pieces; piece += phase.split, place.advance(arguments.stages)) {
      Barrier& filled = pipeline.filled[place.index];
      pipeline.emptied[place.index].wait(place.parity ^ 1);
      if (copies) {
        const int bytes = min(phase.split, pieces - piece) * piece_bytes;
        filled.arrive_expecting(bytes);
        copy_bulk(pipeline.input(arguments, place.index), tile + piece * piece_bytes, bytes, filled,
                  EVICT_NORMALLY);
      } else {
        filled.arrive();
      }
      __syncwarp();
    }
  }
}
