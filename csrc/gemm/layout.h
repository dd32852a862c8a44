// Where each byte of a packed matrix lives.
//
// A panel is 16 rows, stored so that rows fall in a vector's lanes and no sum ever crosses lanes.
// For each group of columns it holds 16 scales, then 16 zero points, then the codes. Codes come in
// lines of one 32-bit word for each row: four int8 columns, or eight int4 columns with the first
// four in the low nibbles. Sixteen int6 columns take three lines: twelve in their bytes' low bits,
// and the last four cut up among the top two. FP4 lies as int4 does, and a line of FP8 is two
// columns, 16 bits for each row. Plain floats have no groups, and a line is one column.
//
// A panel's global scales, if any, follow it.
//
// A tile is four panels, which a kernel reads side by side. An expert is four *streams*, each with
// one panel of every tile, so that the processor's own prefetching carries on from tile to tile.
// With two parts, each tile of gate is followed by the same rows of up.
#pragma once

#include "types.h"

namespace moefuse {

constexpr int panel_rows = 16;
constexpr int tile_panels = 4;
constexpr int tile_rows = panel_rows * tile_panels;
// Columns are padded as rows are, so one tile's outputs are whole blocks of the next product.
constexpr int column_alignment = tile_rows;

struct Format {
  Element element;
  Index group_size;    // 0 for whole rows and for plain floats
  Element scale_type;  // ignored for plain floats
  bool has_zeros;
  bool has_global_scale = false;  // a float32 factor for each row of FP4
};

struct Layout {
  // Throws std::invalid_argument unless the kernels can run this matrix.
  Layout(Format format, Index parts, Index rows, Index columns);

  Format format;
  Index parts, rows, columns;  // without padding
  Index tiles;                 // of each part
  Index padded_columns;
  Index group_columns, groups;
  Index group_reciprocal;  // a column's group is `column / 16 * this >> 40`, with no slow division
  Index scale_bytes;       // of one scale
  Index header_bytes;      // a panel's scales and zero points for one group
  Index column_bytes;      // a panel's codes for one column
  Index panel_bytes;       // without global scales
  Index tile_step;         // from a panel to the next tile's
  Index stream_bytes, expert_bytes;
};

// Row-major [experts, parts, rows, columns or groups], with a byte for each code.
template <class Pointee>
struct Unpacked {
  Pointee *values, *scales, *zeros;
  Pointee* global_scales = nullptr;  // one for each row
};

class ThreadPool;

void pack(ThreadPool& pool, const Layout& layout, Index experts, Unpacked<const Byte> source,
          Byte* packed);
void unpack(ThreadPool& pool, const Layout& layout, Index experts, const Byte* packed,
            Unpacked<Byte> target);

}  // namespace moefuse
