// The active experts: those that a small batch is routed to. Every CTA lists them for itself, which
// takes less time than hearing it from another kernel.
#pragma once

#include "choices.cuh"

constexpr int SMALL_BATCH_TOKENS = 8;

struct ActiveExpert {
  uint16 expert;
  uint16 tokens;  // one bit for each
};

template <class Source>
struct ActiveExperts {
  static constexpr int TOP_K = Source::TOP_K, SLOTS = SMALL_BATCH_TOKENS * TOP_K;
  int slot_experts[SLOTS];
  float slot_weights[SLOTS];
  ActiveExpert list[SLOTS];  // each expert once, in the order of its first slot
  int count;

  // For the whole CTA.
  void find(const Choices& choices) {
    const int warp = warp_index();
    if (warp < choices.tokens) {
      Source::choose(choices, warp, [&](int place, int expert, float weight) {
        slot_experts[warp * TOP_K + place] = expert, slot_weights[warp * TOP_K + place] = weight;
      });
    }
    __syncthreads();
    if (warp == 0) merge(choices.tokens);
    __syncthreads();
  }

  // A token may name an expert more than once.
  float weight(int token, int expert) const {
    float total = 0;
#pragma unroll
    for (int slot = token * TOP_K, place = 0; place < TOP_K; ++place) {
      total += slot_experts[slot + place] == expert ? slot_weights[slot + place] : 0;
    }
    return total;
  }

 private:
  void merge(int tokens) {
    int found = 0;
    for (int first = 0; first < tokens * TOP_K; first += 32) {
      const int slot = first + lane_index();
      const int expert = slot < tokens * TOP_K ? slot_experts[slot] : -1;
      uint32 token_mask = 0;
      bool leads = expert >= 0;
      for (int token = 0; token < tokens; ++token) {
#pragma unroll
        for (int place = 0; place < TOP_K; ++place) {
          const bool same = slot_experts[token * TOP_K + place] == expert;
          token_mask |= same << token;
          leads &= !(same && token * TOP_K + place < slot);
        }
      }
      const uint32 leaders = __ballot_sync(ALL_LANES, leads);
      const int rank = found + __popc(leaders & ((1u << lane_index()) - 1));
      if (leads) list[rank] = {uint16(expert), uint16(token_mask)};
      found += __popc(leaders);
    }
    if (lane_index() == 0) {
      if (found == 0) list[0] = {0, 0};  // with no token, so that the output is zeroed
      count = max(found, 1);
    }
  }
};

// A dense layer: every token goes to the only expert.
template <>
struct ActiveExperts<Absent> {
  ActiveExpert list[1];
  int count;

  void find(const Choices& choices) {
    if (threadIdx.x == 0) list[0] = {0, uint16((1 << choices.tokens) - 1)}, count = 1;
    __syncthreads();
  }
};
