// Each token's weighted sum of its slots' results, in float32 and in a fixed order.
#pragma once

#include "numbers.cuh"

struct CombineArguments {
  const uint4* y;  // [sorted slots, vectors]
  const int* positions;
  const void* weights;
  uint4* out;
  int vectors;  // of 8 values, in a row
  int tokens;
  int discards;  // whether y leaves the L2 cache once read, and so is never written to memory
};

template <class Slot>
inline void widen_vector(uint4 vector, float (&values)[8]) {
  const uint32 pairs[4] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const float2 both = Slot::widen(pairs[pair]);
    values[2 * pair] = both.x, values[2 * pair + 1] = both.y;
  }
  if constexpr (same_type<Slot, StretchedFloat16>) {
    if (!Slot::needs_stretching(pairs)) return;
#pragma unroll
    for (float& value : values) value = Slot::stretch(value);
  }
}

template <int TOP_K, class Weight, class Slot, class Type>
inline void combine(const CombineArguments& arguments) {
  constexpr int BATCH = TOP_K <= 12 ? TOP_K : 8;  // loads in flight
  const uint32 index = blockIdx.x * blockDim.x + threadIdx.x;
  const int token = index / arguments.vectors, vector = index % arguments.vectors;
  pdl_launch_dependents();
  const uint32 lanes = __ballot_sync(ALL_LANES, token < arguments.tokens);
  if (token >= arguments.tokens) return;
  float sums[8] = {};
  for (int first = 0; first < TOP_K; first += BATCH) {
    int positions[BATCH];
    float weights[BATCH];
    uint4 values[BATCH];
    // These are ready: the grouped GEMM lets this one start only after its own wait.
#pragma unroll
    for (int each = 0; each < BATCH; ++each) {
      const int slot = token * TOP_K + min(first + each, TOP_K - 1);
      positions[each] = first + each < TOP_K ? __ldcg(arguments.positions + slot) : -1;
      weights[each] = load_float<Weight>(arguments.weights, slot);
    }
    pdl_wait();
#pragma unroll
    for (int each = 0; each < BATCH; ++each) {
      const uint4* row = arguments.y + int64(positions[each]) * arguments.vectors;
      values[each] = positions[each] < 0 ? uint4{} : __ldcs(row + vector);
    }
#pragma unroll
    for (int each = 0; each < BATCH; ++each) {
      const float weight = positions[each] < 0 ? 0 : weights[each];  // which may be NaN there
      float widened[8];
      widen_vector<Slot>(values[each], widened);
#pragma unroll
      for (int place = 0; place < 8; ++place) sums[place] += weight * widened[place];
    }
    if (!arguments.discards) continue;
    __syncwarp(lanes);  // a line is eight lanes'
#pragma unroll
    for (int each = 0; each < BATCH; ++each) {
      const uint4* row = arguments.y + int64(positions[each]) * arguments.vectors;
      if (vector % 8 == 0 && positions[each] >= 0) discard_line(row + vector);
    }
  }
  arguments.out[index] = {Type::pair(sums[0], sums[1]), Type::pair(sums[2], sums[3]),
                          Type::pair(sums[4], sums[5]), Type::pair(sums[6], sums[7])};
}
