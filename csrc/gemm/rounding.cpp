#include "gemm/rounding.h"

#include <algorithm>
#include <atomic>
#include <cstring>

namespace moefuse {

void round_weights(const Processor& processor, const Rounding& rule, Input weights, Index rows,
                   Index columns, Index group_size, Rounded out) {
  const Index groups = divide_up(columns, group_size);
  const auto scratch = processor.scratch.take<float>(processor.pool.size() * columns);
  std::atomic<bool> all_finite = true;
  processor.pool.for_each(rows, [&](Index row, int worker) {
    float* values = &scratch[worker * columns];
    processor.kernels.widen((weights + row * columns).data, weights.type, columns, values);
    for (Index first = 0, group = row * groups; first < columns; first += group_size, ++group) {
      const RoundedGroup rounded =
          processor.kernels.round_group(rule, values + first, std::min(group_size, columns - first),
                                        out.codes + row * columns + first);
      if (!rounded.is_finite) all_finite = false;
      std::memcpy(out.scales + group * sizeof rounded.scale, &rounded.scale, sizeof rounded.scale);
      if (out.zeros) out.zeros[group] = rounded.zero;
    }
  });
  require(all_finite, "a weight that holds NaN or infinity cannot be quantized");
}

}  // namespace moefuse
