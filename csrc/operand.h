// Activations in the form that a matrix's kernel reads: padded float32, or blocks of int8.
#pragma once

#include <algorithm>
#include <cstring>

#include "products.h"

namespace moefuse {

class Operand {
 public:
  Operand(const Processor& processor, const Matrix& matrix, Index rows)
      : kernels_(processor.kernels),
        columns_(matrix.layout.columns),
        block_columns_(block_columns(matrix)),
        run_bytes_(run_bytes(matrix)),
        row_bytes_(row_bytes(matrix)),
        data_(processor.scratch.take<Byte>(rows * row_bytes_)) {}

  // A block never crosses a group, so that one scale of each kind covers its integer sum.
  static int block_columns(const Matrix& matrix) {
    if (!matrix.int8_activations) return 0;
    return static_cast<int>(std::min<Index>(matrix.layout.group_columns, column_alignment));
  }

  // The extra cache line keeps rows of a power of two from all falling in the same cache sets.
  static Index row_bytes(const Matrix& matrix) {
    return matrix.layout.padded_columns / column_alignment * run_bytes(matrix) + 64;
  }

  const Byte* row(Index index) const { return data_.get() + index * row_bytes_; }

  // Sets one run of `column_alignment` columns. Any of `values` beyond the row's end become zero.
  void set(Index row, Index run, float* values) {
    const Index used = std::min<Index>(columns_ - run * column_alignment, column_alignment);
    std::fill(values + used, values + column_alignment, 0.0f);
    Byte* target = data_.get() + row * row_bytes_ + run * run_bytes_;
    if (block_columns_) {
      kernels_.quantize(values, block_columns_, target);
    } else {
      std::memcpy(target, values, column_alignment * sizeof(float));
    }
  }

  // Sets a row from row `token` of `x`, whose columns are taken in `order` unless that is null.
  void fill(Index row, Input x, Index token, const std::int32_t* order) {
    x = x + token * columns_;
    for (Index column = 0; column < columns_; column += column_alignment) {
      alignas(64) float values[column_alignment];
      const Index count = std::min<Index>(columns_ - column, column_alignment);
      if (!order) {
        kernels_.widen((x + column).data, x.type, count, values);
      } else if (x.type == Element::float32) {
        gather<std::uint32_t>(x, order + column, count, values);
      } else {
        gather<std::uint16_t>(x, order + column, count, values);
      }
      set(row, column / column_alignment, values);
    }
  }

 private:
  // An index outside the row gives all ones, which is NaN in every type.
  template <class Bits>
  void gather(Input row, const std::int32_t* order, Index count, float* values) const {
    Bits picked[column_alignment];
    for (Index column = 0; column < count; ++column) {
      const Index source = static_cast<std::uint32_t>(order[column]);
      Bits bits = ~Bits{};
      if (source < columns_) std::memcpy(&bits, row.data + source * sizeof bits, sizeof bits);
      picked[column] = bits;
    }
    kernels_.widen(reinterpret_cast<const Byte*>(picked), row.type, count, values);
  }

  static Index run_bytes(const Matrix& matrix) {
    const int block = block_columns(matrix);
    return block ? column_alignment / block * (sizeof(BlockHeader) + block)
                 : column_alignment * sizeof(float);
  }

  const Kernels& kernels_;
  Index columns_;
  int block_columns_;
  Index run_bytes_, row_bytes_;
  Scratch::Buffer<Byte> data_;
};

}  // namespace moefuse
