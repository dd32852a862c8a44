// The GEMM microkernel for many tokens of int8 activations on AMX. `Amx` is its instructions, or an
// emulation of them.
//
// One instruction multiplies a block of an M tile, which is up to 16 tokens, by a panel. Its sums
// are exact, and vector code scales them just as simd/gemm.h does, so both give the same bits. That
// epilogue sets the speed: beside tile loads and stores, a Xeon runs one vector
// instruction a cycle, which makes 48 cycles for the product's 16. It runs a piece behind the
// products, so that neither waits for the other's loads and stores.
#pragma once

#include "simd/amx_blocks.h"

// For lambdas. Unless they are inlined early, GCC keeps the arrays that they capture in memory.
#define MOEFUSE_EARLY __attribute__((always_inline))

namespace moefuse::MOEFUSE_ISA {

// So many blocks are dequantized together, and each has a tmm for its tokens.
constexpr int span_blocks = 4;

// Tmms are not renamed, so each kind takes turns in its own.
constexpr int sum_tmm(int turn) { return turn % 2; }
constexpr int weight_tmm(int turn) { return 2 + turn % 2; }
constexpr int token_tmm(int turn) { return 4 + turn % span_blocks; }

struct alignas(64) TmmConfig {
  Byte palette = 1, reserved[15] = {};
  std::uint16_t row_bytes[16] = {};
  Byte rows[16] = {};

  MOEFUSE_INLINE TmmConfig(int tokens, int columns) {
    unrolled<span_blocks>([&](int turn) {
      rows[sum_tmm(turn)] = rows[token_tmm(turn)] = tokens;
      rows[weight_tmm(turn)] = columns / 4;
      row_bytes[sum_tmm(turn)] = row_bytes[weight_tmm(turn)] = tmm_row_bytes;
      row_bytes[token_tmm(turn)] = columns;
    });
  }
};

// Calls `body.operator()<index>()` for each index, since an instruction names its tmm by a
// constant.
template <int count, int index = 0, class Body>
MOEFUSE_INLINE void for_each_constant(const Body& body) {
  body.template operator()<index>();
  if constexpr (index + 1 < count) for_each_constant<count, index + 1>(body);
}

// One panel of a span, times one M tile.
struct Piece {
  int blocks, panel;
  const Scaling* scalings;
  const Byte* activations;  // of the first token
  float* sums;              // of the first token, for this panel
  float* last_sums;         // of the last
};

struct AmxState {
  AmxBlock blocks[span_blocks];
  alignas(64) Tmm<Ints> totals[span_blocks];
  Index row_bytes, weight_share;
  // With each block, a piece prefetches a share of the next span's weights into the L2 cache, and a
  // row of the next M tile.
  const Byte *weights_ahead, *rows_ahead;
};

// Multiplies a piece. Block by block, its totals replace those that the `earlier` one's epilogue
// has just used. Not inlined, so that its pointers stay in registers.
template <class Amx, int parts, bool has_zeros, int rows>
[[gnu::noinline, gnu::flatten]] void multiply_piece(AmxState& state, const Piece& piece,
                                                    const Piece& earlier) {
  constexpr int part_bytes = sizeof(BlockHeader) + tmm_row_bytes / parts;
  const Index row_bytes = state.row_bytes;
  const Byte *weights_ahead = state.weights_ahead, *rows_ahead = state.rows_ahead;
  float *const first_sums = earlier.sums, *const last_sums = earlier.last_sums;
  const auto place = [&](int token, int v) {
    return (token + 1 < rows ? first_sums + token * tile_rows : last_sums) + v * lanes;
  };
  Floats sums[rows][panel_vectors];
  unrolled<rows>([&](int token) MOEFUSE_EARLY {
    unrolled<panel_vectors>([&](int v)
                                MOEFUSE_EARLY { sums[token][v] = load<Floats>(place(token, v)); });
  });
  for_each_constant<span_blocks>([&]<int block>() MOEFUSE_EARLY {
    if (block < piece.blocks) [[likely]] {
      const Byte* values = piece.activations + piece.scalings[block].offset + sizeof(BlockHeader);
      Amx::template clear<sum_tmm(block)>();
      for_each_constant<parts>([&]<int part>() MOEFUSE_EARLY {
        constexpr int turn = block * parts + part;
        if (parts > 1 || piece.panel == 0) {  // or else the tmm still has them
          Amx::template load<token_tmm(turn)>(values + part * part_bytes, row_bytes);
        }
        Amx::template load<weight_tmm(turn)>(
            state.blocks[block].panels[piece.panel][part * tmm_rows / parts], tmm_row_bytes);
        Amx::template multiply<sum_tmm(block), token_tmm(turn), weight_tmm(turn)>();
      });
    }
    for (const Byte* end = weights_ahead + state.weight_share; weights_ahead < end;
         weights_ahead += cache_line)
      __builtin_prefetch(weights_ahead, 0, 2);
    unrolled<span_blocks * parts * part_bytes / cache_line>(
        [&](int line) { prefetch(rows_ahead + line * cache_line); });
    rows_ahead += row_bytes;
    if (block < earlier.blocks) [[likely]] {
      const Scaling& scaling = earlier.scalings[block];
      unrolled<panel_vectors>([&](int part) MOEFUSE_EARLY {
        const int v = earlier.panel * panel_vectors + part;
        const Floats scales = scaling.group.scales[v];
        const Floats zeros = has_zeros ? scaling.group.zeros[v] : Floats{};
        const Byte* header = earlier.activations + scaling.offset;
        unrolled<rows>([&](int token) MOEFUSE_EARLY {
          asm("" : "+r"(header));  // or GCC would keep each row's address, and spill them
          Floats exact = to_floats(state.totals[block][token][part]);
          if (has_zeros)
            exact = multiply_add(
                zeros, splat(load<float>(header + offsetof(BlockHeader, negative_sum))), exact);
          Floats& sum = sums[token][part];
          sum =
              multiply_add(exact, scales * load<float>(header + offsetof(BlockHeader, scale)), sum);
          header += row_bytes;
        });
      });
    }
    if (block < piece.blocks) [[likely]]
      Amx::template store<sum_tmm(block)>(state.totals[block], tmm_row_bytes);
  });
  unrolled<rows>([&](int token) MOEFUSE_EARLY {
    unrolled<panel_vectors>([&](int v) MOEFUSE_EARLY { store(place(token, v), sums[token][v]); });
  });
}

template <class Amx, class Blocks, bool has_zeros>
[[gnu::noinline, gnu::flatten]] void multiply_tile_on_amx(const GemmTile& given) {
  const Layout layout = given.layout;
  const GemmTile product = given;
  // M tiles are as equal as can be. The first few take along a token of the next, and drop its
  // sums.
  const int m_tiles = (product.tokens + tmm_rows - 1) / tmm_rows;
  const int rows = (product.tokens + m_tiles - 1) / m_tiles;
  const int short_m_tiles = m_tiles * rows - product.tokens;
  const auto first_of = [&](int m) { return m * rows - smaller(m, short_m_tiles); };
  void (*multiply)(AmxState&, const Piece&, const Piece&) = nullptr;
  with_count<tmm_rows>(rows, [&]<int count>() {
    if constexpr (count >= fewest_amx_tokens)
      multiply = multiply_piece<Amx, Blocks::parts, has_zeros, count>;
  });
  const TmmConfig config(rows, product.block_columns);
  Amx::configure(&config);
  start_sums(product);

  Blocks source(product);
  const int columns = Blocks::parts * product.block_columns;
  const Index span_bytes = span_blocks * (columns + Blocks::parts * sizeof(BlockHeader));
  AmxState state;
  state.row_bytes = product.activations[1] - product.activations[0];
  state.weight_share =
      (columns * (layout.column_bytes + 1) / m_tiles + cache_line - 1) / cache_line * cache_line;
  Scaling scalings[2][span_blocks];  // an epilogue may still need the last span's
  alignas(64) float dropped[tile_rows] = {};
  Piece pieces[2] = {{0, 0, nullptr, nullptr, *product.sums, dropped}};
  for (int turn = 0; !source.is_over(); turn ^= 1) {
    int blocks = 0;
    for (; blocks < span_blocks && !source.is_over(); ++blocks) {
      source.next(state.blocks[blocks], scalings[turn][blocks]);
    }
    const Byte* const weights_ahead = Walk(source.walk).next().begin;
    for (int m = 0; m < m_tiles; ++m) {
      const int first = first_of(m);
      const Byte* const activations = product.activations[first];
      const Byte* const next_rows = (m + 1 < m_tiles ? product.activations[first_of(m + 1)]
                                                     : product.activations[0] + span_bytes) +
                                    scalings[turn][0].offset;
      float* const sums = product.sums[first];
      float* const last_sums = m < short_m_tiles ? dropped : product.sums[first + rows - 1];
      unrolled<tile_panels>([&](int panel) {
        state.weights_ahead =
            weights_ahead + panel * layout.stream_bytes + m * span_blocks * state.weight_share;
        state.rows_ahead = next_rows + panel * span_blocks * state.row_bytes;
        const int row = panel * panel_rows;
        Piece &piece = pieces[(panel + 1) % 2], &earlier = pieces[panel % 2];
        piece = {blocks, panel, scalings[turn], activations, sums + row, last_sums + row};
        multiply(state, piece, earlier);
      });
    }
  }
  multiply(state, {}, pieces[0]);
  Amx::release();
}

template <class Amx, class Dequantizer>
void multiply_on_amx(const GemmTile& product) {
  using Blocks = IntegerBlocks<Dequantizer>;
  if (product.layout.format.has_zeros) {
    multiply_tile_on_amx<Amx, Blocks, !Blocks::applies_zeros>(product);
  } else {
    multiply_tile_on_amx<Amx, Blocks, false>(product);
  }
  add_outliers<Dequantizer>(product);
}

template <class Amx>
void multiply_mxfp4(const GemmTile& product) {
  if (product.tokens >= fewest_amx_tokens) {
    multiply_tile_on_amx<Amx, Mxfp4Blocks, false>(product);
  } else {
    with_count<fewest_amx_tokens - 1>(product.tokens,
                                      [&]<int tokens>() { multiply_group_pairs<tokens>(product); });
  }
  add_outliers<Fp4IntegerDequantizer>(product);
}

extern const Kernels kernels;

template <class Amx>
void amx_gemm(const GemmTile& product) {
  const Element element = product.layout.format.element;
  if (product.block_columns < fewest_amx_columns) return kernels.gemm(product);
  if (element == Element::fp4) {
    return multiply_in_units(product, Fp4IntegerDequantizer::unit(Element::e8m0),
                             multiply_mxfp4<Amx>);
  }
  if (product.tokens < fewest_amx_tokens) return kernels.gemm(product);
  if (element == Element::int4) return multiply_on_amx<Amx, IntegerDequantizer<4>>(product);
  if (element == Element::int6) return multiply_on_amx<Amx, Int6Dequantizer>(product);
  multiply_on_amx<Amx, IntegerDequantizer<8>>(product);
}

}  // namespace moefuse::MOEFUSE_ISA
