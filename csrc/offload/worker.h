// The thread that answers the GPU: it plans each call, and computes the misses that stay behind.
//
// It needs neither CUDA nor the GIL, so nothing that waits for the GPU can hold it up.
#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "gemm/gemm.h"
#include "offload/slot_pool.h"

namespace moefuse {

// Pinned memory that both sides see; the other side is offload/mailbox.py. Each call has
// a ticket, which is written to `posted`, `planned` and `computed` once that stage is done.
struct Mailbox {
  enum Word {
    posted,
    layer,
    tokens,
    top_k,
    wave_count,
    wave_size,
    by_id,
    follows_abandoned,  // the last call's fetches may not have run
    gave_up,
    planned = 32,  // the worker's words have cache lines of their own
    computed,
    word_count = 64,
  };
  static constexpr std::int32_t failed = -1;  // in place of a ticket
  static constexpr Index plan_header = 2;     // the ticket, and whether the CPU has a share

  std::span<std::int32_t> words, ids, plan;
  std::span<float> weights, x, y;  // filled only for calls whose rows fit
};

struct HostLayer {
  Index pool, place;
  std::optional<Bank> bank;  // none if one call of the CPU's kernels cannot run it
};

class Worker {
 public:
  Worker(const Kernels& kernels, int threads, const Mailbox& mailbox, std::vector<SlotPool> pools,
         std::vector<HostLayer> layers);
  ~Worker();

  // Until then, every miss is fetched.
  void set_costs(Index pool, const Costs& costs);
  void clear();

  struct Totals {
    std::array<Tally, 2> tallies;  // of calls with one token, and with more
    double compute_seconds = 0;
  };
  Totals take_totals();

  // Empty, or why no call is answered any more.
  std::string failure();

 private:
  void serve(const Kernels& kernels, ThreadPool& pool);
  std::int32_t await_call(std::int32_t last) const;
  void answer(const Processor& processor, std::int32_t ticket);
  std::atomic<std::int32_t>& word(Mailbox::Word name) const {  // Apple lacks std::atomic_ref
    return reinterpret_cast<std::atomic<std::int32_t>&>(mailbox_.words[name]);
  }

  const Mailbox mailbox_;
  const std::vector<HostLayer> layers_;
  std::vector<Index> uses_;
  std::vector<std::int32_t> left_;  // each expert's own id if it is the CPU's, or -1

  std::mutex mutex_;  // for the next four
  std::vector<SlotPool> pools_;
  std::vector<Costs> costs_;
  Totals totals_;
  std::string failure_;

  std::atomic<bool> is_stopped_ = false;
  std::thread thread_;
};

}  // namespace moefuse
