// The plain values that every part of the core shares.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace moefuse {

using Index = std::int64_t;
using Byte = std::uint8_t;

constexpr int cache_line = 64;

// int6 is how int8 is stored when it is symmetric and uses only its middle 64 codes.
// fp8 is E4M3, fp4 is E2M1, and e8m0, a bare exponent, is only ever a scale.
enum class Element { int4, int8, float16, bfloat16, float32, int6, fp8, fp4, e8m0 };

constexpr bool is_integer(Element element) {
  return element == Element::int4 || element == Element::int6 || element == Element::int8;
}

constexpr bool takes_int8_activations(Element element) {
  return is_integer(element) || element == Element::fp4;
}

constexpr bool is_plain_float(Element element) {
  return element == Element::float16 || element == Element::bfloat16 || element == Element::float32;
}

constexpr int bits_of(Element element) {
  if (is_plain_float(element)) return element == Element::float32 ? 32 : 16;
  if (element == Element::int4 || element == Element::fp4) return 4;
  return element == Element::int6 ? 6 : 8;
}

constexpr Index divide_up(Index value, Index divisor) { return (value + divisor - 1) / divisor; }

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  // One of `count` chunks that are as equal as can be.
  Range chunk(Index index, Index count) const {
    return {begin + size() * index / count, begin + size() * (index + 1) / count};
  }
};

template <class Body>
void for_each_chunk(Range range, Index longest, const Body& body) {
  // Usually there is one chunk, and then no need for three divisions.
  if (0 < range.size() && range.size() <= longest) return body(range);
  const Index count = divide_up(range.size(), longest);
  for (Index index = 0; index < count; ++index) body(range.chunk(index, count));
}

// Contiguous floats of any of the three types.
template <class Pointee>
struct FloatArray {
  Pointee* data = nullptr;
  Element type = Element::float32;

  FloatArray operator+(Index count) const { return {data + count * (bits_of(type) / 8), type}; }
  bool operator==(const FloatArray&) const = default;
};
using Input = FloatArray<const Byte>;
using Output = FloatArray<Byte>;

inline Input input(const float* values) { return {reinterpret_cast<const Byte*>(values)}; }
inline Output output(float* values) { return {reinterpret_cast<Byte*>(values)}; }

// Contiguous int32 or int64 values.
struct Indices {
  const void* data = nullptr;
  Index size = 0;
  bool is_wide = false;

  Index operator[](Index position) const {
    return is_wide ? static_cast<const std::int64_t*>(data)[position]
                   : static_cast<const std::int32_t*>(data)[position];
  }
};

struct Activation {
  enum class Kind { silu, gelu, gelu_tanh, relu2, gpt_oss };

  Kind kind;
  float limit;  // infinity for none
  float alpha;
};

}  // namespace moefuse
