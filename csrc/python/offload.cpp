// The cache of experts on a GPU, and the thread that serves it.
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "offload/worker.h"
#include "python/arguments.h"
#include "python/bindings.h"
#include "python/held.h"

namespace moefuse {
namespace {

using Triple = std::tuple<float, float, float>;

Costs costs_from(const Triple& fields) {
  const auto [fetch, compute, per_token] = fields;
  require(fetch > 0 && compute > 0 && per_token >= 0, "costs must be positive");
  return {fetch, compute, per_token};
}

nb::tuple fields_from(const Tally& tally) {
  return nb::make_tuple(tally.used, tally.missed, tally.fetched);
}

std::span<std::int32_t> words_of(const char* name, nb::handle value) {
  const Tensor tensor(name, value);
  return {tensor.int32(1, tensor.size()), static_cast<std::size_t>(tensor.size())};
}

std::span<float> floats_of(const char* name, nb::handle value) {
  const Tensor tensor(name, value);
  return {tensor.float32(1, tensor.size()), static_cast<std::size_t>(tensor.size())};
}

nb::tuple call_plan(SlotPool& pool, Index layer, const std::vector<Index>& uses, Index tokens,
                    const std::tuple<Index, Index, bool>& waves, const Triple& costs,
                    nb::handle plan) {
  const auto [count, size, by_id] = waves;
  return fields_from(pool.plan(layer, uses, tokens, {count, size, by_id}, costs_from(costs),
                               words_of("plan", plan)));
}

Mailbox mailbox_from(nb::handle value) {
  const nb::tuple parts =
      fields_of(value, 6, "a mailbox must be (words, ids, plan, weights, x, y)");
  const Mailbox mailbox{words_of("words", parts[0]), words_of("ids", parts[1]),
                        words_of("plan", parts[2]),  floats_of("weights", parts[3]),
                        floats_of("x", parts[4]),    floats_of("y", parts[5])};
  require(mailbox.words.size() == Mailbox::word_count &&
              mailbox.plan.size() > Mailbox::plan_header &&
              mailbox.weights.size() == mailbox.ids.size() && mailbox.x.size() == mailbox.y.size(),
          "the parts of the mailbox do not fit together");
  return mailbox;
}

struct HeldWorker {
  HeldTensors tensors;  // first, so that the thread has ended when they go
  Worker worker;
};

void construct_worker(HeldWorker* self, const Kernels& kernels, int threads, nb::handle mailbox,
                      const nb::tuple& given_pools, const nb::tuple& given_layers) {
  require(0 < threads && threads <= max_threads, "there must be 1 to 256 threads");
  std::vector<SlotPool> pools;
  for (const nb::handle pool : given_pools) {
    pools.push_back(instance<SlotPool>(pool, "a pool must be a SlotPool"));
  }
  std::vector<HostLayer> layers;
  for (const nb::handle given : given_layers) {
    constexpr const char* form = "a layer must be (pool, its place there, bank or None)";
    const nb::tuple fields = fields_of(given, 3, form);
    HostLayer& layer = layers.emplace_back();
    require(nb::try_cast(fields[0], layer.pool) && nb::try_cast(fields[1], layer.place) &&
                0 <= layer.pool && layer.pool < std::ssize(pools),
            form);
    const Index experts = pools[layer.pool].experts(layer.place);
    if (!fields[2].is_none()) layer.bank = bank_from(fields[2]);
    require(!layer.bank || layer.bank->down.experts == experts, "a bank does not fit its pool");
  }
  const Mailbox shared = mailbox_from(mailbox);
  HeldTensors tensors;
  tensors.add(nb::make_tuple(mailbox, given_layers));
  new (self) HeldWorker{std::move(tensors),
                        {kernels, threads, shared, std::move(pools), std::move(layers)}};
}

nb::dict strides_of(const Layout& layout) {
  nb::dict strides;
  strides["tiles"] = layout.tiles;
  strides["padded_columns"] = layout.padded_columns;
  strides["group_columns"] = layout.group_columns;
  strides["groups"] = layout.groups;
  strides["scale_bytes"] = layout.scale_bytes;
  strides["header_bytes"] = layout.header_bytes;
  strides["panel_bytes"] = layout.panel_bytes;
  strides["tile_step"] = layout.tile_step;
  strides["stream_bytes"] = layout.stream_bytes;
  return strides;
}

}  // namespace

void bind_offload(nb::module_& module) {
  nb::class_<SlotPool>(module, "SlotPool")
      .def(nb::init<const std::vector<Index>&, Index>())
      .def("plan", call_plan);
  nb::class_<HeldWorker>(module, "Worker")
      .def("__init__", construct_worker)
      .def("set_costs", [](HeldWorker& self, Index pool,
                           const Triple& costs) { self.worker.set_costs(pool, costs_from(costs)); })
      .def("clear", [](HeldWorker& self) { self.worker.clear(); })
      .def("failure", [](HeldWorker& self) { return self.worker.failure(); })
      .def("take_totals", [](HeldWorker& self) {
        const auto [tallies, seconds] = self.worker.take_totals();
        return nb::make_tuple(fields_from(tallies[0]), fields_from(tallies[1]), seconds);
      });
  module.def("strides_of", strides_of);
}

}  // namespace moefuse
