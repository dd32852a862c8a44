// What joins an expert's two products. Each comparison is written so that NaN passes through.
#pragma once

#include "simd/convert.h"

namespace moefuse::MOEFUSE_ISA {

MOEFUSE_INLINE Floats at_most(Floats x, float limit) { return x > limit ? splat(limit) : x; }
MOEFUSE_INLINE Floats at_least(Floats x, float limit) { return x < limit ? splat(limit) : x; }

template <int count>
MOEFUSE_INLINE Floats polynomial(Floats x, const float (&highest_first)[count]) {
  Floats sum = splat(highest_first[0]);
  for (int term = 1; term < count; ++term) sum = multiply_add(sum, x, splat(highest_first[term]));
  return sum;
}

// 2^n * e^r, with |r| <= ln(2) / 2. Saturates to 0 below -88 and to infinity above 88.4.
MOEFUSE_INLINE Floats exponential(Floats x) {
  constexpr float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  constexpr float log2_e = 1.44269504f, ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
  x = at_least(at_most(x, 89), -88);
  const Floats shifted = multiply_add(x, splat(log2_e), splat(rounding_shift));
  const Floats n = shifted - rounding_shift;
  const Floats r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
  return polynomial(r, taylor) * as<Floats>((as<Words>(shifted) + 127) << 23);
}

MOEFUSE_INLINE Floats times_sigmoid(Floats x, Floats argument) {
  return x / (1 + exponential(-argument));
}

// erfc by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
MOEFUSE_INLINE Floats gelu(Floats x) {
  constexpr float terms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                             0.254829592f};
  const Floats z = (x < 0 ? -x : x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
  const Floats tail = 0.5f * t * polynomial(t, terms) * exponential(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

MOEFUSE_INLINE Floats nonlinearity(const Activation& activation, Floats x) {
  switch (activation.kind) {
    case Activation::Kind::gelu:
      return gelu(x);
    case Activation::Kind::gelu_tanh:  // (1 + tanh(y)) / 2 is sigmoid(2y)
      return times_sigmoid(x, 1.595769122f * (x + 0.044715f * x * x * x));
    case Activation::Kind::relu2:
      return at_least(x, 0) * at_least(x, 0);
    case Activation::Kind::silu:
    case Activation::Kind::gpt_oss:
      break;
  }
  return times_sigmoid(x, activation.alpha * x);
}

inline void activate(const Activation& activation, float* gate, const float* up, Index count) {
  const float limit = activation.limit;
  const float up_offset = activation.kind == Activation::Kind::gpt_oss ? 1 : 0;
  for (Index first = 0; first < count; first += lanes) {
    Floats result = nonlinearity(activation, at_most(load<Floats>(gate + first), limit));
    if (up) result *= at_least(at_most(load<Floats>(up + first), limit), -limit) + up_offset;
    store(gate + first, result);
  }
}

}  // namespace moefuse::MOEFUSE_ISA
