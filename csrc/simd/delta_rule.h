// The gated delta rule. A state's columns never meet, so they fall in the lanes, and it is stored
// and updated in strips that fit the L1 cache.
#pragma once

#include "simd/rows.h"

namespace moefuse::MOEFUSE_ISA {

inline void convolve(const float* rows, const float* filters, Index taps, Index width, float* out) {
  for (Index column = 0; column < width; column += lanes) {
    Floats sum = {};
    for (Index at = column; at < taps * width; at += width) {
      sum = multiply_add(load<Floats>(rows + at), load<Floats>(filters + at), sum);
    }
    store(out + column, sum);
  }
}

template <int vectors>
MOEFUSE_INLINE void step_strip(const DeltaRule& rule, Index token, Index column) {
  const float *query = rule.queries + token * rule.stride, *key = rule.keys + token * rule.stride;
  float* const strip = rule.state + column * rule.key_width;
  float* const value = rule.values + token * rule.stride + column;
  const auto at = [&](Index row, int v) { return strip + (row * vectors + v) * lanes; };
  // The query meets the old state too, which gives the sums twice as many independent chains.
  Floats recalled[vectors] = {}, read[vectors] = {}, overlap = {}, deltas[vectors];
  for (Index row = 0; row < rule.key_width; ++row) {
    unrolled<vectors>([&](int v) {
      const Floats old = load<Floats>(at(row, v));
      recalled[v] = multiply_add(old, splat(key[row]), recalled[v]);
      read[v] = multiply_add(old, splat(query[row]), read[v]);
    });
  }
  for (Index row = 0; row < rule.key_width; row += lanes) {
    overlap = multiply_add(load<Floats>(query + row), load<Floats>(key + row), overlap);
  }
  const float decay = rule.decays[token], alike = sum_of(overlap);
  unrolled<vectors>([&](int v) {
    deltas[v] = (load<Floats>(value + v * lanes) - recalled[v] * decay) * rule.strengths[token];
    store(value + v * lanes, multiply_add(deltas[v], splat(alike), read[v] * decay));
  });
  for (Index row = 0; row < rule.key_width; ++row) {
    const Floats weight = splat(key[row]);
    unrolled<vectors>([&](int v) {
      store(at(row, v), multiply_add(deltas[v], weight, load<Floats>(at(row, v)) * decay));
    });
  }
}

// Strips of `vectors` vectors, and then narrower ones.
template <int vectors>
MOEFUSE_INLINE void delta_rule_from(Index column, const DeltaRule& rule) {
  for (; column + vectors * lanes <= rule.value_width; column += vectors * lanes) {
    for (Index token = 0; token < rule.tokens; ++token) step_strip<vectors>(rule, token, column);
  }
  if constexpr (vectors > 1) delta_rule_from<vectors / 2>(column, rule);
}

[[gnu::flatten]] inline void delta_rule(const DeltaRule& given) {
  const DeltaRule rule = given;  // which no store can then change
  delta_rule_from<4>(0, rule);
}

}  // namespace moefuse::MOEFUSE_ISA
