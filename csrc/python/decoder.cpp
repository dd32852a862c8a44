// The decoder and its cache, which are checked once, and the step, which is checked each time.
#include "model/decoder.h"

#include <nanobind/stl/array.h>

#include <array>
#include <limits>

#include "python/arguments.h"
#include "python/bindings.h"
#include "python/held.h"
#include "python/layers.h"

namespace moefuse {
namespace {

struct HeldDecoder {
  const Kernels& kernels;
  Decoder decoder;
  HeldTensors tensors;
};

// What a layer keeps in each slot: heads of keys and values or, with no heads, a recurrent state.
struct SlotShape {
  Index heads, width;
  bool has_values;  // apart from its keys

  bool operator==(const SlotShape&) const = default;
};

struct HeldCache {
  std::vector<SlotShape> shapes;
  std::vector<Index> slots;  // of each layer
  std::vector<LayerCache> layers;
  HeldTensors tensors;
};

// Null for a recurrent layer.
const Cached* cached_part(const DecoderLayer& layer) {
  if (const auto* own = std::get_if<GroupedQuery>(&layer.attention)) return own;
  return std::get_if<Latent>(&layer.attention);
}

SlotShape shape_of(const DecoderLayer& layer) {
  if (const Cached* own = cached_part(layer)) {
    return {own->heads.kv_heads, own->heads.width,
            std::holds_alternative<GroupedQuery>(layer.attention)};
  }
  const DeltaNet& own = std::get<DeltaNet>(layer.attention);
  return {0, own.key_heads * own.head_state(), false};
}

void construct_decoder(HeldDecoder* self, const Kernels& kernels, const nb::tuple& layers,
                       nb::handle final_norm, nb::handle head, float embedding_scale,
                       float residual_scale, float logit_divisor, float logit_softcap,
                       bool batch_invariant) {
  const Matrix last = dense_from(head);
  const Index hidden = last.layout.columns;
  require(hidden % width_alignment == 0, "the hidden and head widths must be multiples of 16");
  require(layers.size() > 0, "a decoder must have a layer");
  Decoder decoder{hidden,
                  embedding_scale,
                  residual_scale,
                  logit_divisor,
                  logit_softcap,
                  {},
                  {},
                  norm_from(final_norm, hidden),
                  last};
  for (nb::handle layer : layers)
    decoder.layers.push_back(layer_from(layer, decoder, batch_invariant));
  HeldTensors tensors;
  tensors.add(nb::make_tuple(layers, final_norm, head));
  new (self) HeldDecoder{kernels, std::move(decoder), std::move(tensors)};
}

// Also lowers the last of `cache.slots` to those that this tensor has.
CacheView view_from(nb::handle tensor, HeldCache& cache) {
  using Triple = std::array<Index, 3>;
  const SlotShape slot = cache.shapes.back();
  Triple shape, strides;
  require(nb::isinstance(tensor, torch().tensor) && nb::try_cast(tensor.attr("shape"), shape) &&
              nb::try_cast(tensor.attr("stride")(), strides) && shape[0] > 0 && shape[1] > 0 &&
              shape[1] == slot.heads && shape[2] == slot.width && strides[2] == 1,
          "keys and values must be [slots, heads, width], with a dense last axis");
  const Tensor head("a cache", tensor[nb::make_tuple(0, 0)]);
  const Output first = head.output(1, slot.width);
  const Index element_bytes = bits_of(first.type) / 8;
  Index spare = head.room() / element_bytes - slot.width;
  for (const int axis : {0, 1}) {
    if (shape[axis] == 1) strides[axis] = 0;  // any stride is allowed there
    require(0 <= strides[axis] && strides[axis] <= spare / std::max<Index>(shape[axis] - 1, 1),
            "keys and values must have storage for their elements");
    spare -= strides[axis] * (shape[axis] - 1);
  }
  cache.slots.back() = std::min(cache.slots.back(), shape[0]);
  return {first.data, first.type, strides[0] * element_bytes, strides[1] * element_bytes};
}

LayerCache layer_cache_from(nb::handle value, HeldCache& cache) {
  const SlotShape slot = cache.shapes.back();
  const nb::tuple parts =
      fields_of(value, 1 + slot.has_values,
                "a layer's cache must be (keys, values), (latents,) or (states,)");
  if (slot.heads == 0) {
    const Tensor states("states", parts[0]);
    cache.slots.back() = states.rows_of(slot.width);
    return {{}, {}, states.float32(cache.slots.back(), slot.width)};
  }
  const CacheView keys = view_from(parts[0], cache);
  const CacheView values = slot.has_values ? view_from(parts[1], cache) : keys;
  require(keys.type == values.type, "keys and values must have one type");
  return {keys, values, nullptr};
}

void construct_cache(HeldCache* self, const HeldDecoder& decoder, const nb::tuple& layers) {
  require(layers.size() == decoder.decoder.layers.size(), "each layer must have a cache");
  HeldCache cache;
  for (std::size_t index = 0; index < layers.size(); ++index) {
    cache.shapes.push_back(shape_of(decoder.decoder.layers[index]));
    cache.slots.push_back(std::numeric_limits<Index>::max());
    cache.layers.push_back(layer_cache_from(layers[index], cache));
  }
  cache.tensors.add(layers);
  new (self) HeldCache(std::move(cache));
}

// A copy, so that no other thread can change the values once they are checked.
std::vector<Index> copy_below(const char* name, nb::handle value, Index limit) {
  const Tensor tensor(name, value);
  std::vector<Index> values(tensor.size());
  const Indices indices = values.empty() ? Indices{} : tensor.indices();
  for (Index position = 0; position < indices.size; ++position) {
    const Index index = values[position] = indices[position];
    if (index < 0 || index >= limit) {
      throw std::invalid_argument(std::string(name) + " must lie in 0.." +
                                  std::to_string(limit - 1) + ", not " + std::to_string(index));
    }
  }
  return values;
}

Places places_from(nb::handle value, Index tokens, Index cache_slots) {
  const nb::tuple fields = fields_of(value, 3, "places must be (written_slots, slots, spans)");
  Places places{copy_below("written_slots", fields[0], cache_slots),
                copy_below("slots", fields[1], cache_slots),
                {}};
  const auto edges = copy_below("spans", fields[2], std::ssize(places.slots) + 1);
  require(std::ssize(places.written_slots) == tokens && std::ssize(edges) == 2 * tokens,
          "each token must have a slot to write and a span");
  for (Index token = 0; token < tokens; ++token) {
    places.spans.push_back({edges[2 * token], edges[2 * token + 1]});
    require(places.spans.back().size() >= 0, "a span must not end before it begins");
  }
  return places;
}

std::vector<StateRun> runs_from(nb::handle value, Index tokens, Index state_slots) {
  const nb::tuple fields = fields_of(value, 3, "states must be (ends, before, after)");
  const auto ends = copy_below("ends", fields[0], tokens + 1);
  const auto before = copy_below("before", fields[1], state_slots);
  const auto after = copy_below("after", fields[2], state_slots);
  require(!ends.empty() && ends.back() == tokens && std::ranges::is_sorted(ends) &&
              before.size() == ends.size() && after.size() == ends.size(),
          "the sequences must cover the tokens, each with two slots");
  std::vector<StateRun> runs;
  for (std::size_t run = 0; run < ends.size(); ++run) {
    runs.push_back({{run ? ends[run - 1] : 0, ends[run]}, before[run], after[run]});
  }
  return runs;
}

// Sets where the step's tokens stand, within the slots that every layer has.
void place(Step& step, const Decoder& decoder, const HeldCache& cache, const nb::tuple& places,
           nb::handle states) {
  constexpr Index unbounded = std::numeric_limits<Index>::max();
  std::vector<Index> cache_slots(places.size(), unbounded);
  Index state_slots = unbounded;
  for (std::size_t index = 0; index < decoder.layers.size(); ++index) {
    const Cached* own = cached_part(decoder.layers[index]);
    require(!own || own->window < std::ssize(cache_slots), "each window must have its places");
    Index& fewest = own ? cache_slots[own->window] : state_slots;
    fewest = std::min(fewest, cache.slots[index]);
  }
  const Index tokens = std::ssize(step.positions);
  for (std::size_t window = 0; window < places.size(); ++window) {
    step.places.push_back(places_from(places[window], tokens, cache_slots[window]));
  }
  if (state_slots != unbounded) step.runs = runs_from(states, tokens, state_slots);
}

// A shorter step is over soon, and would wait for the GIL in every layer.
constexpr Index fewest_interruptible_tokens = 256;

void raise_if_interrupted() {
  const nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals()) throw nb::python_error();
}

void call_step(const HeldDecoder& self, const HeldCache& cache, nb::handle embeddings,
               nb::handle positions, const nb::tuple& places, const nb::tuple& states,
               nb::handle kept, nb::handle logits, const nb::tuple& trace) {
  const Decoder& decoder = self.decoder;
  require(std::ranges::equal(decoder.layers, cache.shapes, {}, shape_of),
          "the cache does not fit the decoder");
  require(self.tensors.are_allocated() && cache.tensors.are_allocated(),
          "the storage of a weight or of the cache was resized");
  const Tensor input("embeddings", embeddings);
  const Index tokens = input.rows_of(decoder.hidden);
  Step step{};
  step.embeddings = input.input(tokens, decoder.hidden);
  step.positions.resize(tokens);
  const Tensor given_positions("positions", positions);
  const Indices position_of = given_positions.indices();
  require(position_of.size == tokens, "each token must have a position");
  for (Index token = 0; token < tokens; ++token) step.positions[token] = position_of[token];
  place(step, decoder, cache, places, states);
  step.kept = copy_below("kept", kept, tokens);
  require(std::ranges::adjacent_find(step.kept, std::greater_equal{}) == step.kept.end(),
          "kept must rise");
  step.logits = Tensor("logits", logits).output(std::ssize(step.kept), decoder.head.layout.rows);
  if (trace.size()) {
    const nb::tuple pair = fields_of(trace, 2, "a trace must be empty or (forced, seen)");
    require(std::ssize(step.kept) == tokens, "a trace must keep every token");
    const Index rows = std::ssize(decoder.layers) * tokens;
    step.forced = Tensor("forced", pair[0]).input(rows, decoder.hidden);
    step.seen = Tensor("seen", pair[1]).output(rows, decoder.hidden);
  }
  if (tokens >= fewest_interruptible_tokens) step.between_layers = raise_if_interrupted;
  on_processor(self.kernels, torch_threads(), decode, decoder, cache.layers.data(), step);
}

}  // namespace

void bind_decoder(nb::module_& module) {
  nb::class_<HeldCache>(module, "Cache").def("__init__", construct_cache);
  nb::class_<HeldDecoder>(module, "Decoder")
      .def("__init__", construct_decoder)
      .def("step", call_step);
}

}  // namespace moefuse
