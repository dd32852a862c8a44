// One GEMM of a layer: its weight, which spans M and K, and its epilogue's arithmetic. N is tokens.
#pragma once

#include "activation.cuh"
#include "dequantize.cuh"
#include "quantize.cuh"

enum class Role { gate_up, down, dense };

// What one of a weight's scales covers: a row, 128 rows of a K tile, or one row of it.
enum class Scaling { rows, blocks, groups };

struct Matrix {
  const uint8* data;
  const void* bias;
  const uint8* shared;  // where the experts from `first_shared` on lie
  int64 first_shared;
  int64 expert_bytes;
  int rows;     // of each part, without padding
  int k_tiles;  // in an M tile

  const uint8* of(int expert) const {
    const int later = expert - int(first_shared);
    return (later < 0 ? data : shared) + (later < 0 ? expert : later) * expert_bytes;
  }
};

// `Quantized` is the 8-bit type of the activations, if they have one. Only then is SCALING used.
template <Role ROLE_, class Format_, class Token, class Bias, class Activation, int PARTS_,
          bool BATCH_INVARIANT_, class Quantized_, Scaling SCALING_>
struct Gemm {
  static constexpr Role ROLE = ROLE_;
  static constexpr int PARTS = PARTS_;
  static constexpr bool BATCH_INVARIANT = BATCH_INVARIANT_;
  static constexpr bool HAS_BIAS = !same_type<Bias, Absent>;
  using Format = Format_;
  using Quantized = Quantized_;
  static constexpr bool QUANTIZED = !same_type<Quantized, Absent>;
  static constexpr bool W8A8 = QUANTIZED && Format::BITS == 8;
  static constexpr Scaling SCALING = SCALING_;

  // Hidden values are bfloat16 even for float16 tokens: they can pass 65504 while the result fits.
  // Those that are yet to be quantized are float32, so as to be rounded only once.
  using Hidden = Conditional<QUANTIZED, float, BFloat16>;
  using Input = Conditional<ROLE == Role::down, Hidden, Token>;
  using Output = Conditional<ROLE == Role::gate_up, Hidden, Token>;
  static constexpr bool FROM_SHARED =
      Format::BITS == 16 && same_type<typename Format::Stored, Input>;
  static constexpr float RESULT_UNIT = [] {
    if constexpr (QUANTIZED) {
      return 1;
    } else {
      return Dequantizer<Format, Input>::RESULT_UNIT;
    }
  }();

  // A thread has two of its warp tile's 16 rows. With a gate they make one output.
  static int output_row(int warp_tile, int half) {
    return (PARTS == 2 ? warp_tile : 2 * warp_tile + half) * 8 + lane_index() / 4;
  }

  // A warp tile's global scales: a pair for each thread's rows. They follow the expert's M tiles.
  static const float2* row_scales(const Matrix& matrix, int expert, int warp_tile) {
    const int warp_tiles = ceil_divide(matrix.rows, 128) * 8 * PARTS;
    const uint8* end = matrix.of(expert) + matrix.expert_bytes;
    return reinterpret_cast<const float2*>(end) - 8 * (warp_tiles - warp_tile);
  }

  static float bias_of_row(const Matrix& matrix, int expert, int part, int row) {
    if constexpr (HAS_BIAS) {
      const int64 first = int64(expert * PARTS + part) * matrix.rows;
      if (row < matrix.rows) return load_float<Bias>(matrix.bias, first + row);
    }
    return 0;
  }
  static float bias(const Matrix& matrix, int expert, int warp_tile, int half) {
    return bias_of_row(matrix, expert, PARTS == 2 ? half : 0, output_row(warp_tile, half));
  }

  static float hidden(float gate, float up) { return activate<Activation>(gate, up); }

  // `sums` is one 16-by-8 tile; the result is for this half's row and the thread's token 0 or 1.
  static float output(const float* sums, int half, int token) {
    if constexpr (ROLE == Role::gate_up) {
      return hidden(sums[2 * half + token], sums[2 + token]);
    } else {
      return sums[2 * half + token];
    }
  }
};
