#include "offload/worker.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <utility>

namespace moefuse {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A GPU cannot wake a thread, so this one polls: at full speed for longer than a layer of a prompt
// takes, and then between naps that grow with the silence.
constexpr auto spin_time = 100ms;
constexpr int naps_per_silence = 128;
constexpr Clock::duration longest_nap = 8ms;

constexpr float never = std::numeric_limits<float>::infinity();

}  // namespace

Worker::Worker(const Kernels& kernels, int threads, const Mailbox& mailbox,
               std::vector<SlotPool> pools, std::vector<HostLayer> layers)
    : mailbox_(mailbox),
      layers_(std::move(layers)),
      pools_(std::move(pools)),
      costs_(pools_.size(), {1, never, 0}) {
  thread_ = std::thread([this, &kernels, threads] {
    try {
      ThreadPool::start_persistent(threads);
      ThreadPool::run(threads, [&](ThreadPool& pool) { serve(kernels, pool); });
    } catch (const std::exception& error) {
      const std::lock_guard lock(mutex_);
      failure_ = error.what();
    }
    ThreadPool::stop_persistent();
    word(Mailbox::planned) = Mailbox::failed;
    word(Mailbox::computed) = Mailbox::failed;
  });
}

Worker::~Worker() {
  is_stopped_ = true;
  thread_.join();
}

void Worker::set_costs(Index pool, const Costs& costs) {
  require(0 <= pool && pool < std::ssize(pools_), "there is no such pool");
  const std::lock_guard lock(mutex_);
  costs_[pool] = costs;
}

void Worker::clear() {
  const std::lock_guard lock(mutex_);
  for (SlotPool& pool : pools_) pool.clear();
}

Worker::Totals Worker::take_totals() {
  const std::lock_guard lock(mutex_);
  return std::exchange(totals_, {});
}

std::string Worker::failure() {
  const std::lock_guard lock(mutex_);
  return failure_.empty() && word(Mailbox::gave_up) ? "the GPU gave up waiting" : failure_;
}

void Worker::serve(const Kernels& kernels, ThreadPool& pool) {
  for (std::int32_t ticket = 0; (ticket = await_call(ticket)) != Mailbox::failed;) {
    Scratch scratch;
    answer({kernels, pool, scratch}, ticket);
  }
}

std::int32_t Worker::await_call(std::int32_t last) const {
  const auto start = Clock::now();
  while (!is_stopped_) {
    if (const std::int32_t ticket = word(Mailbox::posted); ticket != last) return ticket;
    if (const auto silence = Clock::now() - start; silence < spin_time) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min(silence / naps_per_silence, longest_nap));
    }
  }
  return Mailbox::failed;
}

void Worker::answer(const Processor& processor, std::int32_t ticket) {
  const Index index = word(Mailbox::layer);
  require(0 <= index && index < std::ssize(layers_), "there is no such layer");
  const HostLayer& layer = layers_[index];
  const Index tokens = word(Mailbox::tokens), top_k = word(Mailbox::top_k), count = tokens * top_k;
  const Waves waves{word(Mailbox::wave_count), word(Mailbox::wave_size), word(Mailbox::by_id) != 0};
  require(tokens > 0 && top_k > 0 && count <= std::ssize(mailbox_.ids), "the call is too large");
  const Index width = layer.bank ? layer.bank->down.layout.rows : 0;
  const bool can_compute = layer.bank && tokens * width <= std::ssize(mailbox_.x);
  if (word(Mailbox::follows_abandoned)) clear();

  SlotPool& pool = pools_[layer.pool];
  const Index expert_count = pool.experts(layer.place);
  uses_.assign(expert_count, 0);
  for (const std::int32_t id : mailbox_.ids.first(count)) {
    if (0 <= id && id < expert_count) ++uses_[id];
  }
  const auto plan = mailbox_.plan.subspan(Mailbox::plan_header);
  std::unique_lock lock(mutex_);
  const Costs costs = can_compute ? costs_[layer.pool] : Costs{1, never, 0};
  const Tally tally = pool.plan(layer.place, uses_, tokens, waves, costs, plan);
  totals_.tallies[tokens > 1] += tally;
  lock.unlock();
  const bool has_share = tally.fetched < tally.missed;
  mailbox_.plan[0] = ticket;
  mailbox_.plan[1] = has_share;
  word(Mailbox::planned) = ticket;

  if (has_share) {
    const auto start = Clock::now();
    left_.resize(expert_count);
    for (Index id = 0; id < expert_count; ++id) left_[id] = plan[id] < 0 ? id : -1;
    Bank bank = *layer.bank;
    bank.expert_map = {left_.data(), expert_count};
    const Choices choices{input(mailbox_.weights.data()), {mailbox_.ids.data(), count}, top_k};
    experts(processor, bank, choices, input(mailbox_.x.data()), tokens, output(mailbox_.y.data()));
    lock.lock();
    totals_.compute_seconds += std::chrono::duration<double>(Clock::now() - start).count();
  }
  word(Mailbox::computed) = ticket;
}

}  // namespace moefuse
