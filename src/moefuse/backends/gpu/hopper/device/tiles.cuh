// How an expert's tokens are cut into tiles, the right operands of the wide kernel's products.
#pragma once

#include "ptx.cuh"

constexpr int MAX_WIDTH = 128;
// Tiles that take turns with one weight while it is in the L2 cache. Their tokens stay there too.
constexpr int BAND_TILES = 16;

// The narrowest product that holds this many tokens.
constexpr int width_for(int tokens) { return tokens <= 8 ? 8 : (tokens + 15) / 16 * 16; }

// A run of one expert's tiles. The table of tiles repeats it for each of them.
struct alignas(16) Band {
  uint16 expert;
  uint8 width;  // of each tile but the expert's last, which may be narrower
  uint8 tiles;
  int first_tile;
  int start;   // among the sorted slots
  int tokens;  // from there to the expert's last
};

// Even tiles: one that is nearly empty would still cost the decoding of a whole weight.
struct Tiling {
  int tokens, tiles, width;

  Tiling(int tokens, int widest) : tokens(tokens), tiles(ceil_divide(tokens, widest)) {
    width = width_for(ceil_divide(tokens, max(tiles, 1)));
  }
  int padded_tokens() const {
    return tiles ? (tiles - 1) * width + width_for(tokens - (tiles - 1) * width) : 0;
  }
  // The band of this expert's tile `tile`, given where the expert's tiles and slots start.
  Band band(int tile, int expert, int first_tile, int start) const {
    const int before = tile / BAND_TILES * BAND_TILES;
    return {uint16(expert),      uint8(width),           uint8(min(BAND_TILES, tiles - before)),
            first_tile + before, start + before * width, tokens - before * width};
  }
};

// What the dispatch kernel leaves for the wide kernel.
struct Schedule {
  int* counters;  // the next work item, the number of tiles, then each tile's finished strips
  Band* bands;
  int* sorted_tokens;
  int widest;
};
constexpr int NEXT_ITEM = 0, TILE_COUNT = 1, FINISHED_STRIPS = 2;
