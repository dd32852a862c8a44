#include "parallel.h"

#include <atomic>
#include <memory>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace moefuse {
namespace {

#ifdef _OPENMP
constexpr bool has_openmp = true;

// Always the whole team, even for few tasks: libgomp ends the threads that a smaller team leaves
// out, and PyTorch would have to start them again.
template <class Work>
void on_each_thread(int threads, const Work& work) {
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
}
#else
constexpr bool has_openmp = false;

template <class Work>
void on_each_thread(int, const Work& work) {
  work(0);
}
#endif

struct alignas(64) Share {
  std::atomic<Index> next;
  Index end;
};

}  // namespace

const bool is_threaded = has_openmp;

// A thread starts on its own run of tasks, whose weights are consecutive and so already on their
// way from memory. It then claims what is left of the others', so that a slow thread does less.
void run_tasks(Index count, int threads, void (*run)(const void*, Index, int),
               const void* context) {
  if (threads == 1 || count <= 1) {
    for (Index index = 0; index < count; ++index) run(context, index, 0);
    return;
  }
  const auto shares = std::make_unique<Share[]>(threads);
  for (int worker = 0; worker < threads; ++worker) {
    shares[worker].next.store(count * worker / threads, std::memory_order_relaxed);
    shares[worker].end = count * (worker + 1) / threads;
  }
  on_each_thread(threads, [&](int worker) {
    for (int turn = 0; turn < threads; ++turn) {
      Share& share = shares[(worker + turn) % threads];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        const Index index = share.next.fetch_add(1, std::memory_order_relaxed);
        if (index < share.end) run(context, index, worker);
      }
    }
  });
}

}  // namespace moefuse
