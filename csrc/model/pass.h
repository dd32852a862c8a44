// One chunk of a step on its way through the layers, as each part of a layer sees it.
#pragma once

#include <algorithm>
#include <span>

#include "model/decoder.h"

namespace moefuse {

using Floats = Scratch::Buffer<float>;

struct Pass {
  const Processor& processor;
  const Decoder& decoder;
  const Step& step;
  const Range chunk;
  // The rising rows whose results are wanted. In the last layer the others only fill the cache.
  std::vector<Index> wanted;
  std::vector<Floats> angles;  // for each rotary embedding: each token's cosines, then its sines

  Index tokens() const { return std::ssize(wanted); }
  Floats take(Index count) const { return processor.scratch.take<float>(count); }

  // Moves the wanted rows to the front.
  void keep(float* rows, Index width) const {
    for (Index target = 0; target < tokens(); ++target) {
      if (wanted[target] == target) continue;
      std::copy_n(rows + wanted[target] * width, width, rows + target * width);
    }
  }

  std::vector<Range> wanted_spans(const Cached& layer) const {
    std::vector<Range> spans;
    spans.reserve(tokens());
    for (const Index row : wanted)
      spans.push_back(step.places[layer.window].spans[chunk.begin + row]);
    return spans;
  }

  Index written_slot(const Cached& layer, Index row) const {
    return step.places[layer.window].written_slots[chunk.begin + row];
  }

  void rotate(const Cached& layer, Index row, float* columns) const {
    const Rotary& rotary = decoder.rotaries[layer.rotary];
    processor.kernels.rotate(&angles[layer.rotary][row * 2 * rotary.pairs], rotary.pairs,
                             rotary.is_interleaved, columns);
  }

  void normalize(const std::optional<Norm>& norm, float* values, Index count) const {
    if (norm) processor.kernels.normalize(values, *norm, count, values);
  }

  float scalar(Input value) const {
    float widened;
    processor.kernels.widen(value.data, value.type, 1, &widened);
    return widened;
  }
};

inline void scale_row(const float* source, float factor, Index width, float* target) {
  for (Index column = 0; column < width; ++column) target[column] = source[column] * factor;
}

// Each takes the normalized rows `x` of the whole chunk, and writes the wanted rows' updates.
void run_attention(const Pass&, const GroupedQuery&, const LayerCache&, const float* x, float* out);
void run_attention(const Pass&, const Latent&, const LayerCache&, const float* x, float* out);
void run_attention(const Pass&, const DeltaNet&, const LayerCache&, const float* x, float* out);

// Of the wanted rows. `x` is `residual` after the layer's norm.
void run_feed_forward(const Pass& pass, const DecoderLayer& layer, const float* residual,
                      const float* x, float* out);

}  // namespace moefuse
