// The GEMM microkernel: one tile times a batch of tokens, a block of columns at a time.
//
// A few tokens dequantize the weights in registers as they stream in. More tokens dequantize each
// block once, into the L1 cache. Both reach the same sums, so a token's bits do not depend on the
// batch.
//
// Later blocks are prefetched a line at a time, among the arithmetic. In a burst, prefetches wait
// for each other, and then memory idles while the arithmetic catches up.
#pragma once

#include <type_traits>

#include "simd/few_multiplies.h"
#include "simd/outliers.h"
#include "simd/small_floats.h"

namespace moefuse::MOEFUSE_ISA {

// The bytes of one block in the first panel, with its group's header if it starts one.
struct Stretch {
  const Byte* begin;
  Index bytes, stream_bytes;

  // The `lines` lines from `offset` on, in the panel that `vector` is the first of, if any.
  template <int lines>
  MOEFUSE_INLINE void prefetch_at(Index offset, int vector) const {
    if (row_of(vector) != 0) return;
    const Byte* first = begin + panel_of(vector) * stream_bytes + offset;
    unrolled<lines>([&](int line) { prefetch(first + line * cache_line); });
  }

  MOEFUSE_INLINE void prefetch_rest(Index offset) const {
    for (; offset < bytes; offset += cache_line) {
      unrolled<tile_vectors>([&](int vector) { prefetch_at<1>(offset, vector); });
    }
  }
};

// Walks a tile's blocks, and then those of the next tile.
class Walk {
 public:
  MOEFUSE_INLINE Walk(const Layout& layout, const GemmTile& product, int columns)
      : layout_(layout),
        columns_(columns),
        at_(product.tile),
        end_(at_ + layout_.panel_bytes),
        next_tile_(product.next_tile) {}

  MOEFUSE_INLINE Stretch next() {
    if (at_ == end_) {
      at_ = next_tile_;
      group_left_ = 0;
    }
    Stretch block{at_, columns_ * layout_.column_bytes, layout_.stream_bytes};
    if (group_left_ == 0) {
      block.bytes += layout_.header_bytes;
      group_left_ = layout_.group_columns;
    }
    group_left_ -= columns_;
    at_ += block.bytes;
    return block;
  }

 private:
  const Layout& layout_;
  const int columns_;
  const Byte *at_, *const end_, *const next_tile_;
  Index group_left_ = 0;
};

template <class Arithmetic, class Dequantizer>
struct PackedBlock {
  static constexpr int step_bytes = step_columns * panel_rows * Dequantizer::bits / 8;

  const Byte* codes;  // in the first panel
  const Group& group;
  const Stretch& ahead;

  MOEFUSE_INLINE void start_step(int step, int vector) const {
    ahead.prefetch_at<step_bytes / cache_line>(step * step_bytes, vector);
  }

  MOEFUSE_INLINE auto at(int step, int index, int vector) const {
    const Byte* bytes = codes + panel_of(vector) * ahead.stream_bytes + step * step_bytes;
    return Arithmetic::template dequantize<Dequantizer>(bytes, row_of(vector), index,
                                                        group.zeros[vector]);
  }

  template <class Weights, int vectors>
  MOEFUSE_INLINE void fill(int step, int index, int first, Weights (&weights)[vectors]) const {
    if constexpr (saves_multiplies && std::is_same_v<Dequantizer, Fp8Dequantizer>) {
      unrolled<vectors / 2>([&](int panel) {
        const Byte* bytes = codes + (panel_of(first) + panel) * ahead.stream_bytes;
        Dequantizer::panel_column(bytes + step * step_bytes, index, weights + 2 * panel);
      });
    } else {
      unrolled<vectors>([&](int v) { weights[v] = at(step, index, first + v); });
    }
  }
};

template <class Arithmetic>
struct DequantizedBlock {
  typename Arithmetic::Weights weights[Arithmetic::most_steps][Arithmetic::step_vectors]
                                      [tile_vectors];

  template <class Source>
  MOEFUSE_INLINE DequantizedBlock(const Source& source, int steps) {
    for (int step = 0; step < steps; ++step) {
      unrolled<tile_vectors>([&](int vector) {
        unrolled<Arithmetic::step_vectors>(
            [&](int index) { weights[step][index][vector] = source.at(step, index, vector); });
      });
    }
  }
};

// One run of tokens over a dequantized block, which prefetches its share of a later block.
template <class Arithmetic>
struct DequantizedRun {
  // Two runs are enough for the widest elements that the arithmetic takes.
  static constexpr int step_bytes = step_columns * panel_rows * Arithmetic::widest_bits / 8 / 2;

  const DequantizedBlock<Arithmetic>& dequantized;
  const Stretch& ahead;
  Index offset;

  MOEFUSE_INLINE void start_step(int step, int vector) const {
    ahead.prefetch_at<step_bytes / cache_line>(offset + step * step_bytes, vector);
  }

  MOEFUSE_INLINE auto at(int step, int index, int vector) const {
    return dequantized.weights[step][index][vector];
  }

  template <class Weights, int vectors>
  MOEFUSE_INLINE void fill(int step, int index, int first, Weights (&weights)[vectors]) const {
    unrolled<vectors>([&](int v) { weights[v] = at(step, index, first + v); });
  }
};

// Every row of the tile, for exactly `tokens` tokens.
template <class Arithmetic, int tokens, class Source>
MOEFUSE_INLINE void accumulate(const Source& source, const Group& group, const Block& block) {
  constexpr int vectors = 4 * tokens < sum_registers || sum_registers > 16 ? 4 : 2;
  constexpr int passes = tile_vectors / vectors;
  const auto run = [&](int pass) {
    Arithmetic::template accumulate<tokens, vectors>(source, group, block, pass * vectors);
  };
  if constexpr (passes == 1 || (passes == 2 && Arithmetic::step_vectors < step_columns)) {
    unrolled<passes>(run);
  } else {  // longer code gains nothing from unrolling
#pragma GCC unroll 1
    for (int pass = 0; pass < passes; ++pass) run(pass);
  }
}

// Calls `body.operator()<count>()` for a count that is only known at run time.
template <int most, class Body>
MOEFUSE_INLINE void with_count(int count, const Body& body) {
  if (count == most) return body.template operator()<most>();
  if constexpr (most > 1) with_count<most - 1>(count, body);
}

// Not inlined, so that all dequantizers share it.
template <class Arithmetic>
[[gnu::noinline, gnu::flatten]] void accumulate_dequantized(
    const DequantizedBlock<Arithmetic>& source, const Group& group, Block block, int tokens,
    const Stretch ahead) {
  const Index run_bytes = block.steps * DequantizedRun<Arithmetic>::step_bytes;
  Index prefetched = 0;
  for (; tokens > 0; tokens -= register_tokens, prefetched += run_bytes) {
    const DequantizedRun<Arithmetic> run{source, ahead, prefetched < ahead.bytes ? prefetched : 0};
    with_count<register_tokens>(smaller(tokens, register_tokens), [&]<int count>() {
      unrolled<count>([&](int token) { prefetch(block.of(token) + 2 * cache_line); });
      accumulate<Arithmetic, count>(run, group, block);
    });
    block.activations += register_tokens;
    block.sums += register_tokens;
  }
  ahead.prefetch_rest(prefetched);
}

// Refusals are rare. Not inlined and given plain values, this leaves the others' registers be.
template <class Dequantizer>
[[gnu::noinline, gnu::flatten]] void accumulate_refused(const Byte* codes, const Group& group,
                                                        Index stream_bytes, int steps,
                                                        const Byte* values,
                                                        float (*sums)[tile_rows]) {
  using Arithmetic = PlainArithmetic<Dequantizer>;
  const Stretch itself{codes, 0, stream_bytes};
  accumulate<Arithmetic, 1>(PackedBlock<Arithmetic, Dequantizer>{codes, group, itself}, group,
                            {steps, &values, 0, sums});
}

template <class Arithmetic, int tokens, class Dequantizer>
MOEFUSE_INLINE void accumulate_few(const PackedBlock<Arithmetic, Dequantizer>& source,
                                   const Block& block) {
  if constexpr (requires { Arithmetic::refusal; }) {
    // A refused token goes along with the others as a block of zeros.
    static constexpr Byte zeros[sizeof(BlockHeader) + column_alignment] = {};
    const Byte* taken[tokens];
    unrolled<tokens>([&](int token) {
      taken[token] = block.of(token);
      if (block.flags(token) & Arithmetic::refusal) [[unlikely]] {
        accumulate_refused<Dequantizer>(source.codes, source.group, source.ahead.stream_bytes,
                                        block.steps, block.of(token), block.sums + token);
        taken[token] = zeros;
      }
    });
    accumulate<Arithmetic, tokens>(source, source.group, {block.steps, taken, 0, block.sums});
  } else {
    accumulate<Arithmetic, tokens>(source, source.group, block);
  }
}

// One token at a time over all the rows, since its loop then has registers for the extra terms.
template <class Dequantized, class Arithmetic, class Dequantizer>
MOEFUSE_INLINE void accumulate_each(const PackedBlock<Arithmetic, Dequantizer>& source, Block block,
                                    int tokens) {
  const Group& group = source.group;
  const Stretch& ahead = source.ahead;
  constexpr Index share = 2 * cache_line;  // of each panel, that one token prefetches
  const Dequantized dequantized(source);
  Index prefetched = 0;
  for (; tokens > 0; --tokens, ++block.activations, ++block.sums) {
    const Byte* values = block.of(0);
    if (prefetched < ahead.bytes) {
      unrolled<tile_vectors>([&](int v) { ahead.prefetch_at<share / cache_line>(prefetched, v); });
      prefetched += share;
    }
    prefetch(values + 2 * cache_line);
    if (block.flags(0) & Dequantized::refusal) {
      accumulate_refused<Dequantizer>(source.codes, group, ahead.stream_bytes, block.steps, values,
                                      block.sums);
      continue;
    }
    asm("" : : "r"(&dequantized) : "memory");  // or GCC would hoist its loads, only to spill them
    Ints totals[tile_vectors];
    dequantized.multiply(values, totals);
    block.add_exact<Dequantizer::bits != 6 && !is_fp4_integer<Dequantizer>>(0, 0, totals, group);
  }
  ahead.prefetch_rest(prefetched);
}

template <class Arithmetic, class Dequantizer>
MOEFUSE_INLINE void accumulate_many(const PackedBlock<Arithmetic, Dequantizer>& packed,
                                    const Block& block, int tokens) {
  const auto run = [&]<int quads>() {
    if constexpr (Dequantizer::bits == 6) {
      accumulate_each<SixBitBlock<quads>>(packed, block, tokens);
    } else {
      accumulate_each<PairedBlock<Dequantizer, quads>>(packed, block, tokens);
    }
  };
  if (block.steps == 2) return run.template operator()<8>();
  run.template operator()<is_fp4_integer<Dequantizer> ? 4 : 16>();
}

template <class Arithmetic, class Dequantizer>
MOEFUSE_INLINE void read_group(const Layout& layout, const Byte* header, Group& group) {
  const Index stream_bytes = layout.stream_bytes;
  if constexpr (Dequantizer::has_scales) {
    with_scale_type<Dequantizer>(layout.format.scale_type, [&]<Element type>() {
      unrolled<tile_panels>([&](int panel) {
        load_scales<type>(header + panel * stream_bytes, group.scales + panel * panel_rows / lanes);
      });
    });
    if (!layout.format.has_zeros) return;
    const Byte* zeros = header + panel_rows * layout.scale_bytes;
    unrolled<tile_vectors>([&](int vector) {
      const Byte* source = zeros + panel_of(vector) * stream_bytes + row_of(vector);
      group.zeros[vector] = to_floats(load_bytes(source) - Arithmetic::centre);
    });
  }
}

// `tokens` is the product's number of them, or 0 to dequantize each block for any number.
template <class Arithmetic, class Dequantizer, int tokens>
[[gnu::noinline, gnu::flatten]] void multiply_tile(const GemmTile& given) {
  // Copies, which the compiler knows that no store to the sums can change.
  const Layout layout = given.layout;
  const GemmTile product = given;
  for (int token = 0; token < product.tokens; ++token) {
    for (int row = 0; row < tile_rows; row += lanes) {
      store(product.sums[token] + row, product.bias ? load<Floats>(product.bias + row) : Floats{});
    }
  }
  const int columns = Arithmetic::block_columns(product);
  const Index code_bytes = columns * layout.column_bytes;
  Block block{columns / step_columns, product.activations, 0, product.sums};
  Walk walk(layout, product, columns), prefetcher = walk;
  for (Index lead = 0; lead < prefetch_distance;) lead += prefetcher.next().bytes;
  Group group;
  unrolled<tile_vectors>([&](int vector) {
    group.scales[vector] = splat(1.0f);
    group.zeros[vector] = to_floats(splat(Dequantizer::middle_code - Arithmetic::centre));
  });
  for (Index column = 0; column < layout.padded_columns; column += columns) {
    const Stretch here = walk.next(), ahead = prefetcher.next();
    if (here.bytes > code_bytes) read_group<Arithmetic, Dequantizer>(layout, here.begin, group);
    const PackedBlock<Arithmetic, Dequantizer> packed{here.begin + here.bytes - code_bytes, group,
                                                      ahead};
    if constexpr (tokens > 0) {
      accumulate_few<Arithmetic, tokens>(packed, block);
      ahead.prefetch_rest(code_bytes);
    } else if constexpr (Arithmetic::has_fewer_multiplies) {
      accumulate_many(packed, block, product.tokens);
    } else {
      accumulate_dequantized<Arithmetic>({packed, block.steps}, group, block, product.tokens,
                                         ahead);
    }
    block.offset += Arithmetic::block_bytes(columns);
  }
}

template <class Arithmetic, class Dequantizer>
void multiply_with(const GemmTile& product) {
  constexpr int most = Arithmetic::most_streaming_tokens;
  if (product.tokens >= Arithmetic::fewest_dequantized_tokens) {
    return multiply_tile<Arithmetic, Dequantizer, 0>(product);
  }
  GemmTile pass = product;
  for (int left = product.tokens; left > 0; left -= pass.tokens) {
    const int passes = (left + most - 1) / most;
    pass.tokens = passes == 1 ? left : left / passes;
    pass.next_tile = passes == 1 ? product.next_tile : product.tile;
    with_count<most>(pass.tokens,
                     [&]<int tokens>() { multiply_tile<Arithmetic, Dequantizer, tokens>(pass); });
    pass.activations += pass.tokens;
    pass.sums += pass.tokens;
  }
}

template <class Dequantizer>
void multiply_int8(const GemmTile& product) {
  using Arithmetic = std::conditional_t<saves_multiplies && Dequantizer::bits == 6,
                                        SixBitArithmetic, PlainArithmetic<Dequantizer>>;
  multiply_with<Arithmetic, Dequantizer>(product);
  add_outliers<Dequantizer>(product);
}

template <class Dequantizer>
void multiply_integers(const GemmTile& product) {
  if (product.block_columns) return multiply_int8<Dequantizer>(product);
  multiply_with<FloatArithmetic<>, Dequantizer>(product);
}

template <class Dequantizer, class Arithmetic = FloatArithmetic<>>
void multiply_small_floats(const GemmTile& product) {
  multiply_in_units(product, Dequantizer::unit, multiply_with<Arithmetic, Dequantizer>);
}

inline void multiply_fp4(const GemmTile& product) {
  const Element scale_type = product.layout.format.scale_type;
  if (product.block_columns) {
    return multiply_in_units(product, Fp4IntegerDequantizer::unit(scale_type),
                             multiply_int8<Fp4IntegerDequantizer>);
  }
  if (scale_type == Element::e8m0) {
    return multiply_small_floats<Fp4Dequantizer<Element::e8m0>, FloatArithmetic<32, e2m1_excess>>(
        product);
  }
  multiply_small_floats<Fp4Dequantizer<Element::fp8>, FloatArithmetic<16>>(product);
}

inline void gemm(const GemmTile& product) {
  const Element element = product.layout.format.element;
  if (element == Element::int4) return multiply_integers<IntegerDequantizer<4>>(product);
  if (element == Element::int6) return multiply_integers<Int6Dequantizer>(product);
  if (element == Element::int8) return multiply_integers<IntegerDequantizer<8>>(product);
  if (element == Element::fp8) return multiply_small_floats<Fp8Dequantizer>(product);
  if (element == Element::fp4) return multiply_fp4(product);
  with_float_type(element, [&]<Element type>() {
    multiply_with<FloatArithmetic<>, FloatDequantizer<type>>(product);
  });
}

}  // namespace moefuse::MOEFUSE_ISA
