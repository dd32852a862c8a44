#include "gemm/unpacking.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace moefuse {
namespace {

// Every processor that we build for has vectors of this size.
constexpr Index side = 16;
using Bytes [[gnu::vector_size(side)]] = Byte;
using Words [[gnu::vector_size(side)]] = std::uint32_t;
using Longs [[gnu::vector_size(side)]] = std::uint64_t;

// Rows are often a power of two apart and share cache sets, so work goes in blocks of whole lines.
constexpr Index line = cache_line;

// How many of `size` things lie before an edge that is `left` away. Inside a matrix that is all of
// them, and knowing it while compiling keeps a square in registers.
struct Inside {
  static constexpr Index fit(Index size, Index) { return size; }
};
struct AtEdge {
  static constexpr Index fit(Index size, Index left) { return std::clamp<Index>(left, 0, size); }
};

[[gnu::always_inline]] inline Bytes load(const Byte* source, Index count) {
  Bytes bytes = {};
  std::memcpy(&bytes, source, count);
  return bytes;
}

[[gnu::always_inline]] inline void store(Byte* target, Bytes bytes, Index count) {
  std::memcpy(target, &bytes, count);
}

template <int half>
Bytes interleave(Bytes a, Bytes b) {
  constexpr int first = 8 * half;
  return Bytes{a[first],     b[first],     a[first + 1], b[first + 1], a[first + 2], b[first + 2],
               a[first + 3], b[first + 3], a[first + 4], b[first + 4], a[first + 5], b[first + 5],
               a[first + 6], b[first + 6], a[first + 7], b[first + 7]};
}

template <int half>
Words interleave(Words a, Words b) {
  return Words{a[2 * half], b[2 * half], a[2 * half + 1], b[2 * half + 1]};
}

// Each round of perfect shuffles moves one bit of the row's number into the column's.
template <class Vector, int size>
[[gnu::always_inline]] inline void transpose(Vector (&rows)[size]) {
#pragma GCC unroll 4
  for (int round = 1; round < size; round *= 2) {
    Vector shuffled[size];
#pragma GCC unroll 8
    for (int row = 0; row < size / 2; ++row) {
      shuffled[2 * row] = interleave<0>(rows[row], rows[row + size / 2]);
      shuffled[2 * row + 1] = interleave<1>(rows[row], rows[row + size / 2]);
    }
#pragma GCC unroll 16
    for (int row = 0; row < size; ++row) rows[row] = shuffled[row];
  }
}

// Calls `body(row, column, place)` for each square of `step`, finishing a block before the next.
// `body` is a copy, which the compiler knows that no store of a byte can change.
template <Index step, Index block, class Body>
[[gnu::flatten]] void for_each_square(Index rows, Index columns, const Body body) {
  for (Index top = 0; top < rows; top += block) {
    for (Index left = 0; left < columns; left += block) {
      const auto walk = [&](auto place) {
        for (Index row = 0; row < place.fit(block, rows - top); row += step) {
          for (Index column = 0; column < place.fit(block, columns - left); column += step) {
            body(top + row, left + column, place);
          }
        }
      };
      if (top + block <= rows && left + block <= columns) {
        walk(Inside{});
      } else {
        walk(AtEdge{});
      }
    }
  }
}

// Ten bytes to sixteen 5-bit fields. Each step moves the upper half of every run to its place.
Bytes spread_fives(const Byte* source) {
  std::uint64_t first, last;
  std::memcpy(&first, source, 8);
  std::memcpy(&last, source + 2, 8);
  Longs runs = {first, last >> 24};
  runs = (runs & 0x00000000000FFFFF) | (runs << 12 & 0x000FFFFF00000000);
  runs = (runs & 0x000003FF000003FF) | (runs << 6 & 0x03FF000003FF0000);
  return Bytes((runs & 0x001F001F001F001F) | (runs << 3 & 0x1F001F001F001F00));
}

Bytes lesser(Bytes a, Bytes b) { return a < b ? a : b; }

Byte least(Bytes bytes) {
  bytes = lesser(bytes, Bytes(Longs{Longs(bytes)[1], 0}));
  for (int shift : {32, 16, 8}) bytes = lesser(bytes, Bytes(Longs(bytes) >> shift));
  return bytes[0];
}

}  // namespace

void nibbles_along_rows(const Byte* source, Index words, Index rows, Byte* codes) {
  for_each_square<4, line / 4>(rows, words, [=](Index row, Index word, auto place) {
    const Index height = place.fit(4, rows - row), width = place.fit(4, words - word);
    Words square[4] = {};
    for (Index each = 0; each < width; ++each) {
      square[each] = Words(load(source + 4 * ((word + each) * rows + row), 4 * height));
    }
    transpose(square);
    for (Index each = 0; each < height; ++each) {
      const Bytes low = Bytes(square[each]) & 0xF, high = Bytes(square[each] >> 4) & 0xF;
      Byte* target = codes + 8 * ((row + each) * words + word);
      store(target, interleave<0>(low, high), place.fit(side, 8 * width));
      if (width > 2) store(target + side, interleave<1>(low, high), 8 * width - side);
    }
  });
}

void nibbles_across_rows(const Byte* source, Index columns, Index words, Byte* codes) {
  const Index bytes = 4 * words;
  for_each_square<side, line>(bytes, columns, [=](Index byte, Index column, auto place) {
    const Index height = place.fit(side, bytes - byte), width = place.fit(side, columns - column);
    Bytes square[side] = {};
    for (Index each = 0; each < width; ++each) {
      square[each] = load(source + (column + each) * bytes + byte, height);
    }
    transpose(square);
    for (Index each = 0; each < height; ++each) {
      const Index row = 2 * byte + each / 4 * 8 + each % 2 * 4 + each % 4 / 2;
      Byte* target = codes + row * columns + column;
      store(target, square[each] & 0xF, width);
      store(target + 2 * columns, square[each] >> 4, width);
    }
  });
}

bool unfold_zeros(const Byte* source, Index groups, Index size, Byte* codes, Byte* zeros) {
  constexpr Byte zero = 16;
  Bytes seen = {};
  for (Index group = 0; group < groups; ++group, codes += size) {
    Bytes lows = Bytes{} + zero;
    for (Index at = 0; at < size; at += side, source += 10) {
      const Bytes fields = spread_fives(source);
      store(codes + at, fields, side);
      lows = lesser(lows, fields);
    }
    const Byte lowest = least(lows), point = zero - lowest;
    for (Index at = 0; at < size; at += side) {
      const Bytes narrow = load(codes + at, side) - lowest;
      store(codes + at, narrow, side);
      seen |= narrow | point;
    }
    zeros[group] = point;
  }
  return least(~seen) >= 0xF0;
}

// Sixteen rows at a time are turned, so that a column is one vector.
void take_columns(const Byte* source, const std::int32_t* order, Index rows, Index columns,
                  Byte* target) {
  const std::vector<std::int32_t> checked(order, order + columns);
  require(std::ranges::all_of(checked, [&](Index pick) { return 0 <= pick && pick < columns; }),
          "order must hold columns of the codes");
  std::vector<Byte> buffer(divide_up(columns, side) * side * side);
  const std::int32_t* picks = checked.data();
  Byte* turned = buffer.data();
  for (Index top = 0; top < rows; top += side) {
    for_each_square<side, side>(
        std::min(rows - top, side), columns, [=](Index, Index column, auto place) {
          Bytes square[side] = {};
          for (Index row = 0; row < place.fit(side, rows - top); ++row) {
            square[row] =
                load(source + (top + row) * columns + column, place.fit(side, columns - column));
          }
          transpose(square);
          for (Index each = 0; each < side; ++each)
            store(turned + (column + each) * side, square[each], side);
        });
    for_each_square<side, side>(
        std::min(rows - top, side), columns, [=](Index, Index column, auto place) {
          const Index width = place.fit(side, columns - column);
          Bytes square[side] = {};
          for (Index each = 0; each < width; ++each) {
            square[each] = load(turned + picks[column + each] * side, side);
          }
          transpose(square);
          for (Index row = 0; row < place.fit(side, rows - top); ++row) {
            store(target + (top + row) * columns + column, square[row], width);
          }
        });
  }
}

}  // namespace moefuse
