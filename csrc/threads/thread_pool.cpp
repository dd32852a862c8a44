#include "threads/thread_pool.h"

#include <exception>
#include <limits>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace moefuse {
namespace {

using namespace std::chrono_literals;

// Most waits are shorter than a system call. A longer one offers the core to any thread that is
// queued for it, and at last sleeps. The leader sleeps soon, so that the scheduler moves a worker
// that has lost its core to the idle one. Workers outwait the Python between two tokens.
constexpr auto spin_time = 30us;
constexpr auto leader_patience = 200us, worker_patience = 2000us;

#if defined(__x86_64__)
void relax() { __builtin_ia32_pause(); }
#elif defined(__aarch64__)
void relax() { asm volatile("isb"); }
#else
void relax() {}
#endif

#ifdef _OPENMP
constexpr bool has_openmp = true;

// Always the whole pool, even for few tasks: libgomp ends the threads that a smaller region leaves
// out, and PyTorch would have to start them again.
template <class Work>
void on_each_thread(int threads, const Work& work) {
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
}

// New threads would inherit a bound leader's single core.
bool can_add_threads() { return omp_get_proc_bind() == omp_proc_bind_false; }
void set_region_threads(int threads) { omp_set_num_threads(threads); }
#else
constexpr bool has_openmp = false;

template <class Work>
void on_each_thread(int, const Work& work) {
  work(0);
}

bool can_add_threads() { return false; }
void set_region_threads(int) {}
#endif

}  // namespace

const bool is_threaded = has_openmp;

template <class Condition>
void ThreadPool::Signal::await(std::chrono::microseconds patience, const Condition& holds) {
  if (holds()) return;
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  for (Clock::duration waited{}; waited < patience; waited = Clock::now() - start) {
    if (waited > spin_time) std::this_thread::yield();
    for (int turn = 0; turn < 32; ++turn) {
      if (holds()) return;
      relax();
    }
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wakeup_.wait(lock, holds);
  --sleepers_;
}

void ThreadPool::Signal::announce() {
  if (sleepers_ == 0) return;
  // A sleeper holds the mutex from its last look at the value until it can be woken.
  mutex_.lock();
  mutex_.unlock();
  wakeup_.notify_all();
}

Index ThreadPool::Share::claim(bool from_front) {
  Tasks seen = tasks.load(std::memory_order_relaxed);
  while (seen.begin < seen.end) {
    const Tasks rest{seen.begin + from_front, seen.end - !from_front};
    if (tasks.compare_exchange_weak(seen, rest)) return from_front ? seen.begin : rest.end;
  }
  return -1;
}

class ThreadPool::Persistent {
 public:
  explicit Persistent(int threads) : pool(threads) {}
  ~Persistent() {
    pool.stop();
    for (std::thread& worker : workers) worker.join();
  }

  ThreadPool pool;
  std::vector<std::thread> workers;
};

thread_local std::unique_ptr<ThreadPool::Persistent> ThreadPool::persistent_;

void ThreadPool::start_persistent(int threads) {
  if (persistent_ || threads == 1 || !can_add_threads()) return;
  auto persistent = std::make_unique<Persistent>(threads);
  for (int worker = 1; worker < threads; ++worker) {
    persistent->workers.emplace_back(&ThreadPool::worker_loop, &persistent->pool, worker);
  }
  persistent_ = std::move(persistent);
  set_region_threads(1);
}

void ThreadPool::stop_persistent() {
  if (persistent_) set_region_threads(persistent_->pool.size());
  persistent_.reset();
}

void ThreadPool::stop() {
  batches_ = -1;
  posted_.announce();
}

void ThreadPool::run(int threads, const std::function<void(ThreadPool&)>& lead) {
  if (persistent_) return lead(persistent_->pool);
  ThreadPool pool(threads);
  if (threads == 1) return lead(pool);
  std::exception_ptr failure;
  on_each_thread(threads, [&](int worker) {
    if (worker > 0) return pool.worker_loop(worker);
    try {
      lead(pool);
    } catch (...) {
      failure = std::current_exception();
    }
    pool.stop();
  });
  if (failure) std::rethrow_exception(failure);
}

void ThreadPool::post(Index count, Run run, const void* context) {
  if (size_ == 1 || count <= 1) {
    for (Index index = 0; index < count; ++index) run(context, index, 0);
    return;
  }
  require(count <= std::numeric_limits<std::uint32_t>::max(), "the call is too large");
  run_ = run;
  context_ = context;
  unfinished_.store(count, std::memory_order_relaxed);
  // Rounded up, so that the leader, which is already running, always has a task.
  const auto edge = [&](int worker) {
    return static_cast<std::uint32_t>(divide_up(count * worker, size_));
  };
  for (int worker = 0; worker < size_; ++worker) {
    shares_[worker].tasks.store({edge(worker), edge(worker + 1)}, std::memory_order_release);
  }
  ++batches_;
  posted_.announce();
  work(0);
  finished_.await(leader_patience, [&] { return unfinished_ == 0; });
}

// A thread's own tasks have consecutive weights, which are already on their way from memory. It
// then takes what is left of the others' from the far end, so that a slow thread does less.
void ThreadPool::work(int worker) {
  for (int turn = 0; turn < size_; ++turn) {
    Share& share = shares_[(worker + turn) % size_];
    Index done = 0;
    for (Index index; (index = share.claim(turn == 0)) >= 0; ++done) run_(context_, index, worker);
    if (done && unfinished_.fetch_sub(done) == done) return finished_.announce();
  }
}

void ThreadPool::worker_loop(int worker) {
  for (Index seen = 0;;) {
    posted_.await(worker_patience, [&] { return batches_ != seen; });
    if ((seen = batches_) < 0) return;
    work(worker);
  }
}

}  // namespace moefuse
