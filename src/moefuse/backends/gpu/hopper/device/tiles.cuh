// How an expert's tokens are cut into tiles, the right operands of the wide kernel's products.
#pragma once

#include "ptx.cuh"

constexpr int MAX_WIDTH = 128;

// The narrowest product that holds this many tokens.
constexpr int width_for(int tokens) { return tokens <= 8 ? 8 : (tokens + 15) / 16 * 16; }

struct Tile {
  int start, tokens, width;
};

// Several tiles are cut evenly, since a nearly empty one would still decode a whole weight. None
// of them is under 32 wide: narrower products round differently, and which tile a token falls in
// varies from run to run.
struct Tiling {
  int tokens, tiles;

  int padded_tokens() const {
    return tiles == 1 ? width_for(tokens) : max((tokens + 15) & ~15, 32 * tiles);
  }
  Tile tile(int index) const {
    if (tiles == 1) return {0, tokens, width_for(tokens)};
    const uint32 units = padded_tokens() / 16, least = units / tiles;
    const int wider = units - least * tiles;
    const int start = 16 * (index * least + min(index, wider)),
              width = 16 * (least + (index < wider));
    return {start, max(0, min(width, tokens - start)), width};
  }
};

// One expert's part of the sorted slots. The table repeats it for each of the expert's tiles.
struct alignas(16) Span {
  uint32 expert : 10, tiles : 22;
  int first_tile;
  int start;
  int tokens;
};

// What the dispatch kernel leaves for the wide kernel.
struct Schedule {
  int* counters;  // the next work item, the number of tiles, then each tile's finished strips
  Span* spans;
  int* sorted_tokens;
  int widest;  // tile; 32 or more
};
constexpr int NEXT_ITEM = 0, TILE_COUNT = 1, FINISHED_STRIPS = 2;
