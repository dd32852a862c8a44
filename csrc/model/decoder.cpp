#include "model/decoder.h"

#include <algorithm>
#include <atomic>
#include <cmath>

namespace moefuse {
namespace {

// A long prompt goes through all the layers a chunk at a time, which bounds its scratch.
constexpr Index chunk_tokens = 1024;
constexpr Index router_rows_per_task = 8;

using Floats = Scratch::Buffer<float>;

// Whether a finite value would become infinite in the cache.
bool overflows(const CacheView& cache, const float* values, Index count) {
  if (cache.type != Element::float16) return false;
  int found = 0;
  for (Index index = 0; index < count; ++index) {
    found |= (std::abs(values[index]) >= 65520) & (std::abs(values[index]) < INFINITY);
  }
  return found;
}

// One chunk of a step on its way through the layers.
class Pass {
 public:
  Pass(const Processor& processor, const Decoder& decoder, const Step& step, Range chunk)
      : processor_(processor),
        kernels_(processor.kernels),
        pool_(processor.pool),
        decoder_(decoder),
        rule_(decoder.rule),
        step_(step),
        chunk_(chunk),
        spans_(chunk.size()),
        residual_(rows_of(rule_.hidden)),
        normed_(rows_of(rule_.hidden)),
        update_(rows_of(rule_.hidden)),
        rotations_(rows_of(rule_.heads.width)) {}

  void run(const LayerCache* caches) {
    const auto& layers = decoder_.layers;
    const auto first_kept = [&](Index token) {
      return std::ranges::lower_bound(step_.kept, token) - step_.kept.begin();
    };
    const Range kept{first_kept(chunk_.begin), first_kept(chunk_.end)};
    embed(layers[0].attention_norm);
    for (std::size_t index = 0; index < layers.size(); ++index) {
      const DecoderLayer& layer = layers[index];
      const bool is_last = index + 1 == layers.size();
      if (step_.between_layers) step_.between_layers();
      std::copy_n(&step_.places[layer.window].spans[chunk_.begin], tokens(), spans_.begin());
      const Floats queries = fill_cache(layer, caches[index]);
      // No later layer needs the other tokens' keys and values.
      if (is_last) keep_only(kept, queries.get());
      if (tokens() == 0) return;
      attention(layer, caches[index], queries.get());
      add_and_normalize(layer.feed_forward_norm);
      feed_forward(layer);
      if (step_.seen.data) exchange(index);
      add_and_normalize(is_last ? decoder_.final_norm : layers[index + 1].attention_norm);
    }
    const Output logits = step_.logits + kept.begin * decoder_.head.layout.rows;
    project(processor_, {{decoder_.head, logits, rule_.logit_divisor}}, input(normed_.get()),
            tokens());
  }

 private:
  Index tokens() const { return std::ssize(spans_); }
  Floats rows_of(Index width) const { return processor_.scratch.take<float>(tokens() * width); }
  float* row(const Floats& rows, Index token) const { return &rows[token * rule_.hidden]; }

  void normalize(Input weight, Index token) {
    kernels_.normalize(row(residual_, token), weight, rule_.norm_epsilon, rule_.hidden,
                       row(normed_, token));
  }

  void embed(Input norm) {
    const Index half = rule_.heads.width / 2;
    float frequencies[max_head_width / 2];
    kernels_.widen(decoder_.frequencies.data, decoder_.frequencies.type, half, frequencies);
    pool_.for_each_token(tokens(), [&](Index token) {
      const Input source = step_.embeddings + (chunk_.begin + token) * rule_.hidden;
      float* residual = row(residual_, token);
      kernels_.widen(source.data, source.type, rule_.hidden, residual);
      for (Index column = 0; column < rule_.hidden; ++column) {
        residual[column] *= rule_.embedding_scale;
      }
      normalize(norm, token);
      float *cosines = &rotations_[token * 2 * half], *sines = cosines + half;
      for (Index pair = 0; pair < half; ++pair) {
        const float angle = step_.positions[chunk_.begin + token] * frequencies[pair];
        cosines[pair] = std::cos(angle) * rule_.rotary_scale;
        sines[pair] = std::sin(angle) * rule_.rotary_scale;
      }
    });
  }

  void add_and_normalize(Input norm) {
    pool_.for_each_token(tokens(), [&](Index token) {
      kernels_.add_scaled(row(update_, token), rule_.residual_scale, rule_.hidden,
                          row(residual_, token));
      normalize(norm, token);
    });
  }

  void exchange(Index layer) {
    const Index count = tokens() * rule_.hidden;
    const Index first = (layer * std::ssize(step_.positions) + chunk_.begin) * rule_.hidden;
    kernels_.add_scaled(update_.get(), rule_.residual_scale, count, residual_.get());
    kernels_.narrow(residual_.get(), count, (step_.seen + first).data, step_.seen.type);
    kernels_.widen((step_.forced + first).data, step_.forced.type, count, residual_.get());
    std::fill_n(update_.get(), count, 0.0f);
  }

  // Writes the tokens' keys and values, and returns their queries.
  Floats fill_cache(const DecoderLayer& layer, const LayerCache& cache) {
    const Heads& heads = rule_.heads;
    const Index width = heads.width;
    Floats queries = rows_of(heads.query_heads * width);
    const Floats keys = rows_of(heads.kv_heads * width), values = rows_of(heads.kv_heads * width);
    project(processor_,
            {{layer.query, output(queries.get())},
             {layer.key, output(keys.get())},
             {layer.value, output(values.get())}},
            input(normed_.get()), tokens());
    std::atomic<bool> has_overflowed = false;
    pool_.for_each_token(tokens(), [&](Index token) {
      const auto rotate = [&](float* head, Input norm, float scale) {
        if (norm.data) kernels_.normalize(head, norm, rule_.norm_epsilon, width, head);
        kernels_.rotate(&rotations_[token * width], scale, width, head);
      };
      const Index slot = step_.places[layer.window].written_slots[chunk_.begin + token];
      // Each head is on a page of its own, and stores would wait for those one after another.
      for (Index head = 0; head < heads.kv_heads; ++head) {
        cache.keys.prefetch(slot, head, width);
        cache.values.prefetch(slot, head, width);
      }
      for (Index head = 0; head < heads.query_heads; ++head) {
        rotate(&queries[(token * heads.query_heads + head) * width], layer.query_norm,
               rule_.attention_scale);
      }
      for (Index head = 0; head < heads.kv_heads; ++head) {
        const Index offset = (token * heads.kv_heads + head) * width;
        rotate(&keys[offset], layer.key_norm, 1);
        kernels_.narrow(&keys[offset], width, cache.keys.at(slot, head), cache.keys.type);
        kernels_.narrow(&values[offset], width, cache.values.at(slot, head), cache.values.type);
      }
      const Index count = heads.kv_heads * width;
      if (overflows(cache.keys, &keys[token * count], count) ||
          overflows(cache.values, &values[token * count], count)) {
        has_overflowed = true;
      }
    });
    require(!has_overflowed,
            "a key or value is too large for the float16 KV cache; load the model with "
            "dtype='float32'");
    return queries;
  }

  void keep_only(Range kept, float* queries) {
    const Index width = rule_.heads.query_heads * rule_.heads.width;
    for (Index target = 0; target < kept.size(); ++target) {
      const Index source = step_.kept[kept.begin + target] - chunk_.begin;
      if (source == target) continue;
      std::copy_n(row(residual_, source), rule_.hidden, row(residual_, target));
      std::copy_n(queries + source * width, width, queries + target * width);
      spans_[target] = spans_[source];
    }
    spans_.resize(kept.size());
  }

  void attention(const DecoderLayer& layer, const LayerCache& cache, const float* queries) {
    const Floats mixed = rows_of(rule_.heads.query_heads * rule_.heads.width);
    const Index* slots = step_.places[layer.window].slots.data();
    attend(processor_, rule_.heads, {cache.keys, cache.values, slots, spans_}, queries,
           mixed.get());
    project(processor_, {{layer.output, output(update_.get())}}, input(mixed.get()), tokens());
  }

  void feed_forward(const DecoderLayer& layer) {
    if (layer.sparse) {
      run_sparse(*layer.sparse);
    } else {
      std::fill_n(update_.get(), tokens() * rule_.hidden, 0.0f);
    }
    if (layer.dense) add_dense(*layer.dense);
  }

  void run_sparse(const Sparse& sparse) {
    const Index experts = sparse.router.experts, hidden = rule_.hidden;
    const Floats logits = rows_of(experts);
    const Index runs = divide_up(experts, router_rows_per_task), spans = divide_up(tokens(), 32);
    pool_.for_each(spans * runs, [&](Index task, int) {
      const Range rows = Range{0, experts}.chunk(task % runs, runs);
      const Range span = Range{0, tokens()}.chunk(task / runs, spans);
      kernels_.dot_rows(sparse.router_weight + rows.begin * hidden, rows.size(), hidden,
                        row(normed_, span.begin), span.size(),
                        &logits[span.begin * experts + rows.begin], experts);
    });
    moe(processor_, sparse.bank, sparse.router, input(logits.get()), input(normed_.get()), tokens(),
        output(update_.get()));
  }

  void add_dense(const Dense& dense) {
    const Index width = dense.up.layout.rows;
    const Floats gate = rows_of(width), up = rows_of(width), result = rows_of(rule_.hidden);
    project(processor_, {{dense.gate, output(gate.get())}, {dense.up, output(up.get())}},
            input(normed_.get()), tokens());
    pool_.for_each_token(tokens(), [&](Index token) {
      kernels_.activate(rule_.activation, &gate[token * width], &up[token * width], width);
    });
    project(processor_, {{dense.down, output(result.get())}}, input(gate.get()), tokens());
    pool_.for_each_token(tokens(), [&](Index token) {
      float logit = INFINITY;
      if (dense.output_gate.data) {
        kernels_.dot_rows(dense.output_gate, 1, rule_.hidden, row(normed_, token), 1, &logit, 1);
      }
      kernels_.add_scaled(row(result, token), 1 / (1 + std::exp(-logit)), rule_.hidden,
                          row(update_, token));
    });
  }

  const Processor& processor_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  const Decoder& decoder_;
  const DecoderRule& rule_;
  const Step& step_;
  const Range chunk_;
  std::vector<Range> spans_;  // of the tokens still in the pass
  const Floats residual_, normed_, update_;
  const Floats rotations_;  // each token's cosines, then its sines
};

}  // namespace

void decode(const Processor& processor, const Decoder& decoder, const LayerCache* caches,
            const Step& step) {
  for_each_chunk({0, std::ssize(step.positions)}, chunk_tokens,
                 [&](Range chunk) { Pass(processor, decoder, step, chunk).run(caches); });
}

}  // namespace moefuse
