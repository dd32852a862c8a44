// One tile times a batch of tokens, a block of columns at a time.
//
// A few tokens decode the weights in registers as they stream in. More tokens decode each block
// once, into the L1 cache. Both do the same arithmetic, so a token's bits do not depend on the
// batch.
#pragma once

#include "simd/arithmetic.h"

namespace moefuse::MOEFUSE_ISA {

constexpr int streaming_tokens = 2;
constexpr Index prefetch_distance = 1024;  // in each panel

MOEFUSE_INLINE int panel_of(int vector) { return vector / (panel_rows / lanes); }
MOEFUSE_INLINE int row_of(int vector) { return vector % (panel_rows / lanes) * lanes; }

template <class Arithmetic, class Decoder>
struct PackedBlock {
  const Byte* codes;  // in the first panel
  Index panel_bytes;
  const Group& group;

  MOEFUSE_INLINE auto at(int step, int index, int vector) const {
    constexpr int step_bytes = step_columns * panel_rows * Decoder::bits / 8;
    const Byte* bytes = codes + panel_of(vector) * panel_bytes + step * step_bytes;
    return Arithmetic::template decode<Decoder>(bytes, row_of(vector), index, group.zeros[vector]);
  }
};

template <class Arithmetic>
struct DecodedBlock {
  typename Arithmetic::Weights weights[Arithmetic::most_steps][Arithmetic::step_vectors]
                                      [tile_vectors];

  template <class Source>
  MOEFUSE_INLINE DecodedBlock(const Source& source, int steps) {
    for (int step = 0; step < steps; ++step) {
      unrolled<tile_vectors>([&](int vector) {
        unrolled<Arithmetic::step_vectors>(
            [&](int index) { weights[step][index][vector] = source.at(step, index, vector); });
      });
    }
  }

  MOEFUSE_INLINE auto at(int step, int index, int vector) const {
    return weights[step][index][vector];
  }
};

// Every row of the tile, for exactly `tokens` tokens.
template <class Arithmetic, int tokens, class Source>
MOEFUSE_INLINE void accumulate(const Source& source, const Group& group, const Block& block) {
  constexpr int vectors = 4 * tokens < sum_registers || sum_registers > 16 ? 4 : 2;
#pragma GCC unroll 1
  for (int first = 0; first < tile_vectors; first += vectors) {
    Arithmetic::template accumulate<tokens, vectors>(source, group, block, first);
  }
}

// As many runs of `width` tokens as there are, and then one narrower run.
template <class Arithmetic, int width, class Source>
MOEFUSE_INLINE void accumulate_all(const Source& source, const Group& group, Block block,
                                   int tokens) {
  for (; tokens >= width; tokens -= width, block.activations += width, block.sums += width) {
    unrolled<width>([&](int token) { __builtin_prefetch(block.of(token) + 2 * cache_line); });
    accumulate<Arithmetic, width>(source, group, block);
  }
  if constexpr (width > 1) accumulate_all<Arithmetic, width - 1>(source, group, block, tokens);
}

// Not inlined, so that all decoders share it.
template <class Arithmetic>
[[gnu::noinline, gnu::flatten]] void accumulate_decoded(const DecodedBlock<Arithmetic>& source,
                                                        const Group& group, const Block& block,
                                                        int tokens) {
  accumulate_all<Arithmetic, register_tokens>(source, group, block, tokens);
}

template <class Arithmetic, class Decoder>
MOEFUSE_INLINE void read_group(const Layout& layout, const Byte* header, Group& group) {
  const Index panel_bytes = layout.panel_bytes, scale_bytes = layout.scale_bytes;
  const Format format = layout.format;
  unrolled<tile_vectors>([&](int vector) {
    if constexpr (Decoder::has_scales) {
      const Byte* scales = header + panel_of(vector) * panel_bytes;
      const Byte* zeros = scales + panel_rows * scale_bytes;
      group.scales[vector] = load_floats(scales + row_of(vector) * scale_bytes, format.scale_type);
      group.zeros[vector] = Arithmetic::prepare_zeros(
          format.has_zeros ? load_bytes(zeros + row_of(vector)) : splat(Decoder::middle_code));
    } else {
      group.scales[vector] = splat(1.0f);
      group.zeros[vector] = Ints{};
    }
  });
}

// Runs ahead of the kernel in each of the four panels, and on into those of the next tile.
class Prefetcher {
 public:
  MOEFUSE_INLINE explicit Prefetcher(const TileProduct& product)
      : product_(product), panel_bytes_(product.layout.panel_bytes) {}

  MOEFUSE_INLINE void follow(Index offset) {
    for (; ahead_ < offset + prefetch_distance; ahead_ += cache_line) {
      const Byte* line = ahead_ < panel_bytes_ ? product_.tile + ahead_
                                               : product_.next_tile + (ahead_ - panel_bytes_);
      unrolled<tile_panels>(
          [&](int panel) { __builtin_prefetch(line + panel * panel_bytes_, 0, 2); });
    }
  }

 private:
  const TileProduct& product_;
  Index panel_bytes_, ahead_ = prefetch_distance;
};

template <class Arithmetic, class Decoder>
[[gnu::noinline, gnu::flatten]] void multiply_tile(const TileProduct& product) {
  const Layout& layout = product.layout;
  const int columns = Arithmetic::block_columns(product);
  Block block{columns / step_columns, product.activations, 0, product.sums};
  Prefetcher prefetcher(product);
  Group group;
  Index offset = 0, group_end = 0;
  for (Index column = 0; column < layout.padded_columns; column += columns) {
    if (column == group_end) {
      read_group<Arithmetic, Decoder>(layout, product.tile + offset, group);
      offset += layout.header_bytes;
      group_end += layout.group_columns;
    }
    const PackedBlock<Arithmetic, Decoder> packed{product.tile + offset, layout.panel_bytes, group};
    offset += columns * layout.column_bytes;
    prefetcher.follow(offset);
    if (product.tokens <= streaming_tokens) {
      accumulate_all<Arithmetic, streaming_tokens>(packed, group, block, product.tokens);
    } else {
      accumulate_decoded<Arithmetic>({packed, block.steps}, group, block, product.tokens);
    }
    block.offset += Arithmetic::block_bytes(columns);
  }
}

template <int bits>
void multiply_integers(const TileProduct& product) {
  using Decoder = IntegerDecoder<bits>;
  if (product.block_columns) return multiply_tile<IntegerArithmetic<bits>, Decoder>(product);
  multiply_tile<FloatArithmetic, Decoder>(product);
}

inline void multiply(const TileProduct& product) {
  switch (product.layout.format.element) {
    case Element::int4:
      return multiply_integers<4>(product);
    case Element::int8:
      return multiply_integers<8>(product);
    case Element::float16:
      return multiply_tile<FloatArithmetic, FloatDecoder<Element::float16>>(product);
    case Element::bfloat16:
      return multiply_tile<FloatArithmetic, FloatDecoder<Element::bfloat16>>(product);
    case Element::float32:
      return multiply_tile<FloatArithmetic, FloatDecoder<Element::float32>>(product);
  }
}

}  // namespace moefuse::MOEFUSE_ISA
