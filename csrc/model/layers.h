// The parts of a decoder layer. backends/reference/decoder.py says what each one computes.
#pragma once

#include <optional>
#include <variant>

#include "attention/attention.h"
#include "model/moe.h"

namespace moefuse {

struct Rotary {
  Input frequencies;  // [pairs]
  Index pairs;
  float scale;
  bool is_interleaved;

  bool operator==(const Rotary&) const = default;
};

// What both kinds of attention over a KV cache have.
struct Cached {
  Heads heads;
  float scale;   // of the scores
  Index window;  // which of a step's `places` are those of its sliding window
  Index rotary;  // which of the decoder's `rotaries` it takes
};

struct GroupedQuery : Cached {
  Matrix query, key;
  std::optional<Matrix> value;  // or else the keys' product serves for both
  Matrix output;
  std::optional<Norm> query_norm, key_norm, value_norm;
  Input sinks;    // [heads] or null
  bool is_gated;  // each head's query is followed by the logits of its output's gate
};

// A row of its cache is the latent and then the rotary key. `heads` attend to those rows.
struct Latent : Cached {
  std::optional<Matrix> query_down;
  std::optional<Norm> query_norm;
  Matrix query, latent;
  Norm latent_norm;
  Matrix expansion;
  // The two halves of `expansion` with one matrix for each head, the first transposed.
  Matrix to_latent, to_values;
  Matrix output;
};

struct DeltaNet {
  Index key_heads, value_heads, key_width, value_width, taps;
  std::vector<Matrix> inputs;  // four, or two in which each key head has a run of columns
  Input convolution;           // [channels, taps]
  Input log_rates, step_bias;  // [value heads]
  Norm norm;
  Matrix output;

  Index group() const { return value_heads / key_heads; }
  Index head_channels() const { return 2 * key_width + group() * value_width; }
  // Of a key head: its last inputs, and then the matrix of each of its value heads. There is room
  // for each of those to have its own copy of the inputs, as on a GPU.
  Index head_state() const {
    return group() * ((taps - 1) * (2 * key_width + value_width) + key_width * value_width);
  }
};

// A gated feed-forward that every token runs.
struct Dense {
  Activation activation;
  Matrix gate, up, down;
  Input output_gate;  // [hidden] or null: the result is scaled by the sigmoid of its product with x
  std::optional<Norm> output_norm;
};

// What routed experts have of their own where they run beside a dense MLP.
struct Branch {
  Norm router_norm;
  float logit_scale;
  Input expert_scales;
  Norm input_norm, output_norm;
};

struct Sparse {
  Input router_weight;  // [experts, hidden]
  Input router_bias;    // on the logits, or null
  Router router;
  Bank bank;
  std::optional<Branch> branch;
};

using Attention = std::variant<GroupedQuery, Latent, DeltaNet>;

struct DecoderLayer {
  Norm attention_norm;
  Attention attention;
  Norm feed_forward_norm;
  std::optional<Sparse> sparse;
  std::optional<Dense> dense;
  std::optional<Norm> attention_output_norm, feed_forward_output_norm;
  Input output_scale;  // [1] or null, on the whole residual stream
};

}  // namespace moefuse
