// A whole decoder's forward pass, from embeddings to logits, in float32.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "attention/attention.h"
#include "model/moe.h"

namespace moefuse {

// A gated feed-forward that every token runs.
struct Dense {
  Matrix gate, up, down;
  Input output_gate;  // [hidden] or null: the result is scaled by the sigmoid of its product with x
};

struct Sparse {
  Input router_weight;  // [experts, hidden]
  Router router;
  Bank bank;
};

struct DecoderLayer {
  Input attention_norm;
  Matrix query, key, value, output;
  Input query_norm, key_norm;  // [head width] or null
  Input feed_forward_norm;
  std::optional<Sparse> sparse;
  std::optional<Dense> dense;
  Index window;  // which of a step's `places` are those of its sliding window
};

struct DecoderRule {
  Index hidden;
  Heads heads;
  Activation activation;  // of dense feed-forwards
  float norm_epsilon, attention_scale, rotary_scale;
  float embedding_scale, residual_scale, logit_divisor;
};

struct Decoder {
  DecoderRule rule;
  std::vector<DecoderLayer> layers;
  Input frequencies;  // [head width / 2], of the rotary embedding
  Input final_norm;
  Matrix head;
};

struct LayerCache {
  CacheView keys, values;
};

// Where tokens stand in the caches of the layers that have one sliding window. A token sees only
// slots that earlier steps, earlier tokens or the token itself have written.
struct Places {
  std::vector<Index> written_slots, slots;
  std::vector<Range> spans;  // of `slots`, which each token attends to
};

// Tokens of any number of sequences.
struct Step {
  Input embeddings;  // [tokens, hidden]
  std::vector<Index> positions;
  std::vector<Places> places;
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
