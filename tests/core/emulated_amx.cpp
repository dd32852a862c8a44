// The AMX kernel on any CPU, over plain loops that do what Intel's manual says of each instruction.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "simd/amx_gemm.h"

namespace moefuse::portable {
namespace {

struct State {
  Byte config[64];
  std::int8_t data[8][16][64];

  int rows(int tmm) const { return config[48 + tmm]; }
  int row_bytes(int tmm) const { return config[16 + 2 * tmm] + 256 * config[17 + 2 * tmm]; }
};
thread_local State state;

void fault_unless(bool condition, const char* instruction) {
  if (condition) return;
  std::fprintf(stderr, "%s would fault\n", instruction);
  std::abort();
}

void ldtilecfg(const void* config) {
  state = {};
  std::memcpy(state.config, config, sizeof state.config);
  for (int byte = 0; byte < 16; ++byte) fault_unless(state.config[byte] == !byte, "ldtilecfg");
  for (int tmm = 0; tmm < 16; ++tmm) {
    const int rows = state.rows(tmm), bytes = state.row_bytes(tmm);
    fault_unless(rows <= (tmm < 8 ? 16 : 0) && bytes <= 64 && !rows == !bytes, "ldtilecfg");
  }
}

[[gnu::noinline]] void tileloadd(int tmm, const Byte* rows, Index stride) {
  fault_unless(state.rows(tmm) && state.row_bytes(tmm) % 4 == 0, "tileloadd");
  for (int row = 0; row < state.rows(tmm); ++row) {
    std::memcpy(state.data[tmm][row], rows + row * stride, state.row_bytes(tmm));
  }
}

[[gnu::noinline]] void tilestored(int tmm, Byte* rows, Index stride) {
  fault_unless(state.rows(tmm) && state.row_bytes(tmm) % 4 == 0, "tilestored");
  for (int row = 0; row < state.rows(tmm); ++row) {
    std::memcpy(rows + row * stride, state.data[tmm][row], state.row_bytes(tmm));
  }
}

[[gnu::noinline]] void tilezero(int tmm) {
  fault_unless(state.rows(tmm), "tilezero");
  std::memset(state.data[tmm], 0, sizeof state.data[tmm]);
}

[[gnu::noinline]] void tdpbssd(int c, int a, int b) {
  fault_unless(c != a && a != b && b != c && state.rows(c) && state.rows(c) == state.rows(a) &&
                   state.row_bytes(a) == 4 * state.rows(b) &&
                   state.row_bytes(c) == state.row_bytes(b),
               "tdpbssd");
  const auto &left = state.data[a], &right = state.data[b];
  const int depth = state.row_bytes(a), width = state.row_bytes(c) / 4;
  for (int m = 0; m < state.rows(c); ++m) {
    for (int n = 0; n < width; ++n) {
      std::int32_t sum;
      std::memcpy(&sum, &state.data[c][m][4 * n], sizeof sum);
      for (int k = 0; k < depth; ++k) sum += left[m][k] * right[k / 4][4 * n + k % 4];
      std::memcpy(&state.data[c][m][4 * n], &sum, sizeof sum);
    }
  }
}

struct EmulatedAmx {
  static void configure(const void* config) { ldtilecfg(config); }
  static void release() { state = {}; }

  template <int tmm>
  static void load(const void* rows, Index stride) {
    tileloadd(tmm, static_cast<const Byte*>(rows), stride);
  }

  template <int tmm>
  static void store(void* rows, Index stride) {
    tilestored(tmm, static_cast<Byte*>(rows), stride);
  }

  template <int tmm>
  static void clear() {
    tilezero(tmm);
  }

  template <int c, int a, int b>
  static void multiply() {
    tdpbssd(c, a, b);
  }
};

}  // namespace

void gemm_with_emulated_amx(const GemmTile& product) { amx_gemm<EmulatedAmx>(product); }

}  // namespace moefuse::portable
