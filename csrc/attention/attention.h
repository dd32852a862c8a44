// Grouped-query attention over a cache whose slots may lie anywhere.
#pragma once

#include <atomic>
#include <span>
#include <vector>

#include "processor.h"

namespace moefuse {

struct Heads {
  Index query_heads, kv_heads, width,
      value_width;               // each KV head serves an equal run of query heads
  bool batch_invariant = false;  // a prompt's tokens then attend one by one, as later ones do
};

// One layer's keys or values: a strided [slots, heads, width] whose last axis is dense.
struct CacheView {
  Byte* data;
  Element type;
  Index slot_bytes, head_bytes;

  Byte* at(Index slot, Index head) const { return data + slot * slot_bytes + head * head_bytes; }

  [[gnu::always_inline]] void prefetch(Index slot, Index head, Index width) const {
    for (Index offset = 0; offset < width * bits_of(type) / 8; offset += cache_line) {
      __builtin_prefetch(at(slot, head) + offset, 1);
    }
  }
};

// Narrows rows into caches, from any thread.
class CacheWriter {
 public:
  explicit CacheWriter(const Kernels& kernels) : kernels_(kernels) {}

  void write(const float* row, Index width, const CacheView& cache, Index slot, Index head);
  // Throws std::invalid_argument if a finite value became infinite.
  void check() const;

 private:
  const Kernels& kernels_;
  std::atomic<bool> has_overflowed_ = false;
};

// A token attends to the slots that its span picks out of `slots`.
struct Context {
  const CacheView &keys, &values;
  const Index* slots;
  std::span<const Range> spans;
};

// The runs of tokens whose spans overlap, as those of one sequence do.
std::vector<Range> sequences_in(std::span<const Range> spans);

// `queries`, already scaled, and `out` are [tokens, heads.query_heads, their width]. `log_totals`
// takes each query's log-sum-exp. An empty span gives zeros and minus infinity.
void attend(const Processor& processor, const Heads& heads, const Context& context,
            const float* queries, float* out, float* log_totals);

}  // namespace moefuse
