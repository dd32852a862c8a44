// Attention for one token, whose cost is reading the cache. A head's columns fall in the lanes.
#pragma once

#include "simd/activate.h"
#include "simd/rows.h"

namespace moefuse::MOEFUSE_ISA {

MOEFUSE_INLINE int whole_vectors(int count) { return (count + lanes - 1) / lanes * lanes; }

constexpr int keys_per_prefetch = 8;  // for each key, its branches would rival the arithmetic

// A block's keys and values. The last row is repeated to fill a vector.
struct CachedRows {
  const Byte *keys[attention_keys], *values[attention_keys];

  MOEFUSE_INLINE CachedRows(const CachedHead& head, Index first, int count) {
    for (int row = 0; row < whole_vectors(count); ++row) {
      Index slot = head.slots[first + smaller(row, count - 1)];
      asm("" : "+r"(slot));  // vectors are slower at 64-bit products
      keys[row] = head.keys + slot * head.key_slot_bytes;
      values[row] = head.values + slot * head.value_slot_bytes;
    }
  }
};

// Prefetches a block ahead, and on into the next context, at the pace of the arithmetic. Keys and
// values go side by side, so that two streams are in flight.
class Prefetcher {
 public:
  MOEFUSE_INLINE Prefetcher(const CachedHead& head, const CachedHead& next, Index passes)
      : head_(head),
        next_(next),
        key_bytes_(head.width * float_bytes(head.type)),
        value_bytes_(head.values == head.keys ? 0 : head.value_width * float_bytes(head.type)),
        columns_per_row_((head.width + head.value_width) * passes),
        position_(smaller<Index>(head.length, attention_keys)) {}

  // After this many more columns of keys or values have been multiplied.
  MOEFUSE_INLINE void advance(Index columns) {
    for (owed_ += columns; owed_ >= columns_per_row_; owed_ -= columns_per_row_, ++position_) {
      const bool is_own = position_ < head_.length;
      const CachedHead& head = is_own ? head_ : next_;
      const Index slot =
          head.slots[is_own ? position_ : smaller(position_ - head_.length, next_.length - 1)];
      const Byte* key = head.keys + slot * head.key_slot_bytes;
      const Byte* value = head.values + slot * head.value_slot_bytes;
      for (Index offset = 0; offset < key_bytes_; offset += cache_line) {
        prefetch(key + offset);
        if (offset < value_bytes_) prefetch(value + offset);
      }
    }
  }

 private:
  const CachedHead &head_, &next_;
  const Index key_bytes_, value_bytes_, columns_per_row_;
  Index position_, owed_ = 0;
};

// Turns a block's scores into weights, and returns the factor that earlier weights shrink by.
MOEFUSE_INLINE float weigh(float* scores, int count, PartialSoftmax& softmax) {
  const int end = whole_vectors(count);
  for (int key = count; key < end; ++key) scores[key] = minus_infinity;
  Floats peaks = splat(softmax.largest), totals = {};
  for (int key = 0; key < end; key += lanes) peaks = larger(peaks, load<Floats>(scores + key));
  float largest = peaks[0];
  for (int lane = 1; lane < lanes; ++lane) largest = larger(largest, peaks[lane]);
  for (int key = 0; key < end; key += lanes) {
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
  const CachedRows& cached;
  Prefetcher& prefetcher;
  int count;
  Index width, value_width;
  alignas(64) float weights[queries][attention_keys];
  float shrinks[queries];

  MOEFUSE_INLINE TokenBlock(const CachedRows& cached, Prefetcher& prefetcher, int count,
                            const CachedHead& head)
      : cached(cached),
        prefetcher(prefetcher),
        count(count),
        width(head.width),
        value_width(head.value_width) {}

  MOEFUSE_INLINE void run(const float* query, float* sums, PartialSoftmax* softmaxes) {
    constexpr int rows = lanes / queries;
    for (int first = 0; first < count; first += rows) {
      prefetcher.advance(smaller(rows, count - first) * width);
      float scores[lanes];
      store(scores, dot_block<type, queries>(cached.keys + first, query, width));
      unrolled<queries>(
          [&](int q) { __builtin_memcpy(weights[q] + first, scores + q * rows, rows * 4); });
    }
    for (int q = 0; q < queries; ++q) shrinks[q] = weigh(weights[q], count, softmaxes[q]);
    mix<4>(0, sums);
  }

  // Runs of `vectors` vectors of columns, and then narrower ones.
  template <int vectors>
  MOEFUSE_INLINE void mix(Index column, float* sums) const {
    for (; column + vectors * lanes <= value_width; column += vectors * lanes) {
      const auto sum_at = [&](int q, int v) { return sums + q * value_width + column + v * lanes; };
      Floats mixed[queries][vectors];
      unrolled<queries>([&](int q) {
        unrolled<vectors>([&](int v) { mixed[q][v] = load<Floats>(sum_at(q, v)) * shrinks[q]; });
      });
      for (int key = 0; key < count; ++key) {
        if (key % keys_per_prefetch == 0) {
          prefetcher.advance(smaller(keys_per_prefetch, count - key) * vectors * lanes);
        }
        unrolled<vectors>([&](int v) {
          const Index offset = (column + v * lanes) * float_bytes(type);
          const Floats value = load_floats(cached.values[key] + offset, type);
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

[[gnu::flatten]] inline void attend_token(const CachedHead& head, const CachedHead& next,
                                          const float* queries, Index group, float* sums,
                                          PartialSoftmax* softmaxes) {
  const Index width = head.width, value_width = head.value_width;
  __builtin_memset(sums, 0, group * value_width * sizeof(float));
  for (Index q = 0; q < group; ++q) softmaxes[q] = {minus_infinity, 0};
  Prefetcher prefetcher(head, next, (group + 1) / 2);
  with_float_type(head.type, [&]<Element type>() {
    for (Index first = 0; first < head.length; first += attention_keys) {
      const int count = smaller<Index>(head.length - first, attention_keys);
      const CachedRows cached(head, first, count);
      Index q = 0;
      for (; q + 2 <= group; q += 2) {
        TokenBlock<type, 2>(cached, prefetcher, count, head)
            .run(queries + q * width, sums + q * value_width, softmaxes + q);
      }
      if (q < group) {
        TokenBlock<type, 1>(cached, prefetcher, count, head)
            .run(queries + q * width, sums + q * value_width, softmaxes + q);
      }
    }
  });
}

}  // namespace moefuse::MOEFUSE_ISA
