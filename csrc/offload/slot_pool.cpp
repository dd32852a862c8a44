#include "offload/slot_pool.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <tuple>

namespace moefuse {
namespace {

// Both from benchmarks/expert_cache.py's routing, on which half or twice as much does about as
// well.
constexpr float half_life = 32;   // tokens
constexpr float chance_lead = 2;  // in uses; a lead over the victim that foretells nothing

constexpr Index most_slots = 1 << 16, most_experts = 1 << 16;

}  // namespace

SlotPool::SlotPool(const std::vector<Index>& experts, Index slots) : firsts_{0} {
  require(0 < slots && slots <= most_slots, "a pool must have 1 to 65,536 slots");
  for (const Index count : experts) {
    require(0 < count && count <= most_experts, "a layer must have 1 to 65,536 experts");
    firsts_.push_back(firsts_.back() + count);
  }
  experts_.resize(firsts_.back());
  slots_.resize(slots);
}

Index SlotPool::experts(Index layer) const {
  require(0 <= layer && layer < layers(), "the pool has no such layer");
  return firsts_[layer + 1] - firsts_[layer];
}

void SlotPool::clear() {
  std::ranges::fill(experts_, Expert{});
  std::ranges::fill(slots_, Slot{});
}

Tally SlotPool::plan(Index layer, std::span<const Index> uses, Index tokens, const Waves& waves,
                     const Costs& costs, std::span<std::int32_t> plan) {
  const Index count = experts(layer), slots = std::ssize(slots_), first = firsts_[layer];
  require(std::ssize(uses) == count && tokens > 0, "each expert must have its uses");
  std::vector<Index> order;
  for (Index id = 0; id < count; ++id) {
    if (uses[id] > 0) order.push_back(id);
  }
  require(0 < waves.size && waves.size <= slots && 0 < waves.count && waves.count <= count &&
              waves.count * waves.size >= (waves.by_id ? count : std::ssize(order)),
          "the waves must fit the pool, and hold the experts");
  require(waves.plan_words(count) <= std::ssize(plan), "the plan has too little room");
  add_uses(first, uses, tokens);

  // Hits run first, before a later wave can evict them. Then come the misses that would take the
  // CPU longest, or that are likeliest to be used again.
  const auto is_hit = [&](Index id) { return experts_[first + id].slot >= 0; };
  const Index hits = std::ranges::count_if(order, is_hit);
  Tally tally{std::ssize(order), std::ssize(order) - hits};
  if (!waves.by_id) {
    std::ranges::stable_sort(order, std::greater{}, [&](Index id) {
      return std::tuple(is_hit(id), uses[id], experts_[first + id].score);
    });
    order.resize(hits + count_fetches(first, std::span(order).subspan(hits), uses, costs));
  }

  std::ranges::fill(plan.first(count), -1);
  const Index lag = 2 * waves.size <= slots ? 2 : 1;
  auto next = order.begin();
  for (Index wave = 0; wave < waves.count; ++wave, ++wave_) {
    const auto end = waves.by_id ? std::lower_bound(next, order.end(), (wave + 1) * waves.size)
                                 : next + std::min<Index>(waves.size, order.end() - next);
    const auto list = plan.subspan(count + wave * waves.list_words(), waves.list_words());
    const auto misses = std::stable_partition(next, end, is_hit);
    list[0] = end - misses;
    tally.fetched += list[0];
    for (; next != end; ++next) {
      Expert& expert = experts_[first + *next];
      if (next >= misses) {
        expert.slot = victim();
        Index& holder = slots_[expert.slot].holder;
        if (holder >= 0) experts_[holder].slot = -1;
        holder = first + *next;
        list[1 + 2 * (next - misses)] = *next;
        list[2 + 2 * (next - misses)] = expert.slot;
      }
      slots_[expert.slot].busy_until = wave_ + lag;
      slots_[expert.slot].is_unproven = next >= misses && tokens > 1;
      plan[*next] = wave * slots + expert.slot;
    }
  }
  ++wave_;  // the next call's first fetch waits for all of this one
  if (waves.by_id) tally.missed = tally.fetched;  // an early wave may evict a later one's hit
  return tally;
}

// As if each expert's uses were spread evenly over the tokens.
void SlotPool::add_uses(Index first, std::span<const Index> uses, Index tokens) {
  const float kept = std::exp2(-tokens / half_life);
  const float weight = (1 - kept) / (tokens * (1 - std::exp2(-1 / half_life)));
  for (Index id = 0; id < std::ssize(uses); ++id) {
    float& score = experts_[first + id].score;
    score = score * kept + uses[id] * weight;
    if (score < 1e-20f) score = 0;  // subnormals are slow
  }
}

// The bus and the CPU work side by side, so the best share has them end together. A fetch also
// saves later misses; without that, lone misses would all go to the CPU, and none ever be cached.
Index SlotPool::count_fetches(Index first, std::span<const Index> missed,
                              std::span<const Index> uses, const Costs& costs) const {
  if (missed.empty() || std::isinf(costs.compute)) return std::ssize(missed);
  const auto compute = [&](Index id) { return costs.compute + costs.compute_per_token * uses[id]; };
  const float lowest = std::max(worth(slots_[victim()]), 0.0f);
  float left = 0, saved = 0;
  for (const Index id : missed) left += compute(id);
  float least = left;
  Index best = 0;
  for (Index fetches = 0; const Index id : missed) {
    left -= compute(id);
    saved += std::max(experts_[first + id].score - lowest - chance_lead, 0.0f) * costs.compute;
    const float cost = std::max(++fetches * costs.fetch, left) - saved;
    if (cost < least) least = cost, best = fetches;
  }
  return best;
}

// The unproven go sooner, or a prompt would evict the later layers' experts just before their turn.
float SlotPool::worth(const Slot& slot) const {
  if (slot.busy_until > wave_) return INFINITY;
  return slot.holder < 0 ? -INFINITY : experts_[slot.holder].score - chance_lead * slot.is_unproven;
}

Index SlotPool::victim() const {
  const auto by_worth = [&](const Slot& slot) { return worth(slot); };
  return std::ranges::min_element(slots_, {}, by_worth) - slots_.begin();
}

}  // namespace moefuse
