// Attention for one token, whose cost is reading the cache. A head's columns fall in the lanes.
#pragma once

#include "simd/activate.h"
#include "simd/rows.h"

namespace moefuse::MOEFUSE_ISA {

// A block's rows of keys or of values. Past the context's end, they repeat its last row.
struct CachedRows {
  const Byte* rows[attention_keys];

  MOEFUSE_INLINE void find(const CachedHead& head, const Byte* data, Index slot_bytes,
                           Index first) {
    for (int row = 0; row < attention_keys; ++row) {
      rows[row] = data + head.slots[smaller(first + row, head.length - 1)] * slot_bytes;
    }
  }

  MOEFUSE_INLINE void prefetch_row(int row, Index bytes) const {
    for (Index offset = 0; offset < bytes; offset += cache_line) {
      prefetch(rows[row] + offset);
    }
  }
};

// Turns a block's scores into weights, and returns the factor that earlier weights shrink by.
MOEFUSE_INLINE float weigh(float* scores, int count, PartialSoftmax& softmax) {
  for (int key = count; key < attention_keys; ++key) scores[key] = minus_infinity;
  Floats peaks = splat(softmax.largest), totals = {};
  for (int key = 0; key < attention_keys; key += lanes) {
    peaks = larger(peaks, load<Floats>(scores + key));
  }
  float largest = peaks[0];
  for (int lane = 1; lane < lanes; ++lane) largest = larger(largest, peaks[lane]);
  for (int key = 0; key < attention_keys; key += lanes) {
    const Floats weights = exponential(load<Floats>(scores + key) - largest);
    store(scores + key, weights);
    totals += weights;
  }
  const float shrink = exponential(splat(softmax.largest - largest))[0];
  softmax = {largest, softmax.total * shrink + sum_of(totals)};
  return shrink;
}

// One block of keys, for `queries` queries of the group.
template <Element type, int queries>
struct TokenBlock {
  const CachedRows &keys, &values, &next_keys;
  int count;
  Index width;
  alignas(64) float weights[queries][attention_keys];
  float shrinks[queries];

  MOEFUSE_INLINE TokenBlock(const CachedRows (&rows)[3], int turn, int count, Index width)
      : keys(rows[turn]), values(rows[2]), next_keys(rows[1 - turn]), count(count), width(width) {}

  MOEFUSE_INLINE void run(const float* query, float* sums, PartialSoftmax* softmaxes) {
    constexpr int rows = lanes / queries;
    for (int first = 0; first < count; first += rows) {
      unrolled<rows>([&](int row) { values.prefetch_row(first + row, width * float_bytes(type)); });
      float scores[lanes];
      store(scores, dot_block<type, queries>(keys.rows + first, query, width));
      unrolled<queries>(
          [&](int q) { __builtin_memcpy(weights[q] + first, scores + q * rows, rows * 4); });
    }
    for (int q = 0; q < queries; ++q) shrinks[q] = weigh(weights[q], count, softmaxes[q]);
    mix<4>(0, sums);
  }

  // Runs of `vectors` vectors of columns, and then narrower ones.
  template <int vectors>
  MOEFUSE_INLINE void mix(Index column, float* sums) const {
    for (; column + vectors * lanes <= width; column += vectors * lanes) {
      const auto sum_at = [&](int q, int v) { return sums + q * width + column + v * lanes; };
      Floats mixed[queries][vectors];
      unrolled<queries>([&](int q) {
        unrolled<vectors>([&](int v) { mixed[q][v] = load<Floats>(sum_at(q, v)) * shrinks[q]; });
      });
      for (int key = 0; key < count; ++key) {
        unrolled<vectors>([&](int v) {
          const Index offset = (column + v * lanes) * float_bytes(type);
          if (v * lanes * float_bytes(type) % cache_line == 0) {
            prefetch(next_keys.rows[key] + offset);
          }
          const Floats value = load_floats(values.rows[key] + offset, type);
          unrolled<queries>([&](int q) {
            mixed[q][v] = multiply_add(value, splat(weights[q][key]), mixed[q][v]);
          });
        });
      }
      unrolled<queries>(
          [&](int q) { unrolled<vectors>([&](int v) { store(sum_at(q, v), mixed[q][v]); }); });
    }
    if constexpr (vectors > 1) mix<vectors / 2>(column, sums);
  }
};

[[gnu::flatten]] inline void attend_token(const CachedHead& head, const float* queries, Index group,
                                          float* sums, PartialSoftmax* softmaxes) {
  const Index width = head.width;
  __builtin_memset(sums, 0, group * width * sizeof(float));
  for (Index q = 0; q < group; ++q) softmaxes[q] = {minus_infinity, 0};
  CachedRows rows[3];  // this block's keys and the next one's, in turns, and the values
  rows[0].find(head, head.keys, head.key_slot_bytes, 0);
  with_float_type(head.type, [&]<Element type>() {
    for (Index first = 0; first < head.length; first += attention_keys) {
      const int turn = first / attention_keys % 2;
      const int count = smaller<Index>(head.length - first, attention_keys);
      rows[1 - turn].find(head, head.keys, head.key_slot_bytes, first + attention_keys);
      rows[2].find(head, head.values, head.value_slot_bytes, first);
      Index q = 0;
      for (; q + 2 <= group; q += 2) {
        TokenBlock<type, 2>(rows, turn, count, width)
            .run(queries + q * width, sums + q * width, softmaxes + q);
      }
      if (q < group) {
        TokenBlock<type, 1>(rows, turn, count, width)
            .run(queries + q * width, sums + q * width, softmaxes + q);
      }
    }
  });
}

}  // namespace moefuse::MOEFUSE_ISA
