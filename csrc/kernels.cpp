#include "kernels.h"

#include <string>

#if defined(MOEFUSE_HAS_NEON_DOT) && defined(__linux__)
#include <sys/auxv.h>
#endif
#ifdef MOEFUSE_HAS_AMX
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace moefuse {

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512_vnni {
extern const Kernels kernels;
void gemm_with_amx(const GemmTile& product);
}  // namespace avx512_vnni
namespace neon_dot {
extern const Kernels kernels;
}

namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;  // null if this build lacks them
  bool (*runs_here)();
};

bool always() { return true; }

#ifdef MOEFUSE_HAS_AVX2
// Every CPU with AVX2 has F16C, which some compilers cannot ask about.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
constexpr InstructionSet with_avx2{"avx2", &avx2::kernels, has_avx2};
#else
constexpr InstructionSet with_avx2{"avx2", nullptr, nullptr};
#endif

#ifdef MOEFUSE_HAS_AVX512_VNNI
bool has_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}
constexpr InstructionSet with_avx512{"avx512-vnni", &avx512_vnni::kernels, has_avx512};
#else
constexpr InstructionSet with_avx512{"avx512-vnni", nullptr, nullptr};
#endif

#ifdef MOEFUSE_HAS_AMX
bool lists_amx() {
  constexpr unsigned tile_and_int8 = 3u << 24;
  unsigned a, b, c, d;
  return has_avx512() && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
         (d & tile_and_int8) == tile_and_int8;
}

// Linux saves the tile registers only for a process that has asked. That covers all its threads.
bool has_amx() {
  constexpr int request_permission = 0x1023, tile_data = 18;
  static const bool is_granted =
      lists_amx() && syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
  return is_granted;
}

// Filled in here, since no code that was compiled for AVX-512 may run while the module loads.
const Kernels amx_kernels = [] {
  Kernels kernels = avx512_vnni::kernels;
  kernels.gemm = avx512_vnni::gemm_with_amx;
  kernels.has_amx = true;
  return kernels;
}();
constexpr InstructionSet with_amx{"amx", &amx_kernels, has_amx};
#else
bool lists_amx() { return false; }
constexpr InstructionSet with_amx{"amx", nullptr, lists_amx};
#endif

#if defined(MOEFUSE_HAS_NEON_DOT) && defined(__linux__)
bool has_neon_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
constexpr InstructionSet with_neon_dot{"neon-dot", &neon_dot::kernels, has_neon_dot};
#elif defined(MOEFUSE_HAS_NEON_DOT) && defined(__APPLE__)
constexpr InstructionSet with_neon_dot{"neon-dot", &neon_dot::kernels, always};
#else
constexpr InstructionSet with_neon_dot{"neon-dot", nullptr, nullptr};
#endif

constexpr InstructionSet fastest_first[] = {
    with_amx, with_avx512, with_avx2, with_neon_dot, {"portable", &portable::kernels, always}};

}  // namespace

bool is_amx_withheld() { return lists_amx() && !with_amx.runs_here(); }

const Kernels& kernels_named(std::string_view name) {
  std::string reason = "there is no such instruction set";
  for (const InstructionSet& set : fastest_first) {
    if (name != set.name) continue;
    if (set.kernels && set.runs_here()) return *set.kernels;
    reason = set.kernels ? "this CPU lacks those instructions" : "this build is for another CPU";
    if (name == with_amx.name && is_amx_withheld()) reason = "the operating system refuses it";
  }
  throw std::invalid_argument("cannot run the '" + std::string(name) + "' backend: " + reason +
                              "; use '" + fastest_kernels() + "'");
}

const char* fastest_kernels() {
  const InstructionSet* set = fastest_first;
  while (!set->kernels || !set->runs_here()) ++set;
  return set->name;
}

}  // namespace moefuse
