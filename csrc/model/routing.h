// From router logits to each token's experts and weights.
#pragma once

#include "processor.h"

namespace moefuse {

constexpr int max_experts = 1024;

struct Routing {
  enum class Scoring { softmax, sigmoid };
  enum class GroupScore { max, top2_sum };

  int top_k;
  Scoring scoring;
  bool renormalize;
  int groups, top_groups;
  GroupScore group_score;
  float routed_scale;
  float epsilon;  // added to the sum that renormalizes
};

struct Router {
  // Throws std::invalid_argument unless the rule can choose among this many experts.
  Router(const Routing& rule, Index experts, const float* bias);

  Routing rule;
  int experts;
  const float* bias;  // [experts] or null; affects only the choice
  Input scales;       // [experts] or null; a factor on each chosen expert's weight
};

// `logits` is [tokens, experts]; `weights` and `ids` are [tokens, top_k], best first.
void route(const Processor& processor, const Router& router, Input logits, Index tokens,
           float* weights, std::int32_t* ids);

}  // namespace moefuse
