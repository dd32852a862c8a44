// The two 16-bit float types. Arithmetic works on pairs: two values in one word, the first low.
#pragma once

#include "ptx.cuh"

struct Absent {};  // in place of the type of an optional tensor

struct BFloat16 {
  uint16 bits;

  static float2 widen(uint32 pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
  static uint32 pair(float first, float second) {
    uint32 result;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(first), "f"(second));
    return result;
  }
  static uint32 multiply(uint32 a, uint32 b) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static uint32 multiply_add(uint32 a, uint32 b, uint32 c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
  // sums [16, 8] += a [16, 16] times b [16, 8], across a warp.
  static void mma(float* sums, const uint32 (&a)[4], const uint32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
};

struct Float16 {
  uint16 bits;

  static float2 widen(uint32 pair) {
    float2 result;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2;"
        "cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(result.x), "=f"(result.y)
        : "r"(pair));
    return result;
  }
  static uint32 pair(float first, float second) {
    uint32 result;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(first), "f"(second));
    return result;
  }
  static uint32 multiply(uint32 a, uint32 b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
  static uint32 multiply_add(uint32 a, uint32 b, uint32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  }
  static void mma(float* sums, const uint32 (&a)[4], const uint32* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
};

// For a slot's result, which has yet to meet its routing weight and so may pass 65504 while the
// layer's result fits. Below 2^14 it is a float16. The two octaves above stand for sixteen, up to
// 2^30, with bfloat16's precision. Such values are rare, so both conversions branch around them.
struct StretchedFloat16 : Float16 {
  static constexpr uint32 KNEE_BITS = 0x46800000, KNEE_PAIR = 0x74007400, SIGNS = 0x80008000;

  // Before `pair`. Each value becomes the smaller of itself and the flatter line through the knee.
  template <int COUNT>
  static void squeeze(float (&values)[COUNT]) {
    float largest = 0;
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
    if (largest <= __uint_as_float(KNEE_BITS)) return;
#pragma unroll
    for (float& value : values) {
      const uint32 squeezed = (__float_as_uint(value) & 0x7fffffff) / 8 + KNEE_BITS / 8 * 7;
      asm volatile("min.NaN.xorsign.abs.f32 %0, %0, %1;"
                   : "+f"(value)
                   : "f"(__uint_as_float(squeezed)));
    }
  }

  // After `widen`, if these pairs need it.
  static bool needs_stretching(const uint32 (&pairs)[4]) {
    uint32 carries = 0;
#pragma unroll
    for (const uint32 pair : pairs) carries |= (pair & ~SIGNS) + (SIGNS - KNEE_PAIR);
    return carries & SIGNS;
  }
  static float stretch(float value) {
    const uint32 steps = __float_as_uint(fabsf(value)) - KNEE_BITS;
    const bool is_beyond = steps < 0x7f800000 - KNEE_BITS;  // and finite
    return is_beyond ? copysignf(__uint_as_float(KNEE_BITS + 8 * steps), value) : value;
  }
};

inline void add_multiple(float4& sum, const float4& values, float factor) {
  sum.x += values.x * factor, sum.y += values.y * factor;
  sum.z += values.z * factor, sum.w += values.w * factor;
}

inline float to_float(float value) { return value; }
inline float to_float(BFloat16 value) { return BFloat16::widen(value.bits).x; }
inline float to_float(Float16 value) { return Float16::widen(value.bits).x; }

template <class Type>
inline float load_float(const void* values, int64 index) {
  return to_float(static_cast<const Type*>(values)[index]);
}

// Two neighbours in shared memory.
template <class Type>
inline float2 load_pair(Shared at) {
  if constexpr (same_type<Type, float>) {
    const uint2 words = load_two_words(at);
    return {__uint_as_float(words.x), __uint_as_float(words.y)};
  } else {
    return Type::widen(load_word(at));
  }
}

template <class Type>
inline void store_float(void* values, int index, float value) {
  if constexpr (same_type<Type, float>) {
    static_cast<float*>(values)[index] = value;
  } else {
    static_cast<uint16*>(values)[index] = Type::pair(value, 0);
  }
}
