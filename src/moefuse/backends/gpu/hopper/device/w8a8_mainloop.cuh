// One K tile of the grouped GEMM's mainloop, where weights and activations both have 8 bits.
//
// Here the operands swap places: a warpgroup's 64 tokens are wgmma's A, in registers, and each M
// tile of the weight is a B, read from shared memory as it is stored. So a thread has two tokens,
// and needs only their two scales. Its sums are [M tile][8 rows: 8][token: 2][row: 2].
//
// The tensor cores keep only about 14 bits of an FP8 sum, so each K tile's is made apart and then
// *promoted*: scaled and added in float32. One M tile is promoted while the next is multiplied.
#pragma once

#include "gemm.cuh"
#include "warp_mma.cuh"
#include "wgmma.cuh"

constexpr int TILE_SUMS = 32;  // a thread's, for one M tile

// Calls `use(index, token, scale, zero)` for each of a thread's sums in the M tile at `weights`.
template <class Format, class Use>
inline void for_each_row_scale(Shared weights, Use use) {
#pragma unroll
  for (int warp_tile = 0; warp_tile < 4; ++warp_tile) {
    const int first = 16 * warp_tile + lane_index() % 4 * 4;
    const Weights at = {.scales = weights + Format::CODE_BYTES + first * Format::SCALE_SIZE,
                        .zeros = weights + Format::CODE_BYTES + Format::SCALE_BYTES + first};
    const uint32 zeros = Format::HAS_ZEROS ? load_word(at.zeros) : 0x80808080;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float2 scales = load_scales<typename Format::Stored>(at, row, 1);
#pragma unroll
      for (int each = 0; each < 4; ++each) {
        const int half = each / 2, token = each % 2;
        use(8 * warp_tile + 2 * each + row, token, half ? scales.y : scales.x,
            float(zeros >> 8 * (2 * row + half) & 255));
      }
    }
  }
}

template <class Gemm, int M_TILES, int SLOT_BYTES>
class W8A8Mainloop {
  using Format = typename Gemm::Format;
  using Quantized = typename Gemm::Quantized;
  using Sum = typename Quantized::Sum;
  static constexpr int STEPS = QUANTIZED_TILE_K / 32;
  static constexpr bool GATHERED = Gemm::ROLE != Role::down;
  // int8 codes are unsigned, so a row's sum holds its zero point times the sum of the activations.
  static constexpr bool UNSIGNED = Format::ELEMENT == Element::int8;

  using Operands = Conditional<UNSIGNED, Uint8, Fp8>;

  // A K tile's last M tile is promoted during the next one, unless that needs its stage.
  static constexpr bool DEFERS = Gemm::SCALING != Scaling::groups;
  static constexpr int LAST = M_TILES - 1;

  struct Tokens {
    uint32 codes[STEPS][4];
    float scales[2], totals[2];
  };
  // For the sums of one M tile: [token][the even or the odd runs of 8 rows, gate's or up's].
  struct Factors {
    float of[2][Gemm::PARTS];
  };

  int codes_offset_, scales_offset_;  // of this thread's, in a stage's input
  float scaled_totals_[2] = {};       // of each token's activations, over all K tiles
  Sum partials_[2][TILE_SUMS] = {};
  Factors factors_ = {};

  static void add_up_codes(Tokens& tokens) {
#pragma unroll
    for (int token = 0; token < 2; ++token) {
      int total = 0;
#pragma unroll
      for (int each = 0; each < 2 * STEPS; ++each) {
        total = __dp4a(int(tokens.codes[each / 2][each % 2 * 2 + token]), 0x01010101, total);
      }
      total += __shfl_xor_sync(ALL_LANES, total, 1);
      tokens.totals[token] = total + __shfl_xor_sync(ALL_LANES, total, 2);
    }
  }

  void start(int tile, const Tokens& tokens, Shared weights) {
    const auto at = [&](int step) {
      return matrix_descriptor(weights, tile * SLOT_BYTES + step * 2048, 128, 256);
    };
    wgmma_fence();
    wgmma<false>(Operands{}, partials_[tile % 2], tokens.codes[0], at(0));
#pragma unroll
    for (int step = 1; step < STEPS; ++step) {
      wgmma<true>(Operands{}, partials_[tile % 2], tokens.codes[step], at(step));
    }
    wgmma_commit();
  }

  static float2 block_scales(Shared weights) {
    const Weights at = {.scales = weights + Format::CODE_BYTES};
    return Gemm::SCALING == Scaling::blocks ? load_scales<typename Format::Stored>(at, 0, 1)
                                            : float2{1, 1};
  }

  void set_factors(const Tokens& tokens, float2 block) {
#pragma unroll
    for (int each = 0; each < 2 * Gemm::PARTS; ++each) {
      factors_.of[each % 2][each / 2] = tokens.scales[each % 2] * (each / 2 ? block.y : block.x);
    }
  }

  void promote(int tile) {
#pragma unroll
    for (int index = 0; index < TILE_SUMS; ++index) {
      float& sum = sums[tile * TILE_SUMS + index];
      sum += partials_[tile % 2][index] * factors_.of[index / 2 % 2][index / 4 % Gemm::PARTS];
      keep_here(sum);
    }
  }

  void promote_by_rows(int tile, const Tokens& tokens, Shared weights) {
    for_each_row_scale<Format>(weights, [&](int index, int token, float scale, float zero) {
      const Sum partial = partials_[tile % 2][index];
      float& sum = sums[tile * TILE_SUMS + index];
      sum += (UNSIGNED ? partial - zero * tokens.totals[token] : partial) *
             (scale * tokens.scales[token]);
      keep_here(sum);
    });
  }

 public:
  float sums[M_TILES * TILE_SUMS] = {};

  // A stage's input is `tile_n` tokens' codes, and then their scales.
  W8A8Mainloop(int tile_n, int first_token) {
    const int lane = lane_index(), row = first_token + lane % 16;
    codes_offset_ =
        GATHERED ? swizzled(row, lane / 16) : row / 8 * 1024 + lane / 16 * 128 + row % 8 * 16;
    scales_offset_ = tile_n * QUANTIZED_TILE_K + 4 * (first_token + lane / 4);
    keep_here(codes_offset_), keep_here(scales_offset_);  // or each K tile would work them out anew
  }

  void multiply(Shared weights, Shared input) {
    const Shared codes = input + codes_offset_, scales = input + scales_offset_;
    Tokens tokens;
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      ldmatrix(tokens.codes[step], GATHERED ? codes ^ 32 * step : codes + 256 * step);
    }
    tokens.scales[0] = __uint_as_float(load_word(scales));
    tokens.scales[1] = __uint_as_float(load_word(scales + 32));

    float2 block = block_scales(weights);
    if constexpr (DEFERS) promote(LAST);  // while those loads are on their way
    start(0, tokens, weights);
    if constexpr (UNSIGNED) {
      add_up_codes(tokens);
      scaled_totals_[0] += tokens.totals[0] * tokens.scales[0];
      scaled_totals_[1] += tokens.totals[1] * tokens.scales[1];
    }
#pragma unroll
    for (int tile = 0; tile < LAST; ++tile) {
      constexpr int BLOCK_TILES = 2 * Gemm::PARTS;  // 128 rows of each part
      if (tile % BLOCK_TILES == 0) {
        set_factors(tokens, block);
        if (tile + BLOCK_TILES < M_TILES) block = block_scales(weights + BLOCK_TILES * SLOT_BYTES);
      }
      start(tile + 1, tokens, weights);
      wgmma_wait<1>(partials_[tile % 2]);
      DEFERS ? promote(tile) : promote_by_rows(tile, tokens, weights + tile * SLOT_BYTES);
    }
    wgmma_wait<0>(partials_[LAST % 2]);
    if constexpr (!DEFERS) promote_by_rows(LAST, tokens, weights + LAST * SLOT_BYTES);
  }

  // With the last K tile. Scales of whole rows are repeated in each, and applied only here.
  void finish(Shared weights) {
    if constexpr (DEFERS) promote(LAST);
    constexpr int SCALED_TILES = Gemm::SCALING == Scaling::rows ? M_TILES : 0;
#pragma unroll
    for (int tile = 0; tile < SCALED_TILES; ++tile, weights += SLOT_BYTES) {
      for_each_row_scale<Format>(weights, [&](int index, int token, float scale, float zero) {
        float& sum = sums[tile * TILE_SUMS + index];
        sum = (UNSIGNED ? sum - zero * scaled_totals_[token] : sum) * scale;
      });
    }
  }
};
