// The products with packed weights.
#pragma once

#include <initializer_list>

#include "processor.h"
#include "routing.h"

namespace moefuse {

// A stack of packed matrices. A dense layer is a stack of one.
struct Matrix {
  Layout layout;
  const Byte* data;
  Index experts;
  Input bias;             // [experts, parts, rows], or null
  bool int8_activations;  // only with integer elements
};

// `gate_up` is [I, H] in one or two parts and `down` is [H, I], with equally many experts.
struct Bank {
  Matrix gate_up, down;
  Activation activation;
  Indices expert_map;  // each routed expert's position in the bank, or null
};

// Each token's experts, [tokens, top_k]. An id that names no expert of the bank adds nothing.
struct Choices {
  Input weights;
  Indices ids;
  Index top_k;
};

// out = (x @ weight.T + bias) / divisor
struct Projection {
  const Matrix& weight;
  Output out;
  float divisor = 1;
};

// Up to three projections of one input, whose tasks are shared out together.
void project(const Processor& processor, std::initializer_list<Projection> projections, Input x,
             Index tokens);

// Each token's weighted sum of its experts, added in the order of their positions in the bank.
void experts(const Processor& processor, const Bank& bank, const Choices& choices, Input x,
             Index tokens, Output out);

// `route`, then `experts`.
void moe(const Processor& processor, const Bank& bank, const Router& router, Input logits, Input x,
         Index tokens, Output out);

}  // namespace moefuse
