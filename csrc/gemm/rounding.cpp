#include "gemm/rounding.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <span>

namespace moefuse {
namespace {

// Negates a group whose largest magnitude is positive, and says whether it did.
bool turn_downwards(std::span<float> group) {
  // As integers, the bits of floats of one sign order as their magnitudes do.
  std::int32_t high = 0;
  std::uint32_t low = 0x80000000;
  for (const float value : group) {
    high = std::max(high, std::bit_cast<std::int32_t>(value));
    low = std::max(low, std::bit_cast<std::uint32_t>(value));
  }
  if (static_cast<std::uint32_t>(high) <= (low & 0x7FFFFFFF)) return false;
  for (float& value : group) value = -value;
  return true;
}

}  // namespace

void round_weights(const Processor& processor, const Rounding& rule, Input weights, Index rows,
                   Index columns, Index group_size, Rounded out) {
  const Index groups = divide_up(columns, group_size);
  const auto scratch = processor.scratch.take<float>(processor.pool.size() * columns);
  const bool has_signed_scales = !rule.has_zeros && rule.top_code == 15;  // see formats/quantize.py
  std::atomic<bool> all_finite = true;
  processor.pool.for_each(rows, [&](Index row, int worker) {
    float* values = &scratch[worker * columns];
    processor.kernels.widen((weights + row * columns).data, weights.type, columns, values);
    for (Index first = 0, group = row * groups; first < columns; first += group_size, ++group) {
      const Index count = std::min(group_size, columns - first);
      const bool is_negated =
          has_signed_scales && turn_downwards({values + first, values + first + count});
      RoundedGroup rounded = processor.kernels.round_group(rule, values + first, count,
                                                           out.codes + row * columns + first);
      if (is_negated) rounded.scale |= 0x8000;
      if (!rounded.is_finite) all_finite = false;
      std::memcpy(out.scales + group * sizeof rounded.scale, &rounded.scale, sizeof rounded.scale);
      if (out.zeros) out.zeros[group] = rounded.zero;
    }
  });
  require(all_finite, "a weight that holds NaN or infinity cannot be quantized");
}

}  // namespace moefuse
