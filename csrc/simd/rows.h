// Arithmetic on rows of floats whose widths are multiples of `width_alignment`.
#pragma once

#include "simd/activate.h"

namespace moefuse::MOEFUSE_ISA {

// Lane i of the result is the sum of all the lanes of `vectors[i]`.
MOEFUSE_INLINE Floats sums_of(Floats (&vectors)[lanes]) {
  unrolled<lanes - 1>([&](int turn) {
    // The vectors are a queue: each turn takes two from its front and puts their join at its back.
    vectors[turn] = add_pairs(vectors[2 * turn % lanes], vectors[(2 * turn + 1) % lanes]);
  });
  return vectors[lanes - 2];
}

MOEFUSE_INLINE float sum_of(Floats vector) {
  for (int count = lanes; count > 1; count /= 2) vector = add_pairs(vector, vector);
  return vector[0];
}

// GCC would otherwise fold the load into each instruction that uses it, and loads are what is
// scarce.
MOEFUSE_INLINE Floats load_once(const float* source) {
  using Unaligned [[gnu::vector_size(sizeof(Floats)), gnu::aligned(4), gnu::may_alias]] = float;
  return *reinterpret_cast<const volatile Unaligned*>(source);
}

// The products of `lanes / inputs` rows with each of `inputs` consecutive rows of `x`.
template <Element type, int inputs>
MOEFUSE_INLINE Floats dot_block(const Byte* const* rows, const float* x, Index width) {
  constexpr int count = lanes / inputs;
  Floats sums[lanes] = {};
  for (Index column = 0; column < width; column += lanes) {
    Floats given[inputs];
    unrolled<inputs>([&](int input) { given[input] = load_once(x + input * width + column); });
    unrolled<count>([&](int row) {
      const Floats values = load_floats(rows[row] + column * float_bytes(type), type);
      unrolled<inputs>([&](int input) {
        Floats& sum = sums[input * count + row];
        sum = multiply_add(values, given[input], sum);
      });
    });
  }
  return sums_of(sums);
}

[[gnu::flatten]] inline void dot_rows(Input rows, Index count, Index width, const float* x,
                                      Index tokens, float* out, Index out_stride) {
  constexpr int block_rows = lanes / 2;
  with_float_type(rows.type, [&]<Element type>() {
    for (Index first = 0; first < count; first += block_rows) {
      const Index used = smaller<Index>(count - first, block_rows);
      const Byte* pointers[lanes];
      for (int row = 0; row < lanes; ++row) {
        pointers[row] =
            rows.data + (first + smaller<Index>(row, used - 1)) * width * float_bytes(type);
      }
      for (Index token = 0; token < tokens; token += 2) {
        const bool is_pair = token + 1 < tokens;
        const Floats sums = is_pair ? dot_block<type, 2>(pointers, x + token * width, width)
                                    : dot_block<type, 1>(pointers, x + token * width, width);
        for (int input = 0; input <= is_pair; ++input) {
          float* target = out + (token + input) * out_stride + first;
          for (int row = 0; row < used; ++row) target[row] = sums[input * block_rows + row];
        }
      }
    }
  });
}

inline void normalize(const float* x, const Norm& norm, Index count, float* out) {
  const auto [gain, width, epsilon, offset] = norm;
  for (const float* end = x + count; x < end; x += width, out += width) {
    Floats squares = {};
    for (Index column = 0; column < width; column += lanes) {
      squares = multiply_add(load<Floats>(x + column), load<Floats>(x + column), squares);
    }
    const float factor = 1 / __builtin_sqrtf(sum_of(squares) / width + epsilon);
    for (Index column = 0; column < width; column += lanes) {
      Floats gains = splat(offset);
      if (gain.data) gains += load_floats(gain.data + column * float_bytes(gain.type), gain.type);
      store(out + column, load<Floats>(x + column) * factor * gains);
    }
  }
}

inline void gate(const float* logits, Index width, float* target) {
  for (Index column = 0; column < width; column += lanes) {
    const Floats power = exponential(-load<Floats>(logits + column));
    store(target + column, load<Floats>(target + column) / (1 + power));
  }
}

inline void add_scaled(const float* source, float factor, Index width, float* target) {
  for (Index column = 0; column < width; column += lanes) {
    store(target + column, multiply_add(load<Floats>(source + column), splat(factor),
                                        load<Floats>(target + column)));
  }
}

inline void rotate(const float* __restrict angles, Index pairs, bool is_interleaved,
                   float* __restrict head) {
  const auto turn = [&](Index step, Index distance) {
    for (Index pair = 0; pair < pairs; ++pair) {
      const float cosine = angles[pair], sine = angles[pairs + pair];
      const float first = head[pair * step], second = head[pair * step + distance];
      head[pair * step] = first * cosine - second * sine;
      head[pair * step + distance] = second * cosine + first * sine;
    }
  };
  is_interleaved ? turn(2, 1) : turn(1, pairs);
}

}  // namespace moefuse::MOEFUSE_ISA
