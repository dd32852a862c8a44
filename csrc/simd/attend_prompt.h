// Attention for many queries of one KV head, whose cost is arithmetic. Queries fall in the lanes,
// so that neither the two products nor the softmax ever sum across lanes.
#pragma once

#include "simd/activate.h"

namespace moefuse::MOEFUSE_ISA {

constexpr int query_vectors = prompt_queries / lanes;
constexpr int product_rows = 4;
using QueryRow = Floats[query_vectors];

// Lanes of `a` and `b` in turn, from the `first` of each on.
template <int first, int... lane>
MOEFUSE_INLINE Floats interleave(Floats a, Floats b, Lanes<lane...>) {
  return __builtin_shufflevector(a, b, (first + lane / 2 + lane % 2 * lanes)...);
}

MOEFUSE_INLINE void transpose(Floats (&square)[lanes]) {
  unrolled<__builtin_ctz(lanes)>([&](int) {
    Floats mixed[lanes];
    unrolled<lanes / 2>([&](int row) {
      mixed[2 * row] = interleave<0>(square[row], square[row + lanes / 2], each_lane);
      mixed[2 * row + 1] = interleave<lanes / 2>(square[row], square[row + lanes / 2], each_lane);
    });
    unrolled<lanes>([&](int row) { square[row] = mixed[row]; });
  });
}

// target[row] = start(row) + the sum over `depth` of factor(row, depth) * source[depth]
// for the vectors of queries from `first` on.
template <int first = 0, class Start, class Factor>
MOEFUSE_INLINE void multiply_queries(Index rows, Index depths, const Start& start,
                                     const Factor& factor, const QueryRow* source,
                                     QueryRow* target) {
  constexpr int most = sum_registers >= 16 ? 4 : sum_registers / product_rows;
  constexpr int vectors = first + most <= query_vectors ? most : query_vectors - first;
  for (Index row = 0; row < rows; row += product_rows) {
    Floats sums[product_rows][vectors];
    unrolled<product_rows>(
        [&](int r) { unrolled<vectors>([&](int v) { sums[r][v] = start(row + r, first + v); }); });
    for (Index depth = 0; depth < depths; ++depth) {
      unrolled<product_rows>([&](int r) {
        const Floats scalar = splat(factor(row + r, depth));
        unrolled<vectors>([&](int v) {
          sums[r][v] = multiply_add(source[depth][first + v], scalar, sums[r][v]);
        });
      });
    }
    unrolled<product_rows>(
        [&](int r) { unrolled<vectors>([&](int v) { target[row + r][first + v] = sums[r][v]; }); });
  }
  if constexpr (first + vectors < query_vectors) {
    multiply_queries<first + vectors>(rows, depths, start, factor, source, target);
  }
}

MOEFUSE_INLINE void hide_keys(const PromptQueries& queries, int first, int count,
                              QueryRow* scores) {
  for (int v = 0; v < query_vectors; ++v) {
    const Ints begin = load<Ints>(queries.begins + v * lanes) - first;
    const Ints end = load<Ints>(queries.ends + v * lanes) - first;
    for (int key = 0; key < count; ++key) {
      scores[key][v] = (begin <= key) & (key < end) ? scores[key][v] : splat(minus_infinity);
    }
  }
}

struct OnlineSoftmax {
  QueryRow largest, totals = {};
  QueryRow shrinks;  // what the last block's larger scores make of the earlier sums

  // Finite, so that a query that has seen no key yet takes no difference of infinities.
  MOEFUSE_INLINE OnlineSoftmax() {
    for (Floats& vector : largest) vector = splat(-__FLT_MAX__);
  }

  // Turns a block's scores into weights, several vectors side by side to hide the latencies.
  MOEFUSE_INLINE void add(int count, QueryRow* scores) {
    constexpr int vectors = 4;
    for (int first = 0; first < query_vectors; first += vectors) {
      Floats peaks[vectors], sums[vectors], powers[vectors];
      unrolled<vectors>([&](int v) { peaks[v] = largest[first + v], sums[v] = Floats{}; });
      for (int key = 0; key < count; ++key) {
        unrolled<vectors>([&](int v) { peaks[v] = larger(peaks[v], scores[key][first + v]); });
      }
      for (int key = 0; key < count; ++key) {
        unrolled<vectors>([&](int v) { powers[v] = scores[key][first + v] - peaks[v]; });
        exponentiate(powers);
        unrolled<vectors>([&](int v) { sums[v] += scores[key][first + v] = powers[v]; });
      }
      unrolled<vectors>([&](int v) {
        shrinks[first + v] = exponential(largest[first + v] - peaks[v]);
        totals[first + v] = multiply_add(totals[first + v], shrinks[first + v], sums[v]);
        largest[first + v] = peaks[v];
      });
    }
  }
};

[[gnu::flatten]] inline void attend_prompt(const CachedHead& head, const PromptQueries& queries,
                                           float* scratch) {
  const Index width = head.width, value_width = head.value_width;
  QueryRow* const columns = reinterpret_cast<QueryRow*>(scratch);
  QueryRow *const sums = columns + width, *const weights = sums + value_width;
  float* const block = reinterpret_cast<float*>(weights + prompt_keys);
  __builtin_memset(sums, 0, value_width * sizeof(QueryRow));
  for (int v = 0; v < query_vectors; ++v) {
    for (Index column = 0; column < width; column += lanes) {
      Floats square[lanes];
      unrolled<lanes>([&](int lane) {
        const int query = v * lanes + lane;
        square[lane] =
            query < queries.count ? load<Floats>(queries.inputs[query] + column) : Floats{};
      });
      transpose(square);
      unrolled<lanes>([&](int lane) { columns[column + lane][v] = square[lane]; });
    }
  }
  Range common{0, head.length};  // the keys that every query sees
  for (int query = 0; query < queries.count; ++query) {
    common.begin = larger<Index>(common.begin, queries.begins[query]);
    common.end = smaller<Index>(common.end, queries.ends[query]);
  }
  OnlineSoftmax softmax;

  for (Index first = 0; first < head.length; first += prompt_keys) {
    const Index count = smaller<Index>(head.length - first, prompt_keys);
    const Index padded = (count + product_rows - 1) / product_rows * product_rows;
    const auto gather = [&](const Byte* data, Index slot_bytes, Index count_in_row) {
      for (Index key = 0; key < padded; ++key) {
        const Index slot = head.slots[first + smaller(key, count - 1)];
        widen(data + slot * slot_bytes, head.type, count_in_row, block + key * count_in_row);
      }
    };
    gather(head.keys, head.key_slot_bytes, width);
    multiply_queries(
        padded, width, [](Index, int) { return Floats{}; },
        [&](Index key, Index column) { return block[key * width + column]; }, columns, weights);
    if (first < common.begin || first + count > common.end)
      hide_keys(queries, first, count, weights);
    softmax.add(count, weights);
    gather(head.values, head.value_slot_bytes, value_width);
    multiply_queries(
        value_width, count,
        [&](Index column, int v) { return sums[column][v] * softmax.shrinks[v]; },
        [&](Index column, Index key) { return block[key * value_width + column]; }, weights, sums);
  }

  for (int query = 0; query < queries.count; ++query) {
    const int v = query / lanes, lane = query % lanes;
    *queries.log_totals[query] = softmax.largest[v][lane] + __builtin_logf(softmax.totals[v][lane]);
  }
  for (int v = 0; v * lanes < queries.count; ++v) {
    const Ints sees_any =
        load<Ints>(queries.begins + v * lanes) < load<Ints>(queries.ends + v * lanes);
    const Floats factors = sees_any ? 1 / softmax.totals[v] : Floats{};
    for (Index column = 0; column < value_width; column += lanes) {
      Floats square[lanes];
      unrolled<lanes>([&](int lane) { square[lane] = sums[column + lane][v] * factors; });
      transpose(square);
      unrolled<lanes>([&](int lane) {
        const int query = v * lanes + lane;
        if (query < queries.count) store(queries.outputs[query] + column, square[lane]);
      });
    }
  }
}

}  // namespace moefuse::MOEFUSE_ISA
