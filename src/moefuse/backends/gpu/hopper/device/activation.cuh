// What joins an expert's two products; see spec.Activation.
#pragma once

#include "numbers.cuh"

enum class Kind { silu, gelu, gelu_tanh, relu2, gpt_oss };

inline float sigmoid(float value) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * -1.4426950408889634f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}

// `Rule` has KIND, GATED, LIMITED, LIMIT and ALPHA. Comparisons, unlike fminf, let NaN through.
template <class Rule>
inline float activate(float gate, float up) {
  if constexpr (Rule::LIMITED) {
    gate = gate > Rule::LIMIT ? Rule::LIMIT : gate;
    up = fabsf(up) > Rule::LIMIT ? copysignf(Rule::LIMIT, up) : up;
  }
  if constexpr (Rule::KIND == Kind::relu2) {
    gate = gate < 0 ? 0 : gate * gate;
  } else if constexpr (Rule::KIND == Kind::gelu) {
    gate *= 0.5f + 0.5f * erff(gate * 0.7071067811865476f);
  } else if constexpr (Rule::KIND == Kind::gelu_tanh) {  // (1 + tanh(u)) / 2 is sigmoid(2 u)
    gate *= sigmoid(1.5957691216057308f * (gate + 0.044715f * gate * gate * gate));
  } else {
    gate *= sigmoid(Rule::ALPHA * gate);
  }
  if constexpr (!Rule::GATED) return gate;
  return gate * (Rule::KIND == Kind::gpt_oss ? up + 1 : up);
}
