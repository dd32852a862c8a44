// Intel's AMX, beside AVX-512. The tile instructions are written as assembly because GCC's
// intrinsics do not say that they read memory.
#include "simd/amx_gemm.h"

namespace moefuse::avx512_vnni {
namespace {

struct Amx {
  MOEFUSE_INLINE static void configure(const void* config) {
    asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
  }

  MOEFUSE_INLINE static void release() { asm volatile("tilerelease"); }

  template <int tmm>
  MOEFUSE_INLINE static void load(const void* rows, Index stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(tmm) : "memory");
  }

  template <int tmm>
  MOEFUSE_INLINE static void store(void* rows, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(rows), "r"(stride), "i"(tmm) : "memory");
  }

  template <int tmm>
  MOEFUSE_INLINE static void clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(tmm));
  }

  // c += a @ b, in signed bytes. A row of `b` has four consecutive terms for each column of `c`.
  template <int c, int a, int b>
  MOEFUSE_INLINE static void multiply() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(c), "i"(a), "i"(b));
  }
};

}  // namespace

void gemm_with_amx(const GemmTile& product) { amx_gemm<Amx>(product); }

}  // namespace moefuse::avx512_vnni
