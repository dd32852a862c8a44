// An MoE layer in one call.
#pragma once

#include "gemm/gemm.h"
#include "model/routing.h"

namespace moefuse {

// `route`, then `experts`.
void moe(const Processor& processor, const Bank& bank, const Router& router, Input logits, Input x,
         Index tokens, Output out);

}  // namespace moefuse
