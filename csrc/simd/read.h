// The plainest fast read of memory, against which the benchmarks measure the other kernels.
#pragma once

#include MOEFUSE_ISA_HEADER

namespace moefuse::MOEFUSE_ISA {

inline std::uint32_t sum_words(const Byte* data, Index stream_bytes) {
  Words sums[read_streams] = {};
  for (Index offset = 0; offset < stream_bytes; offset += sizeof(Words)) {
    unrolled<read_streams>(
        [&](int stream) { sums[stream] += load<Words>(data + stream * stream_bytes + offset); });
  }
  std::uint32_t total = 0;
  unrolled<read_streams * lanes>([&](int each) { total += sums[each / lanes][each % lanes]; });
  return total;
}

}  // namespace moefuse::MOEFUSE_ISA
