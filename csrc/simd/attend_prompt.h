// Attention for many queries of one KV head, whose cost is arithmetic. Queries fall in the lanes,
// so that neither the two products nor the softmax ever sum across lanes.
#pragma once

#include "simd/activate.h"

namespace moefuse::MOEFUSE_ISA {

constexpr int query_vectors = prompt_queries / lanes;
constexpr int product_rows = 4;
using QueryRow = Floats[query_vectors];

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

[[gnu::flatten]] inline void attend_prompt(const CachedHead& head, const PromptQueries& queries,
                                           float* scratch) {
  const Index width = head.width, value_width = head.value_width;
  QueryRow* const columns = reinterpret_cast<QueryRow*>(scratch);
  QueryRow *const sums = columns + width, *const weights = sums + value_width;
  float* const block = reinterpret_cast<float*>(weights + prompt_keys);
  __builtin_memset(scratch, 0, (width + value_width) * sizeof(QueryRow));
  for (int query = 0; query < queries.count; ++query) {
    for (Index column = 0; column < width; ++column) {
      scratch[column * prompt_queries + query] = queries.inputs[query][column];
    }
  }
  // Finite, so that a query that has seen no key yet takes no difference of infinities.
  QueryRow largest, totals = {}, shrinks;
  for (Floats& vector : largest) vector = splat(-__FLT_MAX__);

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
    for (int v = 0; v < query_vectors; ++v) {
      const Ints begin = load<Ints>(queries.begins + v * lanes) - static_cast<int>(first);
      const Ints end = load<Ints>(queries.ends + v * lanes) - static_cast<int>(first);
      Floats peak = largest[v], total = {};
      for (int key = 0; key < count; ++key) {
        weights[key][v] = (begin <= key) & (key < end) ? weights[key][v] : splat(minus_infinity);
        peak = larger(peak, weights[key][v]);
      }
      for (int key = 0; key < count; ++key) {
        total += weights[key][v] = exponential(weights[key][v] - peak);
      }
      shrinks[v] = exponential(largest[v] - peak);
      totals[v] = multiply_add(totals[v], shrinks[v], total);
      largest[v] = peak;
    }
    gather(head.values, head.value_slot_bytes, value_width);
    multiply_queries(
        value_width, count, [&](Index column, int v) { return sums[column][v] * shrinks[v]; },
        [&](Index column, Index key) { return block[key * value_width + column]; }, weights, sums);
  }

  for (int query = 0; query < queries.count; ++query) {
    const float total = totals[query / lanes][query % lanes];
    const float factor = queries.begins[query] < queries.ends[query] ? 1 / total : 0;
    *queries.log_totals[query] = largest[query / lanes][query % lanes] + __builtin_logf(total);
    const float* source = reinterpret_cast<const float*>(sums) + query;
    for (Index column = 0; column < value_width; ++column) {
      queries.outputs[query][column] = source[column * prompt_queries] * factor;
    }
  }
}

}  // namespace moefuse::MOEFUSE_ISA
