// Activations in the form that a matrix's kernel reads: padded float32, blocks of int8, or digits.
#pragma once

#include <algorithm>
#include <cstring>

#include "gemm/gemm.h"

namespace moefuse {

struct Form {
  // `tokens` is about how many meet each tile.
  Form(const Kernels& kernels, const Matrix& matrix, Index tokens) {
    const Layout& layout = matrix.layout;
    const bool may_use_digits = layout.format.element == Element::fp4 && !layout.batch_invariant;
    if (may_use_digits && kernels.digits && tokens <= kernels.digits->most_tokens) {
      digits = kernels.digits;
    }
    // A block never crosses a group, so that one scale of each kind covers its integer sum.
    if (digits || matrix.int8_activations) {
      block_columns = std::min<Index>(layout.group_columns, column_alignment);
    }
  }

  bool operator==(const Form&) const = default;

  // The extra cache line keeps rows of a power of two from all falling in the same cache sets.
  Index row_bytes(const Layout& layout) const {
    return layout.padded_columns / column_alignment * run_bytes() + cache_line;
  }

  Index run_bytes() const {
    if (digits) return digits->run_bytes;
    if (!block_columns) return column_alignment * sizeof(float);
    return column_alignment / block_columns * (sizeof(BlockHeader) + block_columns);
  }

  const DigitKernels* digits = nullptr;
  int block_columns = 0;  // 0 for floats
};

class Operand {
 public:
  Operand(const Processor& processor, const Matrix& matrix, Index rows, Index tokens_per_tile)
      : form(processor.kernels, matrix, tokens_per_tile),
        kernels_(processor.kernels),
        columns_(matrix.layout.columns),
        run_bytes_(form.run_bytes()),
        row_bytes_(form.row_bytes(matrix.layout)),
        data_(processor.scratch.take<Byte>(rows * row_bytes_)) {}

  const Form form;

  Index runs() const { return divide_up(columns_, column_alignment); }
  const Byte* row(Index index) const { return data_.get() + index * row_bytes_; }

  // Sets one run of `column_alignment` columns. Any of `values` beyond the row's end become zero.
  void set(Index row, Index run, float* values) {
    const Index used = std::min<Index>(columns_ - run * column_alignment, column_alignment);
    std::fill(values + used, values + column_alignment, 0.0f);
    Byte* target = data_.get() + row * row_bytes_ + run * run_bytes_;
    if (form.block_columns) {
      (form.digits ? form.digits->write : kernels_.quantize)(values, form.block_columns, target);
    } else {
      std::memcpy(target, values, column_alignment * sizeof(float));
    }
  }

  // Sets a row from row `token` of `x`, whose columns are taken in `order` unless that is null.
  void fill(Index row, Input x, Index token, const std::int32_t* order) {
    fill(row, x, token, order, {0, runs()});
  }

  void fill(Index row, Input x, Index token, const std::int32_t* order, Range part) {
    x = x + token * columns_;
    for (Index run = part.begin; run < part.end; ++run) {
      const Index column = run * column_alignment;
      alignas(64) float values[column_alignment];
      const Index count = std::min<Index>(columns_ - column, column_alignment);
      if (!order) {
        kernels_.widen((x + column).data, x.type, count, values);
      } else if (x.type == Element::float32) {
        gather<std::uint32_t>(x, order + column, count, values);
      } else {
        gather<std::uint16_t>(x, order + column, count, values);
      }
      set(row, run, values);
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

  const Kernels& kernels_;
  Index columns_;
  Index run_bytes_, row_bytes_;
  Scratch::Buffer<Byte> data_;
};

}  // namespace moefuse
