// The gated delta net. A task takes one key head of one sequence from its projections to its gated
// output, token by token: the recurrence costs a tenth of the layer's GEMMs, so a prompt gains
// little from the chunked form.
#include <array>
#include <cmath>

#include "model/pass.h"

namespace moefuse {
namespace {

constexpr Index block_tokens = 32;  // that a strip of the state meets while it is in the L1 cache
constexpr float length_epsilon = 1e-6f;
constexpr Activation silu{Activation::Kind::silu, INFINITY, 1};

// Where one of the layer's inputs lies among what the projections gave.
struct Field {
  const float* data;
  Index token_stride, head_stride;

  const float* at(Index token, Index head) const {
    return data + token * token_stride + head * head_stride;
  }
};

enum { queries, keys, values, gates, strengths, steps, field_count };
using Fields = std::array<Field, field_count>;

std::array<Index, field_count> widths_of(const DeltaNet& layer) {
  const Index group = layer.group(), wide = group * layer.value_width;
  return {layer.key_width, layer.key_width, wide, wide, group, group};
}

Fields fields_in(const DeltaNet& layer, const std::vector<Floats>& products) {
  const bool by_head = products.size() == 2;
  const auto widths = widths_of(layer);
  Fields fields;
  for (Index field = 0, product = 0, column = 0; field < field_count; ++field) {
    const Index rows = layer.inputs[product].layout.rows, stride = rows / layer.key_heads;
    fields[field] = {&products[product][column], rows, by_head ? stride : widths[field]};
    column += widths[field] * (by_head ? 1 : layer.key_heads);
    if (column == (by_head ? stride : rows)) ++product, column = 0;
  }
  return fields;
}

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

class HeadTask {
 public:
  static Index scratch_floats(const DeltaNet& layer) {
    return 2 * (layer.taps + block_tokens) * layer.head_channels();
  }

  HeadTask(const Pass& pass, const DeltaNet& layer, const Fields& fields, Index head,
           float* scratch)
      : pass_(pass),
        kernels_(pass.processor.kernels),
        layer_(layer),
        fields_(fields),
        head_(head),
        channels_(layer.head_channels()),
        history_((layer.taps - 1) * channels_),
        filters_(scratch),
        window_(filters_ + layer.taps * channels_),
        mixed_(window_ + history_ + block_tokens * channels_) {}

  void run(Range rows, float* state, float* out) {
    load_filters();
    std::copy_n(state, history_, window_);
    for_each_chunk(rows, block_tokens, [&](Range block) {
      convolve(block);
      for (Index member = 0; member < layer_.group(); ++member) {
        recur(block, member, state + history_ + member * layer_.key_width * layer_.value_width,
              out);
      }
    });
    std::copy_n(window_, history_, state);
  }

 private:
  // As [taps, this head's channels].
  void load_filters() {
    const auto widths = widths_of(layer_);
    const Index taps = layer_.taps;
    float* const stored = window_;
    for (Index field = queries, own = 0; field <= values; own += widths[field++]) {
      const Input source =
          layer_.convolution + (own * layer_.key_heads + head_ * widths[field]) * taps;
      kernels_.widen(source.data, source.type, widths[field] * taps, stored + own * taps);
    }
    for (Index tap = 0; tap < taps; ++tap) {
      for (Index channel = 0; channel < channels_; ++channel) {
        filters_[tap * channels_ + channel] = stored[channel * taps + tap];
      }
    }
  }

  void convolve(Range block) {
    const auto widths = widths_of(layer_);
    const Index width = layer_.key_width;
    // With these gains the norm leaves a key's length at one, and a query's at that over its root.
    const Norm query_norm{{}, width, length_epsilon / width, 1.0f / width};
    const Norm key_norm{
        {}, width, length_epsilon / width, 1 / std::sqrt(static_cast<float>(width))};
    for (Index token = 0; token < block.size(); ++token) {
      float *newest = window_ + history_ + token * channels_, *row = mixed_ + token * channels_;
      for (Index field = queries; field <= values; ++field) {
        newest = std::copy_n(fields_[field].at(block.begin + token, head_), widths[field], newest);
      }
      kernels_.convolve(window_ + token * channels_, filters_, layer_.taps, channels_, row);
      kernels_.activate(silu, row, nullptr, channels_);
      pass_.normalize(query_norm, row, width);
      pass_.normalize(key_norm, row + width, width);
    }
    std::copy_n(window_ + block.size() * channels_, history_, window_);
  }

  void recur(Range block, Index member, float* matrix, float* out) {
    const Index value_head = head_ * layer_.group() + member, width = layer_.value_width;
    const float rate = std::exp(pass_.scalar(layer_.log_rates + value_head));
    const float bias = pass_.scalar(layer_.step_bias + value_head);
    float decays[block_tokens], betas[block_tokens];
    for (Index token = 0; token < block.size(); ++token) {
      const auto own = [&](int field) {
        return fields_[field].at(block.begin + token, head_)[member];
      };
      const float exponent = -rate * softplus(own(steps) + bias);
      decays[token] = exponent < -40 ? 0 : std::exp(exponent);  // subnormal products are slow
      betas[token] = 1 / (1 + std::exp(-own(strengths)));
    }
    float* const results = mixed_ + 2 * layer_.key_width + member * width;
    kernels_.delta_rule({mixed_, mixed_ + layer_.key_width, results, channels_, decays, betas,
                         block.size(), layer_.key_width, width, matrix});
    for (Index token = 0; token < block.size(); ++token) {
      float* target = out + ((block.begin + token) * layer_.value_heads + value_head) * width;
      std::copy_n(fields_[gates].at(block.begin + token, head_) + member * width, width, target);
      pass_.normalize(layer_.norm, results + token * channels_, width);
      kernels_.activate(silu, target, results + token * channels_, width);
    }
  }

  const Pass& pass_;
  const Kernels& kernels_;
  const DeltaNet& layer_;
  const Fields& fields_;
  const Index head_, channels_, history_;
  float *const filters_, *const window_, *const mixed_;
};

}  // namespace

void run_attention(const Pass& pass, const DeltaNet& layer, const LayerCache& cache, const float* x,
                   float* out) {
  const Processor& processor = pass.processor;
  const Range chunk = pass.chunk;
  std::vector<Floats> products;
  for (const Matrix& each : layer.inputs)
    products.push_back(pass.take(chunk.size() * each.layout.rows));
  const auto nth = [&](int index) {
    return Projection{layer.inputs[index], output(products[index].get())};
  };
  if (products.size() == 2) {
    project(processor, {nth(0), nth(1)}, input(x), chunk.size());
  } else {
    project(processor, {nth(0), nth(1), nth(2), nth(3)}, input(x), chunk.size());
  }

  const Fields fields = fields_in(layer, products);
  const Index width = layer.value_heads * layer.value_width, size = layer.head_state();
  const Index own_floats = HeadTask::scratch_floats(layer);
  const Floats mixed = pass.take(chunk.size() * width),
               scratch = pass.take(processor.pool.size() * own_floats);
  // By head first, so that each thread starts with an even share of a long sequence.
  const Index runs = std::ssize(pass.step.runs);
  processor.pool.for_each(layer.key_heads * runs, [&](Index task, int worker) {
    const auto [tokens, before, after] = pass.step.runs[task % runs];
    const Range own{std::max(tokens.begin, chunk.begin), std::min(tokens.end, chunk.end)};
    if (own.size() <= 0) return;
    const Index head = task / runs;
    const auto state = [&](Index slot) {
      return cache.states + (slot * layer.key_heads + head) * size;
    };
    if (pass.step.positions[own.begin] == 0) {
      std::fill_n(state(after), size, 0.0f);
    } else if (own.begin == tokens.begin && before != after) {
      std::copy_n(state(before), size, state(after));
    }
    HeadTask(pass, layer, fields, head, &scratch[worker * own_floats])
        .run({own.begin - chunk.begin, own.end - chunk.begin}, state(after), mixed.get());
  });
  pass.keep(mixed.get(), width);
  project(processor, {{layer.output, output(out)}}, input(mixed.get()), pass.tokens());
}

}  // namespace moefuse
