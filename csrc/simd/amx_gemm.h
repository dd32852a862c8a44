// The GEMM microkernel for many tokens of int8 activations on AMX, whose tile registers are called
// `tmm` here. `Amx` is its instructions, or an emulation of them.
//
// One instruction multiplies a block of 16 tokens by a panel, whose lines already have the form
// that it takes. Its sums are exact, and vector code scales them just as simd/gemm.h does, so both
// give the same bits. That epilogue takes longer than the products. It runs one M tile behind
// them, so that neither waits for the other's loads and stores.
#pragma once

#include "simd/gemm.h"

namespace moefuse::MOEFUSE_ISA {

constexpr int tmm_rows = 16, tmm_row_bytes = 64;
constexpr int panel_vectors = panel_rows / lanes;

// Registers are not renamed, so the sums take turns in three. Each panel's weights have their own.
constexpr int sum_tmms = 3, token_tmm = 3, first_weight_tmm = 4;

struct alignas(64) TmmConfig {
  Byte palette = 1, reserved[15] = {};
  std::uint16_t row_bytes[16] = {};
  Byte rows[16] = {};

  MOEFUSE_INLINE explicit TmmConfig(int block_columns) {
    for (int tmm = 0; tmm < first_weight_tmm + tile_panels; ++tmm) {
      rows[tmm] = tmm >= first_weight_tmm ? block_columns / 4 : tmm_rows;
      row_bytes[tmm] = tmm == token_tmm ? block_columns : tmm_row_bytes;
    }
  }
};

// One tmm's worth for each panel.
template <class Vector>
struct alignas(64) PanelTmms {
  Vector rows[tile_panels][tmm_rows][panel_vectors];

  MOEFUSE_INLINE Vector& at(int row, int vector) {
    return rows[panel_of(vector)][row][vector % panel_vectors];
  }
};

// Calls `body.operator()<panel>()`, since an instruction names its tmm by a constant.
template <int panel = 0, class Body>
MOEFUSE_INLINE void for_each_panel(const Body& body) {
  body.template operator()<panel>();
  if constexpr (panel + 1 < tile_panels) for_each_panel<panel + 1>(body);
}

// Codes become signed bytes. Less its zero point, a code of under 8 bits still fits one.
template <class Dequantizer>
struct AmxDequantizer {
  static constexpr bool applies_zeros = Dequantizer::bits < 8;
  static constexpr int centre = applies_zeros ? 0 : 128;

  [[gnu::noinline, gnu::flatten]] static void block(const Layout& layout, const Stretch& here,
                                                    int columns, Group& group,
                                                    PanelTmms<Words>& weights) {
    constexpr int step_bytes = step_columns * panel_rows * Dequantizer::bits / 8;
    const Index code_bytes = columns * layout.column_bytes, stream_bytes = here.stream_bytes;
    if (here.bytes > code_bytes) read_group<AmxDequantizer, Dequantizer>(layout, here.begin, group);
    UnsignedBytes zeros[tile_vectors];
    unrolled<tile_vectors>([&](int v) {
      const Ints zero =
          applies_zeros ? __builtin_convertvector(group.zeros[v], Ints) : splat(centre);
      zeros[v] = as<UnsignedBytes>(as<Words>(zero) * 0x01010101);
    });
    const Byte* codes = here.begin + here.bytes - code_bytes;
    for (int step = 0; step < columns / step_columns; ++step, codes += step_bytes) {
      unrolled<tile_vectors>([&](int v) {
        Words quads[4];  // all read before any is stored, or each would load its lines again
        unrolled<4>([&](int quad) {
          quads[quad] = Dequantizer::quad(codes + panel_of(v) * stream_bytes, row_of(v), quad);
        });
        unrolled<4>([&](int quad) {
          weights.at(4 * step + quad, v) = as<Words>(as<UnsignedBytes>(quads[quad]) - zeros[v]);
        });
      });
    }
  }
};
using DequantizeBlock = void (*)(const Layout&, const Stretch&, int, Group&, PanelTmms<Words>&);

// One block of up to 16 tokens, gathered, since a tmm's rows must be evenly spaced.
struct alignas(64) MTile {
  Byte values[tmm_rows][tmm_row_bytes];
  float scales[tmm_rows] = {}, negative_sums[tmm_rows] = {};

  template <bool has_zeros>
  MOEFUSE_INLINE void gather(const Byte* const* activations, int count, Index offset) {
#pragma GCC unroll 2
    for (int token = 0; token < count; ++token) {
      const Byte* block = activations[token] + offset;
      prefetch(block + 3 * cache_line);
      scales[token] = load<float>(block + offsetof(BlockHeader, scale));
      if (has_zeros)
        negative_sums[token] = load<float>(block + offsetof(BlockHeader, negative_sum));
      // A short block takes along what follows it, at worst its row's spare cache line.
      __builtin_memcpy(values[token], block + sizeof(BlockHeader), tmm_row_bytes);
    }
  }
};

// Scales an M tile's integer sums into its float ones, four tokens at a time.
template <bool has_zeros>
struct AmxEpilogue {
  int tokens;
  const MTile* m_tile;
  const Group* group;
  PanelTmms<Floats>* sums;

  MOEFUSE_INLINE void add(int panel, PanelTmms<Ints>& totals) const {
    unrolled<panel_vectors>([&](int part) {
      const int v = panel * panel_vectors + part;
      const Floats scales = group->scales[v], zeros = has_zeros ? group->zeros[v] : Floats{};
      unrolled<tmm_rows>([&](int token) {
        if (token / 4 * 4 >= tokens) [[unlikely]]
          return;
        Floats exact = to_floats(totals.at(token, v));
        if (has_zeros) exact = multiply_add(zeros, splat(m_tile->negative_sums[token]), exact);
        Floats& sum = sums->at(token, v);
        sum = multiply_add(exact, scales * m_tile->scales[token], sum);
      });
    });
  }
};

// Multiplies an M tile by the weights in their tmms. Panel by panel, its `totals` replace those
// that the earlier M tile's epilogue has just used. Not inlined, so that its pointers stay in
// registers. Structs passed by value would be copied through the stack, and stall store forwarding.
template <class Amx, bool has_zeros>
[[gnu::noinline, gnu::flatten]] void multiply_m_tile(PanelTmms<Ints>& totals, const MTile& m_tile,
                                                     const AmxEpilogue<has_zeros>& earlier,
                                                     const Byte* ahead, Index stream_bytes,
                                                     Index ahead_bytes) {
  const AmxEpilogue<has_zeros> epilogue = earlier;
  Amx::template load<token_tmm>(m_tile.values, tmm_row_bytes);
  for_each_panel([&]<int panel>() {
    Amx::template multiply<panel % sum_tmms, token_tmm, first_weight_tmm + panel>();
    for (Index offset = 0; offset < ahead_bytes; offset += cache_line) prefetch(ahead + offset);
    ahead += stream_bytes;
    epilogue.add(panel, totals);
    Amx::template store<panel % sum_tmms>(totals.rows[panel], tmm_row_bytes);
  });
}

// `zero` is that of symmetric codes, less the dequantizer's `centre`.
template <class Amx, bool has_zeros>
[[gnu::noinline, gnu::flatten]] void multiply_tile_on_amx(const GemmTile& given,
                                                          DequantizeBlock dequantize, float zero) {
  const Layout layout = given.layout;
  const GemmTile product = given;
  const int columns = product.block_columns, tokens = product.tokens;
  const int m_tiles = (tokens + tmm_rows - 1) / tmm_rows;
  const Index block_bytes = sizeof(BlockHeader) + columns;
  const Index end = layout.padded_columns / columns * block_bytes;
  const TmmConfig config(columns);
  Amx::configure(&config);

  struct {  // together, so that loads do not alias recent stores that are 4 KB away
    PanelTmms<Floats> sums[tile_tokens / tmm_rows];
    PanelTmms<Ints> totals;
    PanelTmms<Words> weights;
  } buffers;
  const auto sum_of = [&](unsigned token, int v) -> Floats& {
    return buffers.sums[token / tmm_rows].at(token % tmm_rows, v);
  };
  for (int token = 0; token < (tokens + 3) / 4 * 4; ++token) {
    unrolled<tile_vectors>([&](int v) {
      sum_of(token, v) = product.bias ? load<Floats>(product.bias + v * lanes) : Floats{};
    });
  }

  Walk walk(layout, product, columns), prefetcher = walk;
  for (Index lead = 0; lead < prefetch_distance;) lead += prefetcher.next().bytes;
  const Index stretch_bytes = columns * layout.column_bytes + layout.header_bytes;
  const Index share = (stretch_bytes / cache_line / m_tiles + 1) * cache_line;
  Group group, kept[2];  // an epilogue may still need the last block's
  unrolled<tile_vectors>([&](int v) { group.zeros[v] = splat(zero); });
  MTile ring[3], *past = ring, *present = ring + 1, *next = ring + 2;
  const auto tokens_of = [&](int m) { return smaller(tokens - m * tmm_rows, tmm_rows); };
  const auto gather = [&](MTile* target, int m, Index offset) {
    target->gather<has_zeros>(product.activations + m * tmm_rows, tokens_of(m), offset);
  };

  gather(present, 0, 0);
  AmxEpilogue<has_zeros> epilogue{0, past, kept, buffers.sums};
  for (Index offset = 0, turn = 0; offset < end; offset += block_bytes, turn ^= 1) {
    dequantize(layout, walk.next(), columns, group, buffers.weights);
    unrolled<tile_vectors>([&](int v) {
      kept[turn].scales[v] = group.scales[v];
      if (has_zeros) kept[turn].zeros[v] = group.zeros[v];
    });
    for_each_panel([&]<int panel>() {
      Amx::template load<first_weight_tmm + panel>(buffers.weights.rows[panel], tmm_row_bytes);
    });
    const Byte* ahead = prefetcher.next().begin;
    for (int m = 0; m < m_tiles; ++m, ahead += share) {
      if (m + 1 < m_tiles) {
        gather(next, m + 1, offset);
      } else if (offset + block_bytes < end) {
        gather(next, 0, offset + block_bytes);
      }
      multiply_m_tile<Amx>(buffers.totals, *present, epilogue, ahead, layout.stream_bytes, share);
      epilogue = {tokens_of(m), present, &kept[turn], buffers.sums + m};
      MTile* const spare = past;
      past = present, present = next, next = spare;
    }
  }
  for (int panel = 0; panel < tile_panels; ++panel) epilogue.add(panel, buffers.totals);
  Amx::release();

  for (int token = 0; token < tokens; ++token) {
    unrolled<tile_vectors>(
        [&](int v) { store(product.sums[token] + v * lanes, sum_of(token, v)); });
  }
}

template <class Amx, class Dequantizer>
void multiply_on_amx(const GemmTile& product) {
  using Signed = AmxDequantizer<Dequantizer>;
  const bool has_zeros = !Signed::applies_zeros && product.layout.format.has_zeros;
  (has_zeros ? multiply_tile_on_amx<Amx, true>
             : multiply_tile_on_amx<Amx, false>)(product, Signed::block,
                                                 Dequantizer::middle_code - Signed::centre);
  add_outliers<Dequantizer>(product);
}

extern const Kernels kernels;

// Leaves to the vector kernel what that does as fast on Sapphire Rapids: few tokens, and NVFP4,
// whose blocks of 16 columns are nearly all epilogue.
template <class Amx>
void amx_gemm(const GemmTile& product) {
  const Format& format = product.layout.format;
  const int fewest_tokens = format.element == Element::int4 ? 8 : 12;
  if (product.block_columns < 32 || product.tokens < fewest_tokens) return kernels.gemm(product);
  if (format.element == Element::int4) return multiply_on_amx<Amx, IntegerDequantizer<4>>(product);
  if (format.element == Element::int6) return multiply_on_amx<Amx, Int6Dequantizer>(product);
  if (format.element == Element::int8) return multiply_on_amx<Amx, IntegerDequantizer<8>>(product);
  multiply_in_units(product, Fp4IntegerDequantizer::unit(format.scale_type),
                    multiply_on_amx<Amx, Fp4IntegerDequantizer>);
}

}  // namespace moefuse::MOEFUSE_ISA
