// Independent tasks, shared among the threads of the process's OpenMP pool.
//
// A call is one parallel region. The calling thread leads: it runs the call's serial code and
// posts each batch of tasks. A batch is over when its tasks are, not when every thread has reached
// a barrier, so a thread that has lost its core delays the rest only while it holds a task.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>

#include "types.h"

namespace moefuse {

constexpr int max_threads = 256;

// False if the compiler had no OpenMP, in which case every task runs on the calling thread.
extern const bool is_threaded;

class ThreadPool {
 public:
  // Calls `lead` on this thread, with `threads - 1` others standing by.
  static void run(int threads, const std::function<void(ThreadPool&)>& lead);

  // Until `stop_persistent`, this thread's calls share one pool with threads of its own, and its
  // OpenMP regions run on it alone. A region ends only when every thread has had its turn on a
  // core, so beside a busy process each one, however small, can cost a time slice.
  static void start_persistent(int threads);
  static void stop_persistent();

  int size() const { return size_; }

  // Calls `task(index, worker)` once for each index below `count`. No two tasks run at once with
  // the same `worker`, which is below `size()`. A task must not throw or post tasks of its own.
  template <class Task>
  void for_each(Index count, const Task& task) {
    const auto call = [](const void* context, Index index, int worker) {
      (*static_cast<const Task*>(context))(index, worker);
    };
    post(count, call, &task);
  }

  // Calls `body(token)` for each token, a few to a task, since a token is little work.
  template <class Body>
  void for_each_token(Index tokens, const Body& body) {
    const Index per_task = tokens < 16 * size_ ? 1 : 4;
    for_each(divide_up(tokens, per_task), [&](Index task, int) {
      const Index end = std::min(tokens, (task + 1) * per_task);
      for (Index token = task * per_task; token < end; ++token) body(token);
    });
  }

  // Calls `body(token, part)` for parts of `length` that cover each token. A token is cut up only
  // if threads would idle otherwise, and each part still has `least` in it.
  template <class Body>
  void for_each_part(Index tokens, Index length, Index least, const Body& body) {
    const Index parts =
        std::max<Index>(std::min(size_ / std::max<Index>(tokens, 1), length / least), 1);
    for_each_token(tokens * parts, [&](Index task) {
      body(task / parts, Range{0, length}.chunk(task % parts, parts));
    });
  }

 private:
  using Run = void (*)(const void* context, Index index, int worker);

  // Lets threads wait for a change that another makes to an atomic value.
  class Signal {
   public:
    template <class Condition>
    void await(std::chrono::microseconds patience, const Condition& holds);
    void announce();

   private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable wakeup_;
  };

  // A worker's unclaimed tasks, in one word so that both ends can be claimed safely.
  struct alignas(128) Share {
    struct alignas(8) Tasks {
      std::uint32_t begin = 0, end = 0;
    };
    std::atomic<Tasks> tasks;

    Index claim(bool from_front);  // negative if none is left
  };

  class Persistent;
  static thread_local std::unique_ptr<Persistent> persistent_;

  explicit ThreadPool(int size) : size_(size), shares_(new Share[size]) {}

  void post(Index count, Run run, const void* context);
  void work(int worker);
  void worker_loop(int worker);
  void stop();

  const int size_;
  const std::unique_ptr<Share[]> shares_;

  // The batch is read only after claiming one of its tasks, which keeps it from being replaced.
  alignas(128) std::atomic<Index> batches_ = 0;  // negative once the pool is stopped
  Run run_ = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<Index> unfinished_ = 0;
  alignas(128) Signal posted_, finished_;
};

}  // namespace moefuse
