// A whole decoder's forward pass, from embeddings to logits, in float32.
#pragma once

#include <functional>
#include <vector>

#include "model/layers.h"

namespace moefuse {

struct Decoder {
  Index hidden;
  float embedding_scale, residual_scale, logit_divisor;
  float logit_softcap;  // or 0
  std::vector<Rotary> rotaries;
  std::vector<DecoderLayer> layers;
  Norm final_norm;
  Matrix head;
};

struct LayerCache {
  CacheView keys, values;
  float* states;  // [slots, floats] of a recurrent layer
};

// Where tokens stand in the caches of the layers that have one sliding window. A token sees only
// slots that earlier steps, earlier tokens or the token itself have written.
struct Places {
  std::vector<Index> written_slots, slots;
  std::vector<Range> spans;  // of `slots`, which each token attends to
};

// One sequence's tokens, and the slots of its recurrent state before and after them. At position 0
// the first is not read.
struct StateRun {
  Range tokens;
  Index before, after;
};

// Tokens of any number of sequences.
struct Step {
  Input embeddings;  // [tokens, hidden]
  std::vector<Index> positions;
  std::vector<Places> places;
  std::vector<StateRun> runs;            // which cover the tokens, if any layer is recurrent
  std::vector<Index> kept;               // the tokens whose logits are wanted, in rising order
  Output logits;                         // [kept, vocabulary]
  std::function<void()> between_layers;  // may throw, to abandon the step
  // [layers, tokens, hidden] or null, for the parity check, which keeps every token: each layer's
  // output goes to `seen`, and the next layer takes `forced` in its place.
  Input forced;
  Output seen;
};

void decode(const Processor& processor, const Decoder& decoder, const LayerCache* caches,
            const Step& step);

}  // namespace moefuse
