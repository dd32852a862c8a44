// How an expert's tokens are cut into the grouped GEMM's N tiles.
#pragma once

#include "ptx.cuh"

// Loads often centre on a multiple of 128, so a few more tokens save many experts a tile. Four
// consumers have registers for 8 more only if no weight passes through them. Two have room for 32.
constexpr int REGISTER_TILE_N = 128, SHARED_TILE_N = 136, MAX_TILE_N = 160;

// The smallest N that holds this many tokens. Each size is more code to compile, so steps are fine
// only where memory and multiplying draw level.
constexpr int tile_n_for(int tokens) {
  const bool fine = tokens <= 8 || (tokens > 32 && tokens <= 80) || tokens > REGISTER_TILE_N;
  return fine ? (larger(tokens, 1) + 7) / 8 * 8 : (tokens + 15) / 16 * 16;
}

struct Tile {
  int start, tokens, tile_n;
};

// Several tiles are cut evenly, since a nearly empty one would still dequantize a whole weight.
// None of them is under 32 tokens: smaller ones round differently, and which tile a token falls in
// varies from run to run.
struct Tiling {
  int tokens, tiles;

  // Sizes are multiples of 2 to this power.
  int unit_bits() const { return tokens > REGISTER_TILE_N * tiles ? 3 : 4; }
  int padded_tokens() const {
    const int rest = (1 << unit_bits()) - 1;
    return tiles == 1 ? tile_n_for(tokens) : max((tokens + rest) & ~rest, 32 * tiles);
  }
  Tile tile(int index) const {
    if (tiles == 1) return {0, tokens, tile_n_for(tokens)};
    const uint32 units = padded_tokens() >> unit_bits(), least = units / tiles;
    const int wider = units - least * tiles;
    const int start = (index * least + min(index, wider)) << unit_bits();
    const int tile_n = (least + (index < wider)) << unit_bits();
    return {start, max(0, min(tile_n, tokens - start)), tile_n};
  }

  // With 8 bits on both sides a warpgroup multiplies 64 tokens or none, so those are dealt out
  // evenly. These tiles fit in `padded_tokens` too. An empty one, in a cluster, only helps to load
  // weights.
  Tile w8a8_tile(int index) const {
    const uint32 units = ceil_divide(tokens, 64), least = units / tiles;
    const int wider = units - least * tiles, start = 64 * (index * least + min(index, wider));
    const int own = min(64 * int(least + (index < wider)), tokens - start);
    return own > 0 ? Tile{start, own, (own + 7) & ~7} : Tile{0, 0, 8};
  }
};

// One expert's part of the sorted slots. The table repeats it for each of its cluster tiles.
struct alignas(16) Span {
  uint32 expert : 10, cluster_tiles : 22;
  int first_cluster_tile;
  int start;
  int tokens;
};

// What the dispatch kernel leaves for the grouped GEMM.
struct Schedule {
  int* counters;  // the next work item, the cluster tiles, then each N tile's finished M tiles
  Span* spans;
  int* sorted_tokens;
  int max_tile_n;  // a multiple of 16 from 32 on, or SHARED_TILE_N
  // One CTA, or two that share each load of a weight. A cluster tile is an N tile for each.
  int cluster_size;

  int cluster_tiles(int tokens) const {
    return uint32(tokens + max_tile_n * cluster_size - 1) / (max_tile_n * cluster_size);
  }
};
constexpr int NEXT_ITEM = 0, CLUSTER_TILE_COUNT = 1, FINISHED_M_TILES = 2;
