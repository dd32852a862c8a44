// The decoder and its cache, which are checked once, and the step, which is checked each time.
#include "model/decoder.h"

#include <nanobind/stl/array.h>

#include <array>
#include <limits>

#include "python/arguments.h"
#include "python/bindings.h"
#include "python/held.h"

namespace moefuse {
namespace {

struct HeldDecoder {
  const Kernels& kernels;
  Decoder decoder;
  HeldTensors tensors;
};

struct HeldCache {
  Index heads, width;
  std::vector<Index> slots;  // of each layer
  std::vector<LayerCache> layers;
  HeldTensors tensors;
};

Matrix shaped(nb::handle value, Index rows, Index columns) {
  const Matrix matrix = dense_from(value);
  require(matrix.layout.rows == rows && matrix.layout.columns == columns,
          "a matrix does not fit the decoder's widths");
  return matrix;
}

Index rows_in(nb::handle matrix) { return dense_from(matrix).layout.rows; }

Input row_from(const char* name, nb::handle value, Index width) {
  return Tensor(name, value).input(1, width);
}

Input row_or_none(const char* name, nb::handle value, Index width) {
  return value.is_none() ? Input{} : row_from(name, value, width);
}

std::optional<Sparse> sparse_from(nb::handle value, Index hidden) {
  if (value.is_none()) return {};
  constexpr const char* form = "experts must be (router, routing, selection_bias, bank)";
  const nb::tuple fields = fields_of(value, 4, form);
  const Bank bank = bank_from(fields[3]);
  require(bank.down.layout.rows == hidden, "the experts do not fit the decoder's width");
  const Router router =
      router_from(instance<Routing>(fields[1], form), routed_experts(bank), fields[2]);
  return Sparse{Tensor("router", fields[0]).input(router.experts, hidden), router, bank};
}

std::optional<Dense> dense_block_from(nb::handle value, Index hidden) {
  if (value.is_none()) return {};
  const nb::tuple fields = fields_of(value, 4, "an MLP must be (gate, up, down, output_gate)");
  const Index width = rows_in(fields[0]);
  require(width % width_alignment == 0, "an MLP's width must be a multiple of 16");
  return Dense{shaped(fields[0], width, hidden), shaped(fields[1], width, hidden),
               shaped(fields[2], hidden, width), row_or_none("output_gate", fields[3], hidden)};
}

DecoderLayer layer_from(nb::handle value, const DecoderRule& rule) {
  const nb::tuple fields = fields_of(value, 11, "a decoder layer must have eleven fields");
  int window = -1;
  require(nb::try_cast(fields[10], window) && window >= 0, "a window's number must be an index");
  const Index hidden = rule.hidden, width = rule.heads.width;
  const Index queries = rule.heads.query_heads * width, keys = rule.heads.kv_heads * width;
  return {row_from("attention_norm", fields[0], hidden),
          shaped(fields[1], queries, hidden),
          shaped(fields[2], keys, hidden),
          shaped(fields[3], keys, hidden),
          shaped(fields[4], hidden, queries),
          row_or_none("query_norm", fields[5], width),
          row_or_none("key_norm", fields[6], width),
          row_from("feed_forward_norm", fields[7], hidden),
          sparse_from(fields[8], hidden),
          dense_block_from(fields[9], hidden),
          window};
}

void construct_rule(DecoderRule* self, int hidden, int query_heads, int kv_heads, int head_width,
                    const Activation& activation, float norm_epsilon, float attention_scale,
                    float rotary_scale, float embedding_scale, float residual_scale,
                    float logit_divisor, bool batch_invariant) {
  require(hidden > 0 && head_width > 0 && head_width <= max_head_width &&
              hidden % width_alignment == 0 && head_width % width_alignment == 0,
          "the hidden and head widths must be multiples of 16, and a head at most 512 wide");
  require(kv_heads > 0 && query_heads > 0 && query_heads % kv_heads == 0,
          "the KV heads must divide the query heads evenly");
  const Heads heads{query_heads, kv_heads, head_width, batch_invariant};
  new (self)
      DecoderRule{hidden,       heads,           activation,     norm_epsilon, attention_scale,
                  rotary_scale, embedding_scale, residual_scale, logit_divisor};
}

void construct_decoder(HeldDecoder* self, const Kernels& kernels, const DecoderRule& rule,
                       const nb::tuple& layers, nb::handle frequencies, nb::handle final_norm,
                       nb::handle head) {
  Decoder decoder{rule,
                  {},
                  row_from("frequencies", frequencies, rule.heads.width / 2),
                  row_from("final_norm", final_norm, rule.hidden),
                  shaped(head, rows_in(head), rule.hidden)};
  require(layers.size() > 0, "a decoder must have a layer");
  for (nb::handle layer : layers) decoder.layers.push_back(layer_from(layer, rule));
  HeldTensors tensors;
  tensors.add(nb::make_tuple(layers, frequencies, final_norm, head));
  new (self) HeldDecoder{kernels, std::move(decoder), std::move(tensors)};
}

// Also lowers the last of `cache.slots` to those that this tensor has.
CacheView view_from(nb::handle tensor, HeldCache& cache) {
  using Triple = std::array<Index, 3>;
  Triple shape, strides;
  require(nb::isinstance(tensor, torch().tensor) && nb::try_cast(tensor.attr("shape"), shape) &&
              nb::try_cast(tensor.attr("stride")(), strides) && shape[0] > 0 && shape[1] > 0 &&
              shape[1] == cache.heads && shape[2] == cache.width && strides[2] == 1,
          "keys and values must be [slots, heads, width], with a dense last axis");
  const Tensor head("a cache", tensor[nb::make_tuple(0, 0)]);
  const Output first = head.output(1, cache.width);
  const Index element_bytes = bits_of(first.type) / 8;
  Index spare = head.room() / element_bytes - cache.width;
  for (const int axis : {0, 1}) {
    if (shape[axis] == 1) strides[axis] = 0;  // any stride is allowed there
    require(0 <= strides[axis] && strides[axis] <= spare / std::max<Index>(shape[axis] - 1, 1),
            "keys and values must have storage for their elements");
    spare -= strides[axis] * (shape[axis] - 1);
  }
  cache.slots.back() = std::min(cache.slots.back(), shape[0]);
  return {first.data, first.type, strides[0] * element_bytes, strides[1] * element_bytes};
}

void construct_cache(HeldCache* self, const HeldDecoder& decoder, const nb::tuple& layers) {
  const Heads& heads = decoder.decoder.rule.heads;
  HeldCache cache{heads.kv_heads, heads.width, {}, {}, {}};
  for (nb::handle layer : layers) {
    const nb::tuple pair = fields_of(layer, 2, "a layer's cache must be (keys, values)");
    cache.slots.push_back(std::numeric_limits<Index>::max());
    const LayerCache views{view_from(pair[0], cache), view_from(pair[1], cache)};
    require(views.keys.type == views.values.type, "keys and values must have one type");
    cache.layers.push_back(views);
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

// A shorter step is over soon, and would wait for the GIL in every layer.
constexpr Index fewest_interruptible_tokens = 256;

void raise_if_interrupted() {
  const nb::gil_scoped_acquire held;
  if (PyErr_CheckSignals()) throw nb::python_error();
}

void call_step(const HeldDecoder& self, const HeldCache& cache, nb::handle embeddings,
               nb::handle positions, const nb::tuple& places, nb::handle kept, nb::handle logits,
               const nb::tuple& trace) {
  const Decoder& decoder = self.decoder;
  const DecoderRule& rule = decoder.rule;
  require(cache.layers.size() == decoder.layers.size() && cache.heads == rule.heads.kv_heads &&
              cache.width == rule.heads.width,
          "the cache does not fit the decoder");
  require(self.tensors.are_allocated() && cache.tensors.are_allocated(),
          "the storage of a weight or of the cache was resized");
  const Tensor input("embeddings", embeddings);
  const Index tokens = input.rows_of(rule.hidden);
  Step step{};
  step.embeddings = input.input(tokens, rule.hidden);
  step.positions.resize(tokens);
  const Tensor given_positions("positions", positions);
  const Indices position_of = given_positions.indices();
  require(position_of.size == tokens, "each token must have a position");
  for (Index token = 0; token < tokens; ++token) step.positions[token] = position_of[token];
  std::vector<Index> cache_slots(places.size(), std::numeric_limits<Index>::max());
  for (std::size_t index = 0; index < decoder.layers.size(); ++index) {
    const Index window = decoder.layers[index].window;
    require(window < std::ssize(cache_slots), "each window must have its places");
    cache_slots[window] = std::min(cache_slots[window], cache.slots[index]);
  }
  for (std::size_t window = 0; window < places.size(); ++window) {
    step.places.push_back(places_from(places[window], tokens, cache_slots[window]));
  }
  step.kept = copy_below("kept", kept, tokens);
  require(std::ranges::adjacent_find(step.kept, std::greater_equal{}) == step.kept.end(),
          "kept must rise");
  step.logits = Tensor("logits", logits).output(std::ssize(step.kept), decoder.head.layout.rows);
  if (trace.size()) {
    const nb::tuple pair = fields_of(trace, 2, "a trace must be empty or (forced, seen)");
    require(std::ssize(step.kept) == tokens, "a trace must keep every token");
    const Index rows = std::ssize(decoder.layers) * tokens;
    step.forced = Tensor("forced", pair[0]).input(rows, rule.hidden);
    step.seen = Tensor("seen", pair[1]).output(rows, rule.hidden);
  }
  if (tokens >= fewest_interruptible_tokens) step.between_layers = raise_if_interrupted;
  on_processor(self.kernels, torch_threads(), decode, decoder, cache.layers.data(), step);
}

}  // namespace

void bind_decoder(nb::module_& module) {
  nb::class_<DecoderRule>(module, "DecoderRule").def("__init__", construct_rule);
  nb::class_<HeldCache>(module, "Cache").def("__init__", construct_cache);
  nb::class_<HeldDecoder>(module, "Decoder")
      .def("__init__", construct_decoder)
      .def("step", call_step);
}

}  // namespace moefuse
