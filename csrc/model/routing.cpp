#include "model/routing.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>

namespace moefuse {
namespace {

constexpr float lowest = -std::numeric_limits<float>::infinity();

float without_nan(float value) { return std::isnan(value) ? lowest : value; }

// A value and its position in one integer: the larger value wins, and then the lower position.
using Candidate = std::uint64_t;

Candidate candidate(float value, int position) {
  const auto bits = std::bit_cast<std::uint32_t>(without_nan(value) + 0.0f);  // -0 becomes +0
  const std::uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000;
  return Candidate{ordered} << 32 | ~static_cast<std::uint32_t>(position);
}

int position_of(Candidate candidate) { return ~static_cast<std::uint32_t>(candidate); }

void move_best_to_front(Candidate* candidates, int count, int kept) {
  std::partial_sort(candidates, candidates + kept, candidates + count, std::greater{});
}

void score(Routing::Scoring scoring, const float* logits, int experts, float* scores) {
  if (scoring == Routing::Scoring::sigmoid) {
    for (int id = 0; id < experts; ++id) scores[id] = 1 / (1 + std::exp(-logits[id]));
    return;
  }
  const float largest = *std::max_element(logits, logits + experts);
  double sum = 0;
  for (int id = 0; id < experts; ++id) sum += scores[id] = std::exp(logits[id] - largest);
  for (int id = 0; id < experts; ++id) scores[id] /= static_cast<float>(sum);
}

float strength(Routing::GroupScore group_score, const float* ranking, int size) {
  float first = lowest, second = lowest;
  for (int member = 0; member < size; ++member) {
    const float value = without_nan(ranking[member]);
    second = std::max(second, std::min(first, value));
    first = std::max(first, value);
  }
  return group_score == Routing::GroupScore::max ? first : first + second;
}

// Lists the experts of the groups that are kept, and returns their number.
int list_candidates(const Router& router, const float* ranking, Candidate* candidates) {
  const Routing& rule = router.rule;
  if (rule.top_groups == rule.groups) {
    for (int id = 0; id < router.experts; ++id) candidates[id] = candidate(ranking[id], id);
    return router.experts;
  }
  const int size = router.experts / rule.groups;
  Candidate groups[max_experts];
  for (int group = 0; group < rule.groups; ++group) {
    groups[group] = candidate(strength(rule.group_score, ranking + group * size, size), group);
  }
  move_best_to_front(groups, rule.groups, rule.top_groups);
  int count = 0;
  for (int kept = 0; kept < rule.top_groups; ++kept) {
    const int first = position_of(groups[kept]) * size;
    for (int id = first; id < first + size; ++id) candidates[count++] = candidate(ranking[id], id);
  }
  return count;
}

void route_token(const Kernels& kernels, const Router& router, Input logits, float* weights,
                 std::int32_t* ids) {
  const Routing& rule = router.rule;
  float ranking[max_experts], scores[max_experts];
  kernels.widen(logits.data, logits.type, router.experts, ranking);
  score(rule.scoring, ranking, router.experts, scores);
  // Otherwise the logits stay: they rank as their scores do, and never saturate into a tie.
  if (router.bias || rule.top_groups < rule.groups) {
    for (int id = 0; id < router.experts; ++id) {
      ranking[id] = scores[id] + (router.bias ? router.bias[id] : 0);
    }
  }
  Candidate candidates[max_experts];
  move_best_to_front(candidates, list_candidates(router, ranking, candidates), rule.top_k);

  double sum = 0;
  for (int choice = 0; choice < rule.top_k; ++choice) {
    ids[choice] = position_of(candidates[choice]);
    sum += scores[ids[choice]];
  }
  const float divisor = rule.renormalize ? static_cast<float>(sum) + rule.epsilon : 1;
  for (int choice = 0; choice < rule.top_k; ++choice) {
    weights[choice] = scores[ids[choice]] / divisor * rule.routed_scale;
    if (router.scales.data) {
      float scale;
      kernels.widen((router.scales + ids[choice]).data, router.scales.type, 1, &scale);
      weights[choice] *= scale;
    }
  }
}

}  // namespace

Router::Router(const Routing& rule, Index experts, const float* bias)
    : rule(rule), experts(static_cast<int>(experts)), bias(bias) {
  require(0 < experts && experts <= max_experts, "routing takes 1 to 1024 experts");
  require(rule.groups > 0 && experts % rule.groups == 0, "groups must divide the experts evenly");
  require(0 < rule.top_groups && rule.top_groups <= rule.groups, "top_groups must be 1 to groups");
  require(0 < rule.top_k && rule.top_k <= experts / rule.groups * rule.top_groups,
          "top_k must be at least 1, and no more than the experts on offer");
}

void route(const Processor& processor, const Router& router, Input logits, Index tokens,
           float* weights, std::int32_t* ids) {
  processor.pool.for_each_token(tokens, [&](Index token) {
    const Index slot = token * router.rule.top_k;
    route_token(processor.kernels, router, logits + token * router.experts, weights + slot,
                ids + slot);
  });
}

}  // namespace moefuse
