// How an expert's tokens are cut into tiles, the right operands of the wide kernel's products.
#pragma once

#include "ptx.cuh"

// Where no weight passes through registers, there are 4 to spare. Loads often centre on a multiple
// of 128, and the 8 more tokens save many experts a tile.
constexpr int DECODED_WIDTH = 128, MAX_WIDTH = 136;

// The narrowest product that holds this many tokens. Each width is more code to compile, so steps
// are fine only where memory and multiplying draw level, which gained 2 to 3% there on an H100.
constexpr int width_for(int tokens) {
  const bool fine = tokens <= 8 || (tokens > 32 && tokens <= 80) || tokens > DECODED_WIDTH;
  return fine ? (larger(tokens, 1) + 7) / 8 * 8 : (tokens + 15) / 16 * 16;
}

struct Tile {
  int start, tokens, width;
};

// Several tiles are cut evenly, since a nearly empty one would still decode a whole weight. None
// of them is under 32 wide: narrower products round differently, and which tile a token falls in
// varies from run to run.
struct Tiling {
  int tokens, tiles;

  // Widths are multiples of 2 to this power.
  int unit_bits() const { return tokens > DECODED_WIDTH * tiles ? 3 : 4; }
  int padded_tokens() const {
    const int rest = (1 << unit_bits()) - 1;
    return tiles == 1 ? width_for(tokens) : max((tokens + rest) & ~rest, 32 * tiles);
  }
  Tile tile(int index) const {
    if (tiles == 1) return {0, tokens, width_for(tokens)};
    const uint32 units = padded_tokens() >> unit_bits(), least = units / tiles;
    const int wider = units - least * tiles;
    const int start = (index * least + min(index, wider)) << unit_bits();
    const int width = (least + (index < wider)) << unit_bits();
    return {start, max(0, min(width, tokens - start)), width};
  }
};

// One expert's part of the sorted slots. The table repeats it for each of the expert's turns.
struct alignas(16) Span {
  uint32 expert : 10, turns : 22;
  int first_turn;
  int start;
  int tokens;
};

// What the dispatch kernel leaves for the wide kernel.
struct Schedule {
  int* counters;  // the next work item, the number of turns, then each tile's finished strips
  Span* spans;
  int* sorted_tokens;
  int widest;  // tile; a multiple of 16 from 32 on, or MAX_WIDTH
  // A *team* is one block, or two that share each copy of a weight. In a *turn*, each takes a tile.
  int team;

  int turns(int tokens) const { return uint32(tokens + widest * team - 1) / (widest * team); }
};
constexpr int NEXT_ITEM = 0, TURN_COUNT = 1, FINISHED_STRIPS = 2;
