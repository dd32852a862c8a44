// Compiled once for each instruction set, with that set's flags.
#include "simd/activate.h"
#include "simd/convert.h"
#include "simd/multiply.h"

namespace moefuse::MOEFUSE_ISA {

extern constexpr Kernels kernels{widen, narrow, quantize, activate, multiply};

}  // namespace moefuse::MOEFUSE_ISA
