// Grouped-query attention with its projections, norms, rotary embedding, sinks and gate.
#include <cmath>

#include "model/pass.h"

namespace moefuse {
namespace {

// Writes the tokens' keys and values, and returns what the queries' projection gave.
Floats fill_cache(const Pass& pass, const GroupedQuery& layer, const LayerCache& cache,
                  const float* x) {
  const Index tokens = pass.chunk.size(), width = layer.heads.width;
  const Index kv_heads = layer.heads.kv_heads, count = kv_heads * width;
  Floats queries = pass.take(tokens * layer.query.layout.rows);
  const Floats keys = pass.take(tokens * count), values = pass.take(tokens * count);
  const Projection query{layer.query, output(queries.get())}, key{layer.key, output(keys.get())};
  if (layer.value) {
    project(pass.processor, {query, key, {*layer.value, output(values.get())}}, input(x), tokens);
  } else {
    project(pass.processor, {query, key}, input(x), tokens);
  }
  CacheWriter writer(pass.processor.kernels);
  pass.processor.pool.for_each_token(tokens, [&](Index token) {
    const Index slot = pass.written_slot(layer, token);
    // Each head is on a page of its own, and stores would wait for those one after another.
    for (Index head = 0; head < kv_heads; ++head) {
      cache.keys.prefetch(slot, head, width);
      cache.values.prefetch(slot, head, width);
    }
    float *own_keys = &keys[token * count], *own_values = &values[token * count];
    if (!layer.value) std::copy_n(own_keys, count, own_values);
    pass.normalize(layer.key_norm, own_keys, count);
    pass.normalize(layer.value_norm, own_values, count);
    for (Index head = 0; head < kv_heads; ++head) {
      pass.rotate(layer, token, own_keys + head * width);
      writer.write(own_keys + head * width, width, cache.keys, slot, head);
      writer.write(own_values + head * width, width, cache.values, slot, head);
    }
  });
  writer.check();
  return queries;
}

}  // namespace

void run_attention(const Pass& pass, const GroupedQuery& layer, const LayerCache& cache,
                   const float* x, float* out) {
  const Processor& processor = pass.processor;
  const Floats projected = fill_cache(pass, layer, cache, x);
  const Index tokens = pass.tokens(), heads = layer.heads.query_heads, width = layer.heads.width;
  const auto given = [&](Index token, Index head) {
    return &projected[(pass.wanted[token] * heads + head) * width * (1 + layer.is_gated)];
  };
  const Floats queries = pass.take(tokens * heads * width),
               mixed = pass.take(tokens * heads * width);
  processor.pool.for_each_token(tokens, [&](Index token) {
    float* own = &queries[token * heads * width];
    for (Index head = 0; head < heads; ++head)
      std::copy_n(given(token, head), width, own + head * width);
    pass.normalize(layer.query_norm, own, heads * width);
    for (Index head = 0; head < heads; ++head)
      pass.rotate(layer, pass.wanted[token], own + head * width);
    scale_row(own, layer.scale, heads * width, own);
  });

  const std::vector<Range> spans = pass.wanted_spans(layer);
  const Context context{cache.keys, cache.values, pass.step.places[layer.window].slots.data(),
                        spans};
  const Floats log_totals = pass.take(tokens * heads);
  attend(processor, layer.heads, context, queries.get(), mixed.get(), log_totals.get());
  if (layer.sinks.data || layer.is_gated) {
    processor.pool.for_each_token(tokens, [&](Index token) {
      for (Index head = 0; head < heads; ++head) {
        float* own = &mixed[(token * heads + head) * width];
        if (layer.sinks.data) {
          const float lead = pass.scalar(layer.sinks + head) - log_totals[token * heads + head];
          scale_row(own, 1 / (1 + std::exp(lead)), width, own);
        }
        if (layer.is_gated) processor.kernels.gate(given(token, head) + width, width, own);
      }
    });
  }
  project(processor, {{layer.output, output(out)}}, input(mixed.get()), tokens);
}

}  // namespace moefuse
