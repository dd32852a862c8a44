// Activations in 8 bits; see formats/activations.py. Each token has a scale for every K tile.
//
// The weights' columns lie in the order that suits a 16-bit MMA's threads, so these do
// too: of each 16 columns, word t holds those at 2 t plus 0, 8, 1 and 9.
#pragma once

#include "numbers.cuh"

constexpr int QUANTIZED_TILE_K = 128;
constexpr int QUANTIZED_TOKEN_BYTES = QUANTIZED_TILE_K + 4;  // in a K tile, with its scale

struct Fp8 {
  using Sum = float;
  static constexpr float LARGEST = 448;

  static uint32 pack(float a, float b, float c, float d) {
    uint32 word;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(word)
        : "f"(a), "f"(b), "f"(c), "f"(d));
    return word;
  }
};

// Operands that only weights have.
struct E5M2 {};
struct Uint8 {};

struct Int8 {
  using Sum = int;
  static constexpr float LARGEST = 127;

  static uint32 pack(float a, float b, float c, float d) {
    // Adding 1.5 * 2^23 rounds to an integer in the low byte, at four times the rate of `cvt`.
    const auto code = [](float value) { return __float_as_uint(__fadd_rn(value, 0x1.8p23f)); };
    return __byte_perm(__byte_perm(code(a), code(b), 0x40), __byte_perm(code(c), code(d), 0x40),
                       0x5410);
  }
};

// Unlike fmaxf, it lets NaN through, which then reaches the results by way of the scale.
inline float larger_magnitude(float so_far, float value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(so_far) : "f"(fabsf(value)));
  return so_far;
}

// Of values that are spread over `LANES` neighbouring lanes.
template <int LANES, int COUNT>
inline float largest_magnitude(const float (&values)[COUNT]) {
  float largest = 0x1p-100f;  // so that zeros and dead experts have a finite inverse
#pragma unroll
  for (const float value : values) largest = larger_magnitude(largest, value);
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) {
    largest = larger_magnitude(largest, __shfl_xor_sync(ALL_LANES, largest, distance));
  }
  return largest;
}

// Quantizes one token's K tile.
template <class Quantized>
struct GroupQuantizer {
  float scale, inverse;

  explicit GroupQuantizer(float largest)
      : scale(largest * (1 / Quantized::LARGEST)), inverse(Quantized::LARGEST / largest) {}

  // Two neighbouring columns, and the two that are 8 further on.
  uint32 word(const float* near, const float* far) const {
    return Quantized::pack(near[0] * inverse, far[0] * inverse, near[1] * inverse,
                           far[1] * inverse);
  }
  uint4 vector(const float (&values)[16]) const {
    return {word(values, values + 8), word(values + 2, values + 10), word(values + 4, values + 12),
            word(values + 6, values + 14)};
  }
};

struct QuantizeArguments {
  const uint4* x;
  uint4* codes;   // [rows, k_tiles, 128]
  float* scales;  // [rows, k_tiles]
  int rows;
  int vectors;  // of 8 values, in a row of x
  int k_tiles;
};

// A thread takes 16 columns at a time. The grid is one wave, so the next kernel runs beside it.
template <class Type, class Quantized>
inline void quantize_rows(const QuantizeArguments& arguments) {
  const uint32 in_row = 8 * arguments.k_tiles, count = arguments.rows * in_row;
  pdl_wait();
  pdl_launch_dependents();
  for (uint32 first = blockIdx.x * blockDim.x; first < count; first += gridDim.x * blockDim.x) {
    const uint32 index = first + threadIdx.x, row = index / in_row;
    float values[16];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int vector = 2 * (index - row * in_row) + half;
      const bool present = index < count && vector < arguments.vectors;
      const uint4 read = present ? arguments.x[row * arguments.vectors + vector] : uint4{};
      const uint32 pairs[4] = {read.x, read.y, read.z, read.w};
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float2 both = Type::widen(pairs[pair]);
        values[8 * half + 2 * pair] = both.x, values[8 * half + 2 * pair + 1] = both.y;
      }
    }
    const GroupQuantizer<Quantized> quantizer(largest_magnitude<8>(values));
    if (index >= count) continue;
    arguments.codes[index] = quantizer.vector(values);
    if (index % 8 == 0) arguments.scales[index / 8] = quantizer.scale;
  }
}
