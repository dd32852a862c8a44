// Joins the splits of decode_attention.cuh: their means, weighted by their shares of the softmax.
// A CTA takes 128 columns of one query head, and its warps take the splits in turn.
#pragma once

#include "decode_attention.cuh"

template <class Kind>
inline void join_splits(const AttentionArguments& arguments) {
  constexpr int WIDTH = Kind::VALUE_WIDTH, HEADS = Kind::KV_HEADS * Kind::GROUP;
  constexpr int TURNS = ceil_divide(Kind::MOST_SPLITS, ATTENTION_WARPS);
  __shared__ __align__(16) float sums[ATTENTION_WARPS][128];
  const int task = blockIdx.x / ceil_divide(WIDTH, 128), sequence = task / HEADS;
  const int first = blockIdx.x % ceil_divide(WIDTH, 128) * 128, column = first + threadIdx.x;
  const int warp = warp_index(), lane = lane_index();
  const Shares<Kind> shares(arguments, arguments.positions[sequence]);
  const int busy = ceil_divide(shares.seen, shares.each);
  const float* masses = arguments.masses + int64(task) * arguments.splits;
  const float* partials = arguments.partials + int64(task) * arguments.splits * WIDTH + first;
  pdl_launch_dependents();
  pdl_wait();

  float4 means[TURNS] = {};
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const int split = turn * ATTENTION_WARPS + warp;
    if (split < busy && first + 4 * lane < WIDTH)
      means[turn] = reinterpret_cast<const float4*>(partials + split * WIDTH)[lane];
  }
  const bool stores = threadIdx.x < 128 && column < WIDTH;
  float gate = 1;
  if (arguments.gates.data && stores)
    gate = sigmoid(
        load_float<typename Kind::Type>(arguments.gates.at(sequence, task % HEADS), column));
  float weights[ceil_divide(Kind::MOST_SPLITS, 32)], peak = MINUS_INFINITY, mass = 0;
#pragma unroll
  for (int split = lane; float& weight : weights) {
    weight = split < busy ? masses[split] : MINUS_INFINITY;
    peak = fmaxf(peak, weight), split += 32;
  }
  peak = value_of(__reduce_max_sync(ALL_LANES, key_of(peak)));
#pragma unroll
  for (float& weight : weights) mass += weight = exp2f(weight - peak);
  mass = warp_sum(mass);

  float4 sum = {};
#pragma unroll
  for (int turn = 0; turn < TURNS; ++turn) {
    const int run = turn * ATTENTION_WARPS;
    add_multiple(sum, means[turn], __shfl_sync(ALL_LANES, weights[run / 32], run % 32 + warp));
  }
  reinterpret_cast<float4*>(sums[warp])[lane] = sum;
  __syncthreads();
  if (!stores) return;
  float total = 0;
#pragma unroll
  for (const auto& part : sums) total += part[threadIdx.x];
  store_float<typename Kind::Type>(arguments.out, task * WIDTH + column,
                                   gate * __fdividef(total, mass));
}
