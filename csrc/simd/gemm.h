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
#include "simd/packed_blocks.h"

namespace moefuse::MOEFUSE_ISA {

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

template <class Dequantized>
struct SpanBlock {
  Dequantized weights;
  Group group;
  const Byte* codes;
  Stretch ahead;  // its counterpart in the next span
};

// Loads are what is scarce here, and a prefetch counts as one. Not inlined, so that its pointers
// stay in registers.
template <class Dequantizer, class Dequantized>
[[gnu::noinline, gnu::flatten]] void accumulate_span(const SpanBlock<Dequantized>* begin,
                                                     const SpanBlock<Dequantized>* end,
                                                     const GemmTile& product, Index offset) {
  constexpr int steps = Dequantized::columns / step_columns;
  constexpr int block_bytes = sizeof(BlockHeader) + Dequantized::columns;
  constexpr int lines = 2;  // of each panel, that a token prefetches with each block
  const Byte* const* activations = product.activations;
  const Byte* const* const last = activations + product.tokens - 1;
  float (*sums)[tile_rows] = product.sums;
  const auto* wanted = begin;
  for (Index prefetched = 0; activations <= last; ++activations, ++sums) {
    const Byte* values = *activations + offset;
    const Index to_next_token = activations[activations < last] - *activations;
    for (const auto* each = begin; each < end; ++each, values += block_bytes) {
      if (wanted < end) {
        const Stretch& ahead = wanted->ahead;
        unrolled<tile_vectors>([&](int v) { ahead.prefetch_at<lines>(prefetched, v); });
        if ((prefetched += lines * cache_line) >= ahead.bytes) prefetched = 0, ++wanted;
      }
      prefetch(values + to_next_token + sizeof(BlockHeader));
      const Block block{steps, &values, 0, sums};
      if (block.flags(0) & Dequantized::refusal) [[unlikely]] {
        accumulate_refused<Dequantizer>(each->codes, each->group, each->ahead.stream_bytes, steps,
                                        values, sums);
        continue;
      }
      asm("" : : "r"(each) : "memory");  // or GCC would hoist its loads, only to spill them
      Ints totals[tile_vectors];
      each->weights.multiply(values, totals);
      block.add_exact<Dequantizer::bits != 6 && !is_fp4_integer<Dequantizer>>(0, 0, totals,
                                                                              each->group);
    }
  }
}

// Many tokens where multiplications are scarce. One token goes over all the rows, since its loop
// then has registers for the extra terms. It takes a span of blocks that fills most of the L1
// cache, so that its sums and activations come from the L2 cache once for them all.
template <class Dequantized, class Arithmetic, class Dequantizer>
[[gnu::noinline, gnu::flatten]] void multiply_tile_by_token(const GemmTile& given) {
  constexpr int columns = Dequantized::columns;
  constexpr int capacity = (20 << 10) / sizeof(SpanBlock<Dequantized>);
  const Layout layout = given.layout;
  const GemmTile product = given;
  start_sums(product);
  const Index code_bytes = columns * layout.column_bytes, blocks = layout.padded_columns / columns;
  // Memory idles while a span is dequantized, and few tokens could not make up for a long one.
  const Index most = smaller<Index>(smaller(product.tokens / 16 + 1, capacity), blocks);
  Walk walk(layout, product, columns), prefetcher = walk;
  for (Index block = 0; block < most; ++block) prefetcher.next();
  Group group = default_group<Arithmetic, Dequantizer>();
  SpanBlock<Dequantized> span[capacity];
  for (Index first = 0; first < blocks; first += most) {
    const auto* const end = span + smaller(blocks - first, most);
    for (auto* each = span; each < end; ++each) {
      const Stretch here = walk.next();
      if (here.bytes > code_bytes) read_group<Arithmetic, Dequantizer>(layout, here.begin, group);
      unrolled<tile_vectors>([&](int v) {
        each->group.scales[v] = group.scales[v];
        each->group.zeros[v] = group.zeros[v];
      });
      each->codes = here.begin + here.bytes - code_bytes;
      each->ahead = prefetcher.next();
      each->weights.set(PackedBlock<Arithmetic, Dequantizer>{each->codes, group, here});
    }
    accumulate_span<Dequantizer>(span, end, product, first * Arithmetic::block_bytes(columns));
  }
}

template <class Arithmetic, class Dequantizer>
void multiply_by_token(const GemmTile& product) {
  const auto run = [&]<int quads>() {
    using Dequantized = std::conditional_t<Dequantizer::bits == 6, SixBitBlock<quads>,
                                           PairedBlock<Dequantizer, quads>>;
    multiply_tile_by_token<Dequantized, Arithmetic, Dequantizer>(product);
  };
  if (product.block_columns == 32) return run.template operator()<8>();
  run.template operator()<is_fp4_integer<Dequantizer> ? 4 : 16>();
}

// `tokens` is the product's number of them, or 0 to dequantize each block for any number.
template <class Arithmetic, class Dequantizer, int tokens>
[[gnu::noinline, gnu::flatten]] void multiply_tile(const GemmTile& given) {
  // Copies, which the compiler knows that no store to the sums can change.
  const Layout layout = given.layout;
  const GemmTile product = given;
  start_sums(product);
  const int columns = Arithmetic::block_columns(product);
  const Index code_bytes = columns * layout.column_bytes;
  Block block{columns / step_columns, product.activations, 0, product.sums};
  Walk walk(layout, product, columns), prefetcher = walk;
  for (Index lead = 0; lead < prefetch_distance;) lead += prefetcher.next().bytes;
  Group group = default_group<Arithmetic, Dequantizer>();
  for (Index column = 0; column < layout.padded_columns; column += columns) {
    const Stretch here = walk.next(), ahead = prefetcher.next();
    if (here.bytes > code_bytes) read_group<Arithmetic, Dequantizer>(layout, here.begin, group);
    const PackedBlock<Arithmetic, Dequantizer> packed{here.begin + here.bytes - code_bytes, group,
                                                      ahead};
    if constexpr (tokens > 0) {
      accumulate_few<Arithmetic, tokens>(packed, block);
      ahead.prefetch_rest(code_bytes);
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
    if constexpr (Arithmetic::has_fewer_multiplies) {
      return multiply_by_token<Arithmetic, Dequantizer>(product);
    } else {
      return multiply_tile<Arithmetic, Dequantizer, 0>(product);
    }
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
