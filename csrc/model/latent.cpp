// Latent attention (MLA). A few queries are projected onto the latent, so that they read the cache
// once and expand nothing. That takes two or three times the arithmetic for each score, so many
// queries expand their context instead, a block at a time.
#include <cmath>
#include <numeric>

#include "model/pass.h"

namespace moefuse {
namespace {

// About where the cheaper scores have repaid the expansion.
constexpr Index fewest_expanding_tokens = 128;
constexpr Index expanded_floats = Index{1} << 22;  // of a block

class LatentAttention {
 public:
  LatentAttention(const Pass& pass, const Latent& layer, const LayerCache& cache)
      : pass_(pass),
        processor_(pass.processor),
        layer_(layer),
        rows_(cache.keys),
        slots_(pass.step.places[layer.window].slots.data()),
        spans_(pass.wanted_spans(layer)),
        heads_(layer.heads.query_heads),
        rank_(layer.heads.value_width),
        rope_(layer.heads.width - rank_),
        plain_(layer.to_latent.layout.columns),
        value_(layer.to_values.layout.rows),
        queries_(pass.take(pass.chunk.size() * heads_ * (plain_ + rope_))),
        mixed_(pass.take(pass.tokens() * heads_ * value_)) {}

  void run(const float* x, float* out) {
    project_inputs(x);
    Index done = 0;
    for (const Range run : sequences_in(spans_)) {
      if (run.size() < fewest_expanding_tokens || layer_.heads.batch_invariant) continue;
      for_each_chunk({done, run.begin}, fewest_expanding_tokens, [&](Range few) { absorb(few); });
      expand(run);
      done = run.end;
    }
    for_each_chunk({done, pass_.tokens()}, fewest_expanding_tokens,
                   [&](Range few) { absorb(few); });
    project(processor_, {{layer_.output, output(out)}}, input(mixed_.get()), pass_.tokens());
  }

 private:
  float* query(Index token, Index head) const {
    return &queries_[(token * heads_ + head) * (plain_ + rope_)];
  }

  // Fills the cache, and leaves the wanted queries rotated and scaled.
  void project_inputs(const float* x) {
    const Index tokens = pass_.chunk.size(), width = rank_ + rope_;
    const Matrix& first = layer_.query_down ? *layer_.query_down : layer_.query;
    const Index first_width = first.layout.rows;
    const Floats latents = pass_.take(tokens * width);
    const Floats narrow = pass_.take(layer_.query_down ? tokens * first_width : 0);
    float* const projected = layer_.query_down ? narrow.get() : queries_.get();
    project(processor_, {{first, output(projected)}, {layer_.latent, output(latents.get())}},
            input(x), tokens);
    CacheWriter writer(processor_.kernels);
    processor_.pool.for_each_token(tokens, [&](Index token) {
      float* row = &latents[token * width];
      pass_.normalize(layer_.latent_norm, row, rank_);
      pass_.rotate(layer_, token, row + rank_);
      writer.write(row, width, rows_, pass_.written_slot(layer_, token), 0);
      pass_.normalize(layer_.query_norm, projected + token * first_width, first_width);
    });
    writer.check();
    pass_.keep(projected, first_width);
    if (layer_.query_down) {
      project(processor_, {{layer_.query, output(queries_.get())}}, input(projected),
              pass_.tokens());
    }
    processor_.pool.for_each_token(pass_.tokens(), [&](Index token) {
      for (Index head = 0; head < heads_; ++head) {
        pass_.rotate(layer_, pass_.wanted[token], query(token, head) + plain_);
      }
      scale_row(query(token, 0), layer_.scale, heads_ * (plain_ + rope_), query(token, 0));
    });
  }

  void absorb(Range tokens) {
    const Index rows = tokens.size() * heads_, width = rank_ + rope_;
    const Floats plain = pass_.take(rows * plain_), latent = pass_.take(rows * rank_);
    const Floats absorbed = pass_.take(rows * width);
    std::vector<std::int32_t> heads(rows);
    for (Index row = 0; row < rows; ++row) {
      heads[row] = row % heads_;
      std::copy_n(query(tokens.begin, row), plain_, &plain[row * plain_]);
      std::copy_n(query(tokens.begin, row) + plain_, rope_, &absorbed[row * width + rank_]);
    }
    const Indices ids{heads.data(), rows};
    project_each(processor_, layer_.to_latent, ids, input(plain.get()), rows, output(latent.get()));
    for (Index row = 0; row < rows; ++row) {
      std::copy_n(&latent[row * rank_], rank_, &absorbed[row * width]);
    }
    const auto spans = std::span(spans_).subspan(tokens.begin, tokens.size());
    attend(processor_, layer_.heads, {rows_, rows_, slots_, spans}, absorbed.get(), latent.get(),
           pass_.take(rows).get());
    project_each(processor_, layer_.to_values, ids, input(latent.get()), rows,
                 output(&mixed_[tokens.begin * heads_ * value_]));
  }

  void expand(Range tokens) {
    const Index rows = tokens.size() * heads_;
    float* const mixed = &mixed_[tokens.begin * heads_ * value_];
    std::fill_n(mixed, rows * value_, 0.0f);
    std::vector<float> log_totals(rows, -INFINITY);
    Range context = spans_[tokens.begin];
    for (Index token = tokens.begin; token < tokens.end; ++token) {
      context.end = std::max(context.end, spans_[token].end);
    }
    const Index longest =
        std::max<Index>(expanded_floats / layer_.expansion.layout.rows, prompt_keys);
    for_each_chunk(context, longest, [&](Range block) {
      Index first = tokens.begin;
      while (spans_[first].end <= block.begin) ++first;
      const Index skipped = (first - tokens.begin) * heads_;
      add_block({first, tokens.end}, block, mixed + skipped * value_, &log_totals[skipped]);
    });
  }

  // Takes a block of the context into these tokens' results so far.
  void add_block(Range tokens, Range block, float* mixed, float* log_totals) {
    const Index count = block.size(), width = plain_ + rope_, rows = tokens.size() * heads_;
    const Floats keys = pass_.take(heads_ * count * width),
                 values = pass_.take(heads_ * count * value_);
    expand_block(block, keys.get(), values.get());
    const auto view = [&](const Floats& data, Index columns) {
      const Index bytes = columns * sizeof(float);
      return CacheView{output(data.get()).data, Element::float32, bytes, count * bytes};
    };
    std::vector<Index> slots(count);
    std::iota(slots.begin(), slots.end(), 0);
    std::vector<Range> spans;
    const auto inside = [&](Index edge) { return std::clamp<Index>(edge - block.begin, 0, count); };
    for (const Range span : std::span(spans_).subspan(tokens.begin, tokens.size())) {
      spans.push_back({inside(span.begin), inside(span.end)});
    }
    const Floats part = pass_.take(rows * value_), part_totals = pass_.take(rows);
    attend(processor_, {heads_, heads_, width, value_},
           {view(keys, width), view(values, value_), slots.data(), spans}, query(tokens.begin, 0),
           part.get(), part_totals.get());
    processor_.pool.for_each_token(tokens.size(), [&](Index token) {
      for (Index row = token * heads_; row < (token + 1) * heads_; ++row) {
        if (part_totals[row] == -INFINITY) continue;
        const float larger = std::max(log_totals[row], part_totals[row]);
        const float earlier = std::exp(log_totals[row] - larger),
                    own = std::exp(part_totals[row] - larger);
        float* sums = mixed + row * value_;
        scale_row(sums, earlier / (earlier + own), value_, sums);
        processor_.kernels.add_scaled(&part[row * value_], own / (earlier + own), value_, sums);
        log_totals[row] = larger + std::log(earlier + own);
      }
    });
  }

  // Writes keys and values as [heads, block, width].
  void expand_block(Range block, float* keys, float* values) {
    const Kernels& kernels = processor_.kernels;
    const Index count = block.size(), width = plain_ + rope_;
    const Floats latents = pass_.take(count * rank_);
    const Floats expanded = pass_.take(count * heads_ * (plain_ + value_));
    const auto cached = [&](Index key) {
      return Input{rows_.at(slots_[block.begin + key], 0), rows_.type};
    };
    processor_.pool.for_each_token(count, [&](Index key) {
      kernels.widen(cached(key).data, rows_.type, rank_, &latents[key * rank_]);
    });
    project(processor_, {{layer_.expansion, output(expanded.get())}}, input(latents.get()), count);
    processor_.pool.for_each_token(count, [&](Index key) {
      for (Index head = 0; head < heads_; ++head) {
        const float* source = &expanded[(key * heads_ + head) * (plain_ + value_)];
        float* own = keys + (head * count + key) * width;
        std::copy_n(source, plain_, own);
        kernels.widen((cached(key) + rank_).data, rows_.type, rope_, own + plain_);
        std::copy_n(source + plain_, value_, values + (head * count + key) * value_);
      }
    });
  }

  const Pass& pass_;
  const Processor& processor_;
  const Latent& layer_;
  const CacheView& rows_;
  const Index* const slots_;
  const std::vector<Range> spans_;
  const Index heads_, rank_, rope_, plain_, value_;
  const Floats queries_, mixed_;
};

}  // namespace

void run_attention(const Pass& pass, const Latent& layer, const LayerCache& cache, const float* x,
                   float* out) {
  LatentAttention(pass, layer, cache).run(x, out);
}

}  // namespace moefuse
