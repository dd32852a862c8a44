#include "model/decoder.h"

#include <cmath>
#include <numeric>

#include "model/pass.h"

namespace moefuse {
namespace {

// A long prompt goes through all the layers a chunk at a time, which bounds its scratch.
constexpr Index chunk_tokens = 1024;

// The residual stream of one pass.
class Stream {
 public:
  Stream(const Processor& processor, const Decoder& decoder, const Step& step, Range chunk)
      : pass_{processor, decoder, step, chunk, std::vector<Index>(chunk.size()), {}},
        kernels_(processor.kernels),
        decoder_(decoder),
        step_(step),
        hidden_(decoder.hidden),
        residual_(pass_.take(chunk.size() * hidden_)),
        normed_(pass_.take(chunk.size() * hidden_)),
        update_(pass_.take(chunk.size() * hidden_)) {
    std::iota(pass_.wanted.begin(), pass_.wanted.end(), 0);
  }

  void run(const LayerCache* caches) {
    const auto& layers = decoder_.layers;
    const auto first_kept = [&](Index token) {
      return std::ranges::lower_bound(step_.kept, token) - step_.kept.begin();
    };
    const Range kept{first_kept(pass_.chunk.begin), first_kept(pass_.chunk.end)};
    embed(layers[0].attention_norm);
    for (std::size_t index = 0; index < layers.size(); ++index) {
      const DecoderLayer& layer = layers[index];
      const bool is_last = index + 1 == layers.size();
      if (step_.between_layers) step_.between_layers();
      if (is_last) keep_only(kept);
      std::visit(
          [&](const auto& own) {
            run_attention(pass_, own, caches[index], normed_.get(), update_.get());
          },
          layer.attention);
      if (pass_.tokens() == 0) return;
      for_each_row([&](Index token) {
        add_update(layer.attention_output_norm, token);
        normalize(layer.feed_forward_norm, token);
      });
      run_feed_forward(pass_, layer, residual_.get(), normed_.get(), update_.get());
      for_each_row([&](Index token) {
        add_update(layer.feed_forward_output_norm, token);
        float* residual = row(residual_, token);
        if (layer.output_scale.data) {
          scale_row(residual, pass_.scalar(layer.output_scale), hidden_, residual);
        }
        if (step_.seen.data) exchange(index, token);
        normalize(is_last ? decoder_.final_norm : layers[index + 1].attention_norm, token);
      });
    }
    const Output logits = step_.logits + kept.begin * decoder_.head.layout.rows;
    project(pass_.processor, {{decoder_.head, logits, decoder_.logit_divisor}},
            input(normed_.get()), pass_.tokens());
    if (decoder_.logit_softcap) cap(logits, pass_.tokens() * decoder_.head.layout.rows);
  }

 private:
  float* row(const Floats& rows, Index token) const { return &rows[token * hidden_]; }

  template <class Body>
  void for_each_row(const Body& body) const {
    pass_.processor.pool.for_each_token(pass_.tokens(), body);
  }

  void normalize(const Norm& norm, Index token) {
    kernels_.normalize(row(residual_, token), norm, hidden_, row(normed_, token));
  }

  void add_update(const std::optional<Norm>& norm, Index token) {
    pass_.normalize(norm, row(update_, token), hidden_);
    kernels_.add_scaled(row(update_, token), decoder_.residual_scale, hidden_,
                        row(residual_, token));
  }

  void embed(const Norm& norm) {
    for (const Rotary& rotary : decoder_.rotaries) {
      pass_.angles.push_back(pass_.take(pass_.tokens() * 2 * rotary.pairs));
    }
    for_each_row([&](Index token) {
      const Input source = step_.embeddings + (pass_.chunk.begin + token) * hidden_;
      float* residual = row(residual_, token);
      kernels_.widen(source.data, source.type, hidden_, residual);
      scale_row(residual, decoder_.embedding_scale, hidden_, residual);
      normalize(norm, token);
      for (std::size_t index = 0; index < pass_.angles.size(); ++index) fill_angles(index, token);
    });
  }

  void fill_angles(Index index, Index token) {
    const Rotary& rotary = decoder_.rotaries[index];
    float *cosines = &pass_.angles[index][token * 2 * rotary.pairs],
          *sines = cosines + rotary.pairs;
    kernels_.widen(rotary.frequencies.data, rotary.frequencies.type, rotary.pairs, cosines);
    for (Index pair = 0; pair < rotary.pairs; ++pair) {
      const float angle = step_.positions[pass_.chunk.begin + token] * cosines[pair];
      cosines[pair] = std::cos(angle) * rotary.scale;
      sines[pair] = std::sin(angle) * rotary.scale;
    }
  }

  void exchange(Index layer, Index token) {
    const Index first = (layer * std::ssize(step_.positions) + pass_.chunk.begin + token) * hidden_;
    float* residual = row(residual_, token);
    kernels_.narrow(residual, hidden_, (step_.seen + first).data, step_.seen.type);
    kernels_.widen((step_.forced + first).data, step_.forced.type, hidden_, residual);
  }

  // Here, because between steps PyTorch has one thread.
  void cap(Output logits, Index count) {
    constexpr Index run = 1024;
    const float limit = decoder_.logit_softcap;
    pass_.processor.pool.for_each(divide_up(count, run), [&](Index task, int) {
      const Output own = logits + task * run;
      const Index used = std::min(run, count - task * run);
      float doubled[run] = {}, capped[run];
      kernels_.widen(own.data, own.type, used, doubled);
      scale_row(doubled, 2 / limit, run, doubled);
      std::ranges::fill(capped, 2 * limit);
      kernels_.gate(doubled, run, capped);  // tanh(x) is 2 sigmoid(2x) - 1
      for (float& each : capped) each -= limit;
      kernels_.narrow(capped, used, own.data, own.type);
    });
  }

  void keep_only(Range kept) {
    pass_.wanted.assign(step_.kept.begin() + kept.begin, step_.kept.begin() + kept.end);
    for (Index& token : pass_.wanted) token -= pass_.chunk.begin;
    pass_.keep(residual_.get(), hidden_);
  }

  Pass pass_;
  const Kernels& kernels_;
  const Decoder& decoder_;
  const Step& step_;
  const Index hidden_;
  const Floats residual_, normed_, update_;
};

}  // namespace

void decode(const Processor& processor, const Decoder& decoder, const LayerCache* caches,
            const Step& step) {
  for_each_chunk({0, std::ssize(step.positions)}, chunk_tokens,
                 [&](Range chunk) { Stream(processor, decoder, step, chunk).run(caches); });
}

}  // namespace moefuse
