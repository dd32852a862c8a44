// What joins an expert's two products. Each comparison is written so that NaN passes through.
#pragma once

#include "simd/convert.h"

namespace moefuse::MOEFUSE_ISA {

MOEFUSE_INLINE Floats at_most(Floats x, float limit) { return smaller(splat(limit), x); }
MOEFUSE_INLINE Floats at_least(Floats x, float limit) { return larger(splat(limit), x); }

template <int count>
MOEFUSE_INLINE Floats polynomial(Floats x, const float (&highest_first)[count]) {
  Floats sum = splat(highest_first[0]);
  for (int term = 1; term < count; ++term) sum = multiply_add(sum, x, splat(highest_first[term]));
  return sum;
}

// In place: 2^n * e^r, with |r| <= ln(2) / 2. It gives 0 below -88 and infinity above 88.4.
// The vectors take each step together, since one's chain is too long to overlap with the next.
template <int count>
MOEFUSE_INLINE void exponentiate(Floats (&x)[count]) {
  constexpr float taylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  constexpr float log2_e = 1.44269504f, ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
  Floats shifted[count], r[count];
  float least = -88, most = 89;
  asm("" : "+m"(least), "+m"(most));  // with constants, GCC compares and blends
  unrolled<count>([&](int v) {
    x[v] = at_least(at_most(x[v], most), least);
    shifted[v] = multiply_add(x[v], splat(log2_e), splat(rounding_shift));
  });
  unrolled<count>([&](int v) {
    const Floats n = shifted[v] - rounding_shift;
    r[v] = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x[v]));
    x[v] = splat(taylor[0]);
  });
  unrolled<6>([&](int term) {
    unrolled<count>([&](int v) { x[v] = multiply_add(x[v], r[v], splat(taylor[term + 1])); });
  });
  unrolled<count>([&](int v) { x[v] *= as<Floats>((as<Words>(shifted[v]) + 127) << 23); });
}

MOEFUSE_INLINE Floats exponential(Floats x) {
  Floats one[] = {x};
  exponentiate(one);
  return one[0];
}

// erfc by Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
MOEFUSE_INLINE Floats gelu(Floats x) {
  constexpr float terms[] = {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f,
                             0.254829592f};
  const Floats z = (x < 0 ? -x : x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
  const Floats tail = 0.5f * t * polynomial(t, terms) * exponential(-z * z);
  return x * (x < 0 ? tail : 1 - tail);
}

template <int count>
MOEFUSE_INLINE void apply_nonlinearity(const Activation& activation, Floats (&x)[count]) {
  const auto times_sigmoid = [&](auto argument) {
    Floats powers[count];
    unrolled<count>([&](int v) { powers[v] = -argument(x[v]); });
    exponentiate(powers);
    unrolled<count>([&](int v) { x[v] /= 1 + powers[v]; });
  };
  switch (activation.kind) {
    case Activation::Kind::gelu:
      return unrolled<count>([&](int v) { x[v] = gelu(x[v]); });
    case Activation::Kind::gelu_tanh:  // (1 + tanh(y)) / 2 is sigmoid(2y)
      return times_sigmoid([](Floats x) { return 1.595769122f * (x + 0.044715f * x * x * x); });
    case Activation::Kind::relu2:
      return unrolled<count>([&](int v) { x[v] = at_least(x[v], 0) * at_least(x[v], 0); });
    case Activation::Kind::silu:
    case Activation::Kind::gpt_oss:
      return times_sigmoid([&](Floats x) { return activation.alpha * x; });
  }
}

// Runs of `vectors` vectors, and then single ones.
template <int vectors>
MOEFUSE_INLINE void activate_from(Index first, const Activation& activation, float* gate,
                                  const float* up, Index count) {
  const float limit = activation.limit;
  const float up_offset = activation.kind == Activation::Kind::gpt_oss ? 1 : 0;
  for (; first + vectors * lanes <= count; first += vectors * lanes) {
    Floats x[vectors];
    unrolled<vectors>(
        [&](int v) { x[v] = at_most(load<Floats>(gate + first + v * lanes), limit); });
    apply_nonlinearity(activation, x);
    unrolled<vectors>([&](int v) {
      const Index place = first + v * lanes;
      if (up) x[v] *= at_least(at_most(load<Floats>(up + place), limit), -limit) + up_offset;
      store(gate + place, x[v]);
    });
  }
  if constexpr (vectors > 1) activate_from<1>(first, activation, gate, up, count);
}

[[gnu::flatten]] inline void activate(const Activation& activation, float* gate, const float* up,
                                      Index count) {
  activate_from<lanes == 4 ? 4 : tile_rows / lanes>(0, activation, gate, up, count);
}

}  // namespace moefuse::MOEFUSE_ISA
