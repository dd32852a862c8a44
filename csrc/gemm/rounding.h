// Quantizing float weights.
#pragma once

#include "processor.h"

namespace moefuse {

// Row-major, with a byte for each code and 16 bits for each scale. `zeros` is null without them.
struct Rounded {
  Byte *codes, *scales, *zeros;
};

// Throws std::invalid_argument if a value is not finite.
void round_weights(const Processor& processor, const Rounding& rule, Input weights, Index rows,
                   Index columns, Index group_size, Rounded out);

}  // namespace moefuse
