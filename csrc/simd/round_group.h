// Rounds one group of weights as formats/quantize.py defines. The candidate steps fall in the
// lanes, so a group may have any length, and every instruction set makes the same choice.
#pragma once

#include "simd/convert.h"

namespace moefuse::MOEFUSE_ISA {

MOEFUSE_INLINE Floats nearest_between(Floats x, Floats lowest, Floats highest) {
  return smaller(larger(x, lowest), highest) + rounding_shift - rounding_shift;
}

// Candidate grids. A value becomes a whole number of steps from `lowest` to `highest`.
struct Grids {
  Floats steps, inverses, lowest, highest;
  Halves stored_steps;

  MOEFUSE_INLINE static Grids around(const Rounding& rule, Floats wanted, float middle) {
    Grids grids;
    const auto stored = [&] {
      return load_floats(reinterpret_cast<const Byte*>(&grids.stored_steps), rule.scale_type);
    };
    wanted = larger(wanted, splat(__FLT_MIN__));
    store_floats(reinterpret_cast<Byte*>(&grids.stored_steps), rule.scale_type, wanted);
    grids.stored_steps -= __builtin_convertvector(stored() < wanted, Halves);
    grids.steps = stored();
    grids.inverses = 1 / grids.steps;
    const Floats top = splat(rule.top_code);
    grids.lowest = rule.has_zeros
                       ? -nearest_between(top / 2 - middle * grids.inverses, Floats{}, top)
                       : -(top + 1) / 2;
    grids.highest = grids.lowest + top;
    return grids;
  }
};

// The codes of `values` on one lane's grid.
MOEFUSE_INLINE void write_codes(const float* __restrict values, Index count, const Grids& grids,
                                int lane, Byte* __restrict codes) {
  const float inverse = grids.inverses[lane];
  const float lowest = grids.lowest[lane], highest = grids.highest[lane];
  const int zero = static_cast<int>(-lowest);
  for (Index column = 0; column < count; ++column) {
    const float steps = smaller(larger(values[column] * inverse, lowest), highest);
    codes[column] = static_cast<Byte>(as<std::int32_t>(steps + rounding_shift) + zero);
  }
}

// Of the values times `factor`. Every instruction set adds in the same order.
MOEFUSE_INLINE float mean_square(const float* values, Index count, float factor) {
  using Quad [[gnu::vector_size(16)]] = float;
  Quad sums = {};
  Index column = 0;
  for (; column + 4 <= count; column += 4) {
    const Quad scaled = load<Quad>(values + column) * factor;
    sums += scaled * scaled;
  }
  float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (; column < count; ++column) sum += (values[column] * factor) * (values[column] * factor);
  return sum / count;
}

[[gnu::flatten]] inline RoundedGroup round_group(const Rounding& rule, const float* values,
                                                 Index count, Byte* codes) {
  // As integers, the bits of floats of one sign order as their magnitudes do, with NaN last.
  std::int32_t high_bits = 0;
  std::uint32_t low_bits = 0x80000000;
  for (Index column = 0; column < count; ++column) {
    high_bits = larger(high_bits, as<std::int32_t>(values[column]));
    low_bits = larger(low_bits, as<std::uint32_t>(values[column]));
  }
  const float low = as<float>(low_bits), high = as<float>(high_bits);
  if (!(high - low <= __FLT_MAX__)) return {};
  const float half = (rule.top_code + 1) / 2;
  const float full_step =
      rule.has_zeros ? (high - low) / rule.top_code : larger(-low / half, high / (half - 1));

  constexpr int vectors = rounding_candidates / lanes;
  Grids grids[vectors];
  for (int v = 0; v < (rule.searches ? vectors : 1); ++v) {
    const Floats fractions = load<Floats>(rule.fractions + v * lanes);
    grids[v] = Grids::around(rule, full_step * fractions, (high + low) / 2);
  }
  int best = 0;
  if (rule.searches) {
    const float unit = grids[0].inverses[0];  // keeps the squares in range
    const float least_importance = mean_square(values, count, unit);
    Floats errors[vectors] = {};
    for (Index column = 0; column < count; ++column) {
      const float size = values[column] * unit,
                  importance = least_importance + rule.emphasis * size * size;
      unrolled<vectors>([&](int v) {
        const Floats steps = values[column] * grids[v].inverses;
        const Floats miss = steps - nearest_between(steps, grids[v].lowest, grids[v].highest);
        errors[v] += miss * miss * importance;
      });
    }
    float in_one_unit[rounding_candidates];
    for (int v = 0; v < vectors; ++v) {
      const Floats ratios = grids[v].steps * unit;
      store(in_one_unit + v * lanes, errors[v] * (ratios * ratios));
    }
    float least = in_one_unit[0];
    for (int candidate = 1; candidate < rounding_candidates; ++candidate) {
      best = in_one_unit[candidate] < least ? candidate : best;
      least = smaller(least, in_one_unit[candidate]);
    }
  }
  const Grids& chosen = grids[best / lanes];
  write_codes(values, count, chosen, best % lanes, codes);
  return {true, chosen.stored_steps[best % lanes], static_cast<Byte>(-chosen.lowest[best % lanes])};
}

}  // namespace moefuse::MOEFUSE_ISA
