// Unpacking a stack of matrices.
#include "gemm/unpacking.h"

#include "python/bindings.h"
#include "python/tensor.h"

namespace moefuse {
namespace {

// Each matrix is `height` x `width` words.
template <auto unpack>
void call_nibbles(nb::handle words, Index height, Index width, nb::handle codes) {
  const Tensor packed("words", words);
  const Index lines = packed.rows_of(width);
  require(height > 0 && lines % height == 0, "words must hold whole matrices");
  const auto* source = reinterpret_cast<const Byte*>(packed.int32(lines, width));
  Byte* target = Tensor("codes", codes).bytes(8 * lines, width);
  const nb::gil_scoped_release released;
  for (Index first = 0; first < lines; first += height) {
    unpack(source + 4 * first * width, height, width, target + 8 * first * width);
  }
}

bool call_unfold_zeros(nb::handle words, Index size, nb::handle codes, nb::handle zeros) {
  require(size > 0 && size % 32 == 0, "a group must fill whole words");
  const Tensor packed("words", words);
  const Index width = size / 32 * 5, groups = packed.rows_of(width);
  const auto* source = reinterpret_cast<const Byte*>(packed.int32(groups, width));
  Byte* target = Tensor("codes", codes).bytes(groups, size);
  Byte* points = Tensor("zeros", zeros).bytes(groups, 1);
  const nb::gil_scoped_release released;
  return unfold_zeros(source, groups, size, target, points);
}

void call_take_columns(nb::handle codes, nb::handle order, Index columns, nb::handle taken) {
  const Tensor given("codes", codes), orders("order", order);
  const Index lines = given.rows_of(columns), matrices = orders.rows_of(columns);
  require(matrices > 0 && lines % matrices == 0, "order must have a row for each matrix");
  const Byte* source = given.bytes(lines, columns);
  const std::int32_t* picks = orders.int32(matrices, columns);
  Byte* target = Tensor("taken", taken).bytes(lines, columns);
  const nb::gil_scoped_release released;
  for (Index matrix = 0, rows = lines / matrices; matrix < matrices; ++matrix) {
    const Index first = matrix * rows * columns;
    take_columns(source + first, picks + matrix * columns, rows, columns, target + first);
  }
}

}  // namespace

void bind_unpacking(nb::module_& module) {
  module.def("nibbles_along_rows", call_nibbles<nibbles_along_rows>);
  module.def("nibbles_across_rows", call_nibbles<nibbles_across_rows>);
  module.def("unfold_zeros", call_unfold_zeros);
  module.def("take_columns", call_take_columns);
}

}  // namespace moefuse
