#include "gemm/layout.h"

#include <algorithm>
#include <cstring>

#include "threads/thread_pool.h"

namespace moefuse {
namespace {

constexpr Index largest_side = Index{1} << 24;
constexpr int longest_run = 32;

constexpr int line_bytes = panel_rows * 4;

// The two directions of one walk over the layout.
struct Packing {
  using Plain = const Byte;
  using Packed = Byte;

  static void clear(Packed* packed, Index bytes) { std::memset(packed, 0, bytes); }
  static void copy(Plain* plain, Packed* packed, Index bytes) { std::memcpy(packed, plain, bytes); }
  static void copy_nibbles(Plain* plain, Packed* packed) {
    std::uint32_t quads[2];
    std::memcpy(quads, plain, sizeof quads);
    const std::uint32_t word = quads[0] | quads[1] << 4;
    std::memcpy(packed, &word, sizeof word);
  }
  static void copy_sixes(Plain* plain, Packed* packed) {
    std::uint32_t quads[4];
    std::memcpy(quads, plain, sizeof quads);
    // Less 96, without a borrow from a padding byte.
    for (std::uint32_t& quad : quads) quad = (quad ^ 0x20202020) & 0x3F3F3F3F;
    for (int line = 0; line < 3; ++line) {
      const std::uint32_t word = quads[line] | (quads[3] << (6 - 2 * line) & 0xC0C0C0C0);
      std::memcpy(packed + line * line_bytes, &word, sizeof word);
    }
  }
  template <class Move>
  static void with_padding(Plain* plain, Index bytes, Move move) {
    Byte padded[longest_run * sizeof(float)] = {};
    std::memcpy(padded, plain, bytes);
    move(padded);
  }
};

struct Unpacking {
  using Plain = Byte;
  using Packed = const Byte;

  static void clear(Packed*, Index) {}
  static void copy(Plain* plain, Packed* packed, Index bytes) { std::memcpy(plain, packed, bytes); }
  static void copy_nibbles(Plain* plain, Packed* packed) {
    std::uint32_t word;
    std::memcpy(&word, packed, sizeof word);
    const std::uint32_t quads[2] = {word & 0x0F0F0F0F, word >> 4 & 0x0F0F0F0F};
    std::memcpy(plain, quads, sizeof quads);
  }
  static void copy_sixes(Plain* plain, Packed* packed) {
    std::uint32_t quads[4] = {};
    for (int line = 0; line < 3; ++line) {
      std::uint32_t word;
      std::memcpy(&word, packed + line * line_bytes, sizeof word);
      quads[line] = word & 0x3F3F3F3F;
      quads[3] |= (word & 0xC0C0C0C0) >> (6 - 2 * line);
    }
    for (std::uint32_t& quad : quads) quad += 0x01010101 * 96;
    std::memcpy(plain, quads, sizeof quads);
  }
  template <class Move>
  static void with_padding(Plain* plain, Index bytes, Move move) {
    Byte padded[longest_run * sizeof(float)];
    move(padded);
    std::memcpy(plain, padded, bytes);
  }
};

// An element's smallest group.
constexpr int run_columns_of(Element element) { return element == Element::fp4 ? 16 : longest_run; }

// Moves a run of one row's values, a word to or from each line.
template <class Direction, Element element>
void move_run(typename Direction::Plain* plain, typename Direction::Packed* lines, Index row) {
  constexpr int bits = bits_of(element), run_columns = run_columns_of(element);
  if constexpr (bits == 6) {
    for (int column = 0; column < run_columns; column += 16, lines += 3 * line_bytes) {
      Direction::copy_sixes(plain + column, lines + row * 4);
    }
    return;
  }
  constexpr int word_bytes = bits == 16 || element == Element::fp8 ? 2 : 4;
  for (int line = 0; line < run_columns * bits / 8 / word_bytes; ++line) {
    auto* word = lines + (line * panel_rows + row) * word_bytes;
    if constexpr (bits == 4) {
      Direction::copy_nibbles(plain + line * 2 * word_bytes, word);
    } else {
      Direction::copy(plain + line * word_bytes, word, word_bytes);
    }
  }
}

// One value of each row, between rows `stride` values apart and a dense run. With the size known
// to the compiler, each copy is one move.
template <class Direction, int bytes>
void move_header(typename Direction::Plain* plain, Index stride, Index rows,
                 typename Direction::Packed* packed) {
  for (Index row = 0; row < rows; ++row) {
    Direction::copy(plain + row * stride * bytes, packed + row * bytes, bytes);
  }
}

// `layout` is a copy, which the compiler knows that no store of a byte can change.
template <class Direction, Element element>
void move_panel(const Layout layout, Unpacked<typename Direction::Plain> plain, Index first_row,
                Index rows, typename Direction::Packed* packed) {
  constexpr Index value_bytes = divide_up(bits_of(element), 8);
  constexpr Index run_columns = run_columns_of(element);
  const Index scale_bytes = layout.scale_bytes;
  const auto move_scales = scale_bytes == 1   ? move_header<Direction, 1>
                           : scale_bytes == 2 ? move_header<Direction, 2>
                                              : move_header<Direction, 4>;
  Direction::clear(packed, layout.panel_bytes);
  for (Index column = 0; column < layout.columns; column += run_columns) {
    if (layout.header_bytes && column % layout.group_columns == 0) {
      const Index group = first_row * layout.groups + column / layout.group_columns;
      move_scales(plain.scales + group * scale_bytes, layout.groups, rows, packed);
      if (layout.format.has_zeros) {
        move_header<Direction, 1>(plain.zeros + group, layout.groups, rows,
                                  packed + panel_rows * scale_bytes);
      }
      packed += layout.header_bytes;
    }
    const Index columns_left = layout.columns - column;
    for (Index row = 0; row < rows; ++row) {
      auto* values = plain.values + ((first_row + row) * layout.columns + column) * value_bytes;
      __builtin_prefetch(values + 256);  // sixteen rows at once are too many for the hardware
      const auto move = [&](auto* run) { move_run<Direction, element>(run, packed, row); };
      if (columns_left >= run_columns) {
        move(values);
      } else {
        Direction::with_padding(values, columns_left * value_bytes, move);
      }
    }
    packed += run_columns * layout.column_bytes;
  }
}

template <class Direction>
auto panel_mover(Element element) {
  if (element == Element::int4) return move_panel<Direction, Element::int4>;
  if (element == Element::int6) return move_panel<Direction, Element::int6>;
  if (element == Element::int8) return move_panel<Direction, Element::int8>;
  if (element == Element::fp4) return move_panel<Direction, Element::fp4>;
  if (element == Element::fp8) return move_panel<Direction, Element::fp8>;
  if (element == Element::float32) return move_panel<Direction, Element::float32>;
  return move_panel<Direction, Element::float16>;  // bfloat16 moves alike
}

template <class Direction>
void move_matrices(ThreadPool& pool, const Layout& layout, Index experts,
                   Unpacked<typename Direction::Plain> plain, typename Direction::Packed* packed) {
  const auto move = panel_mover<Direction>(layout.format.element);
  pool.for_each(experts * layout.tiles * layout.parts * tile_panels, [&](Index panel, int) {
    const Index part = panel / tile_panels % layout.parts;
    const Index tile = panel / tile_panels / layout.parts % layout.tiles;
    const Index expert = panel / tile_panels / layout.parts / layout.tiles;
    const Index place = panel % tile_panels, row = tile * tile_rows + place * panel_rows;
    const Index first_row = (expert * layout.parts + part) * layout.rows + row;
    const Index rows = std::clamp<Index>(layout.rows - row, 0, panel_rows);
    auto* target = packed + expert * layout.expert_bytes + place * layout.stream_bytes +
                   (tile * layout.parts + part) * layout.tile_step;
    move(layout, plain, first_row, rows, target);
    if (!layout.format.has_global_scale) return;
    auto* scales = target + layout.panel_bytes;
    Direction::clear(scales, panel_rows * sizeof(float));
    if (rows == 0) return;
    Direction::copy(plain.global_scales + first_row * sizeof(float), scales, rows * sizeof(float));
  });
}

void check_format(const Format& format, Index columns) {
  const Element element = format.element, scale_type = format.scale_type;
  const Index group_size = format.group_size;
  require(element != Element::e8m0, "E8M0 is only for scales");
  require(!format.has_zeros || element == Element::int4 || element == Element::int8,
          "only int4 and int8 take zero points");
  require(!format.has_global_scale || element == Element::fp4, "only fp4 takes a global scale");
  if (is_plain_float(element)) return require(!group_size, "plain floats take no groups");
  if (element == Element::fp4) {
    return require((scale_type == Element::fp8 && group_size == 16) ||
                       (scale_type == Element::e8m0 && group_size == 32),
                   "fp4 takes E4M3 scales in groups of 16, or E8M0 scales in groups of 32");
  }
  require(is_plain_float(scale_type), "integers and fp8 take scales of 16 or 32 bits");
  require(group_size == 32 || (0 <= group_size && group_size < columns && group_size % 64 == 0),
          "group_size must be 32, a multiple of 64 that is less than a row, or 0 for whole rows");
}

}  // namespace

Layout::Layout(Format format, Index parts, Index rows, Index columns)
    : format(format), parts(parts), rows(rows), columns(columns) {
  const Index group_size = format.group_size;
  require(parts == 1 || parts == 2, "a matrix must have one or two parts");
  require(0 < rows && rows <= largest_side && 0 < columns && columns <= largest_side,
          "a matrix must have 1 to 16,777,216 rows and columns");
  check_format(format, columns);

  tiles = divide_up(rows, tile_rows);
  padded_columns = divide_up(columns, column_alignment) * column_alignment;
  group_columns = group_size ? group_size : padded_columns;
  groups = divide_up(columns, group_columns);
  group_reciprocal = divide_up(Index{1} << 40, group_columns / 16);
  scale_bytes = is_plain_float(format.element) ? 0 : bits_of(format.scale_type) / 8;
  header_bytes = panel_rows * (scale_bytes + format.has_zeros);
  column_bytes = panel_rows * bits_of(format.element) / 8;
  panel_bytes =
      divide_up(padded_columns, group_columns) * header_bytes + padded_columns * column_bytes;
  tile_step = panel_bytes + format.has_global_scale * panel_rows * sizeof(float);
  stream_bytes = tiles * parts * tile_step;
  expert_bytes = tile_panels * stream_bytes;
}

void pack(ThreadPool& pool, const Layout& layout, Index experts, Unpacked<const Byte> source,
          Byte* packed) {
  move_matrices<Packing>(pool, layout, experts, source, packed);
}

void unpack(ThreadPool& pool, const Layout& layout, Index experts, const Byte* packed,
            Unpacked<Byte> target) {
  move_matrices<Unpacking>(pool, layout, experts, target, packed);
}

}  // namespace moefuse
