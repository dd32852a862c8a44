#include "model/moe.h"

#include <vector>

namespace moefuse {

void moe(const Processor& processor, const Bank& bank, const Router& router, Input logits, Input x,
         Index tokens, Output out) {
  constexpr Index chunk_tokens = 1024;  // bounds the memory for choices
  const Index width = bank.gate_up.layout.columns, top_k = router.rule.top_k;
  for_each_chunk({0, tokens}, chunk_tokens, [&](Range chunk) {
    std::vector<float> weights(chunk.size() * top_k);
    std::vector<std::int32_t> ids(weights.size());
    route(processor, router, logits + chunk.begin * router.experts, chunk.size(), weights.data(),
          ids.data());
    const Choices choices{input(weights.data()), {ids.data(), std::ssize(ids)}, top_k};
    experts(processor, bank, choices, x + chunk.begin * width, chunk.size(),
            out + chunk.begin * width);
  });
}

}  // namespace moefuse
