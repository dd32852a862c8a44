// Compiled once for each instruction set, with that set's flags.
#include "simd/activate.h"
#include "simd/attend_prompt.h"
#include "simd/attend_token.h"
#include "simd/convert.h"
#include "simd/delta_rule.h"
#include "simd/gemm.h"
#include "simd/quantize.h"
#include "simd/read.h"
#include "simd/round_group.h"
#include "simd/rows.h"

namespace moefuse::MOEFUSE_ISA {

extern constexpr Kernels kernels{
    widen,  narrow,   quantize,     activate,      gemm,     normalize,  gate,        add_scaled,
    rotate, dot_rows, attend_token, attend_prompt, convolve, delta_rule, round_group, sum_words};

}  // namespace moefuse::MOEFUSE_ISA
