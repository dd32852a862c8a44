// A layer's routed experts and its dense MLP.
#include <cmath>

#include "model/pass.h"

namespace moefuse {
namespace {

constexpr Index router_rows_per_task = 8, router_tokens_per_task = 32;

Floats router_logits(const Pass& pass, const Sparse& sparse, const float* x) {
  const Index experts = sparse.router.experts, hidden = pass.decoder.hidden;
  const float factor = sparse.branch ? sparse.branch->logit_scale : 1;
  Floats logits = pass.take(pass.tokens() * experts);
  const Index runs = divide_up(experts, router_rows_per_task);
  const Index spans = divide_up(pass.tokens(), router_tokens_per_task);
  pass.processor.pool.for_each(spans * runs, [&](Index task, int) {
    const Range rows = Range{0, experts}.chunk(task % runs, runs);
    const Range span = Range{0, pass.tokens()}.chunk(task / runs, spans);
    pass.processor.kernels.dot_rows(sparse.router_weight + rows.begin * hidden, rows.size(), hidden,
                                    x + span.begin * hidden, span.size(),
                                    &logits[span.begin * experts + rows.begin], experts);
    for (Index expert = rows.begin; expert < rows.end; ++expert) {
      const float bias = sparse.router_bias.data ? pass.scalar(sparse.router_bias + expert) : 0;
      for (Index token = span.begin; token < span.end; ++token) {
        float& logit = logits[token * experts + expert];
        logit = logit * factor + bias;
      }
    }
  });
  return logits;
}

void run_branch(const Pass& pass, const Sparse& sparse, const float* residual, float* out) {
  const Processor& processor = pass.processor;
  const Branch& branch = *sparse.branch;
  const Index tokens = pass.tokens(), hidden = pass.decoder.hidden;
  const Floats routed = pass.take(tokens * hidden), x = pass.take(tokens * hidden);
  processor.pool.for_each_token(tokens, [&](Index token) {
    const Index first = token * hidden;
    processor.kernels.normalize(residual + first, branch.router_norm, hidden, &routed[first]);
    processor.kernels.normalize(residual + first, branch.input_norm, hidden, &x[first]);
  });
  Router router = sparse.router;
  router.scales = branch.expert_scales;
  const Floats logits = router_logits(pass, sparse, routed.get());
  moe(processor, sparse.bank, router, input(logits.get()), input(x.get()), tokens, output(out));
  processor.pool.for_each_token(tokens, [&](Index token) {
    pass.normalize(branch.output_norm, out + token * hidden, hidden);
  });
}

void add_dense(const Pass& pass, const Dense& dense, const float* x, float* out) {
  const Processor& processor = pass.processor;
  const Index tokens = pass.tokens(), hidden = pass.decoder.hidden, width = dense.up.layout.rows;
  const Floats gate = pass.take(tokens * width), up = pass.take(tokens * width);
  const Floats result = pass.take(tokens * hidden);
  project(processor, {{dense.gate, output(gate.get())}, {dense.up, output(up.get())}}, input(x),
          tokens);
  processor.pool.for_each_token(tokens, [&](Index token) {
    processor.kernels.activate(dense.activation, &gate[token * width], &up[token * width], width);
  });
  project(processor, {{dense.down, output(result.get())}}, input(gate.get()), tokens);
  processor.pool.for_each_token(tokens, [&](Index token) {
    const Index first = token * hidden;
    float logit = INFINITY;
    if (dense.output_gate.data) {
      processor.kernels.dot_rows(dense.output_gate, 1, hidden, x + first, 1, &logit, 1);
    }
    pass.normalize(dense.output_norm, &result[first], hidden);
    processor.kernels.add_scaled(&result[first], 1 / (1 + std::exp(-logit)), hidden, out + first);
  });
}

}  // namespace

void run_feed_forward(const Pass& pass, const DecoderLayer& layer, const float* residual,
                      const float* x, float* out) {
  if (!layer.sparse) {
    std::fill_n(out, pass.tokens() * pass.decoder.hidden, 0.0f);
  } else if (const Sparse& sparse = *layer.sparse; sparse.branch) {
    run_branch(pass, sparse, residual, out);
  } else {
    const Floats logits = router_logits(pass, sparse, x);
    moe(pass.processor, sparse.bank, sparse.router, input(logits.get()), input(x), pass.tokens(),
        output(out));
  }
  if (layer.dense) add_dense(pass, *layer.dense, x, out);
}

}  // namespace moefuse
