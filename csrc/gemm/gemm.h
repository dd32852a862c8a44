// GEMMs with packed weights: dense, and grouped by expert.
#pragma once

#include <initializer_list>

#include "processor.h"

namespace moefuse {

// A stack of packed matrices. A dense layer is a stack of one.
struct Matrix {
  Layout layout;
  const Byte* data;
  Index experts;
  Input bias;             // [experts, parts, rows], or null
  bool int8_activations;  // only with integer or FP4 elements
  // [experts, columns] or null: stored column j meets input `order[j]`.
  const std::int32_t* order = nullptr;

  const std::int32_t* order_of(Index expert) const {
    return order ? order + expert * layout.columns : nullptr;
  }
};

// `gate_up` is [I, H] in one or two parts and `down` is [H, I], with equally many experts. Only
// `gate_up` may have an order.
struct Bank {
  Matrix gate_up, down;
  Activation activation;
  Indices expert_map;  // each routed expert's position in the bank, or null
};

// Each token's experts, [tokens, top_k]. An id that names no expert of the bank adds nothing.
struct Choices {
  Input weights;  // null for all ones
  Indices ids;
  Index top_k;
};

// out = (x @ weight.T + bias) / divisor
struct Projection {
  const Matrix& weight;
  Output out;
  float divisor = 1;
};

// Up to four projections of one input, whose tasks are shared out together.
void project(const Processor& processor, std::initializer_list<Projection> projections, Input x,
             Index tokens);

// Each token times the one-part matrix that its id names, plus the bias; zeros if it names none.
void project_each(const Processor& processor, const Matrix& weight, Indices ids, Input x,
                  Index tokens, Output out);

// Each token's weighted sum of its experts, added in the order of their positions in the bank.
void experts(const Processor& processor, const Bank& bank, const Choices& choices, Input x,
             Index tokens, Output out);

}  // namespace moefuse
