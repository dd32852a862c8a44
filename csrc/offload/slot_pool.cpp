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
    const auto hold = [&](Index id, bool is_unproven) {
      const Expert& expert = experts_[first + id];
      slots_[expert.slot] = {first + id, expert.score, wave_ + lag, is_unproven};
      plan[id] = wave * slots + expert.slot;
    };
    for (; next != misses; ++next) hold(*next, false);
    for (const auto& [worth, slot] : victims(end - misses)) {
      if (const Index holder = slots_[slot].holder; holder >= 0) experts_[holder].slot = -1;
      list[1 + 2 * (next - misses)] = *next;
      list[2 + 2 * (next - misses)] = experts_[first + *next].slot = slot;
      hold(*next++, tokens > 1);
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
    auto& [score, slot] = experts_[first + id];
    score = score * kept + uses[id] * weight;
    if (score < 1e-20f) score = 0;  // subnormals are slow
    if (slot >= 0) slots_[slot].score = score;
  }
}

// The bus and the CPU work side by side, so the best share has them end together. A fetch also
// saves later misses; without that, lone misses would all go to the CPU, and none ever be cached.
Index SlotPool::count_fetches(Index first, std::span<const Index> missed,
                              std::span<const Index> uses, const Costs& costs) const {
  if (missed.empty() || std::isinf(costs.compute)) return std::ssize(missed);
  const auto compute = [&](Index id) { return costs.compute + costs.compute_per_token * uses[id]; };
  const float lowest = std::max(victims(1)[0].first, 0.0f);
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

// The slots of least worth, in one pass: the GPU waits meanwhile. The unproven go sooner, or a
// prompt would evict the later layers' experts just before their turn.
std::vector<SlotPool::Victim> SlotPool::victims(Index count) const {
  std::vector<Victim> heap(count, {INFINITY, -1});
  for (Index index = 0; count > 0 && index < std::ssize(slots_); ++index) {
    const Slot& slot = slots_[index];
    const float worth = slot.score - chance_lead * slot.is_unproven;
    if (worth >= heap.front().first || slot.busy_until > wave_) continue;
    std::ranges::pop_heap(heap);
    heap.back() = {worth, index};
    std::ranges::push_heap(heap);
  }
  std::ranges::sort_heap(heap);
  require(count == 0 || heap.back().second >= 0, "too many slots are still in use");
  return heap;
}

}  // namespace moefuse
