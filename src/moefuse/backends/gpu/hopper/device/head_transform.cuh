// What a warp does to a new head before attention: an RMS norm, and a rotation; see `Rotary`.
#pragma once

#include "routing.cuh"

// `Rule` has WIDTH, PAIRS, IS_INTERLEAVED, IS_NORMED and GAIN_OFFSET.
template <class Type, class Gain, class Rule>
class HeadTransform {
  static constexpr int PAIRS = Rule::PAIRS, TURNED_RUNS = ceil_divide(2 * PAIRS, 32);
  static constexpr int RUNS = Rule::IS_NORMED ? Rule::WIDTH / 32 : TURNED_RUNS;

  float own_[RUNS + 1], other_[TURNED_RUNS + 1];  // the factors of a column and of its partner

  static bool leads(int column) { return Rule::IS_INTERLEAVED ? column % 2 == 0 : column < PAIRS; }
  static int partner_of(int column) {
    const int distance = column >= 2 * PAIRS ? 0 : Rule::IS_INTERLEAVED ? 1 : PAIRS;
    return column + (leads(column) ? distance : -distance);
  }
  static float gain_of(const void* gain, int column) {
    if constexpr (same_type<Gain, Absent>) {
      return 1;
    } else {
      return load_float<Gain>(gain, column) + Rule::GAIN_OFFSET;
    }
  }

 public:
  // `angles` are each pair's cosine and sine.
  HeadTransform(const void* gain, const float2* angles) {
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const int column = 32 * run + lane_index(), partner = partner_of(column);
      own_[run] = gain_of(gain, column);
      if (run >= TURNED_RUNS) continue;
      const int pair = Rule::IS_INTERLEAVED ? column / 2 : min(column, partner);
      const float2 angle = column < 2 * PAIRS ? angles[pair] : float2{1, 0};
      own_[run] *= angle.x;
      other_[run] = gain_of(gain, partner) * (leads(column) ? -angle.y : angle.y);
    }
  }

  // In place, in shared memory.
  void apply(void* head, float epsilon) const {
    float turned[RUNS + 1], squares = 0;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const int column = 32 * run + lane_index();
      const float value = load_float<Type>(head, column);
      squares += value * value, turned[run] = value * own_[run];
      if (run < TURNED_RUNS)
        turned[run] += load_float<Type>(head, partner_of(column)) * other_[run];
    }
    const float scale = Rule::IS_NORMED ? rsqrtf(warp_sum(squares) / Rule::WIDTH + epsilon) : 1;
    __syncwarp();
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      store_float<Type>(head, 32 * run + lane_index(), turned[run] * scale);
    }
    __syncwarp();
  }
};
