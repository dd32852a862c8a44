// Which experts lie in a pool of slots on the GPU, and what to do about a call's misses.
//
// An expert's score is its recent uses, halved every `half_life` tokens. The lowest is evicted.
#pragma once

#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "types.h"

namespace moefuse {

// Seconds for one expert. Infinity rules that way out.
struct Costs {
  float fetch;
  float compute, compute_per_token;
};

// The GPU runs a call's experts in waves. If two fit the pool, one is fetched while the last runs.
struct Waves {
  Index count, size;
  bool by_id;  // wave w is then the experts from `w * size`, whatever is cached

  // A plan is a place for each expert, and then a list of fetches for each wave. A place is
  // `wave * slots + slot`, or -1. A list is a count, and room for `size` of (expert, slot).
  Index list_words() const { return 1 + 2 * size; }
  Index plan_words(Index experts) const { return experts + count * list_words(); }
};

// Experts, each counted once for a call.
struct Tally {
  Index used = 0, missed = 0, fetched = 0;

  void operator+=(const Tally& other) {
    used += other.used, missed += other.missed, fetched += other.fetched;
  }
};

class SlotPool {
 public:
  // `experts` has the count of each layer that shares the pool.
  SlotPool(const std::vector<Index>& experts, Index slots);

  Index layers() const { return std::ssize(firsts_) - 1; }
  Index experts(Index layer) const;

  // `uses` has each expert's tokens, of `tokens` in all. Used experts that get no place are the
  // CPU's. From here on the fetches count as done.
  Tally plan(Index layer, std::span<const Index> uses, Index tokens, const Waves& waves,
             const Costs& costs, std::span<std::int32_t> plan);

  // For when a plan may not have been carried out.
  void clear();

 private:
  struct Expert {
    float score = 0;
    Index slot = -1;
  };
  struct Slot {
    Index holder = -1;
    float score = -INFINITY;   // the holder's, kept here so that a search reads slots alone
    Index busy_until = 0;      // the first wave that may overwrite it
    bool is_unproven = false;  // fetched for a batch, and not hit since
  };

  void add_uses(Index first, std::span<const Index> uses, Index tokens);
  Index count_fetches(Index first, std::span<const Index> missed, std::span<const Index> uses,
                      const Costs& costs) const;
  using Victim = std::pair<float, Index>;  // a slot's worth, and the slot
  std::vector<Victim> victims(Index count) const;

  std::vector<Index> firsts_;  // of each layer in `experts_`
  std::vector<Expert> experts_;
  std::vector<Slot> slots_;
  Index wave_ = 0;  // counted over all calls
};

}  // namespace moefuse
