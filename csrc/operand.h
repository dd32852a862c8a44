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

  // Sets a row from the same row of `x`.
  void fill(Index row, Input x) {
    for (Index column = 0; column < columns_; column += column_alignment) {
      alignas(64) float values[column_alignment];
      const Index count = std::min<Index>(columns_ - column, column_alignment);
      kernels_.widen((x + (row * columns_ + column)).data, x.type, count, values);
      set(row, column / column_alignment, values);
    }
  }

 private:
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
