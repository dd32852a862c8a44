// Activations in the form that a matrix's kernel reads: padded float32, or blocks of int8.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "gemm/gemm.h"

namespace moefuse {

inline BlockFormat block_format(const Matrix& matrix) {
  if (!matrix.int8_activations) return {};
  return {static_cast<int>(std::min<Index>(matrix.layout.group_columns, column_alignment)),
          matrix.layout.format.element == Element::fp4};
}

// Of `column_alignment` activations.
inline Index run_bytes(BlockFormat format) {
  if (!format.columns) return column_alignment * sizeof(float);
  return column_alignment / format.columns * (sizeof(BlockHeader) + format.columns);
}

// An odd number of cache lines keeps the rows from all falling in the same cache sets.
inline Index row_bytes(const Matrix& matrix) {
  const Index runs = matrix.layout.padded_columns / column_alignment;
  return (divide_up(runs * run_bytes(block_format(matrix)), cache_line) | 1) * cache_line;
}

// Threads may set any runs at once. `finish` comes after the last of them, and before any is read.
class Operand {
 public:
  Operand(const Processor& processor, const Matrix& matrix, Index rows)
      : format(block_format(matrix)),
        kernels_(processor.kernels),
        pool_(processor.pool),
        rows_(rows),
        columns_(matrix.layout.columns),
        run_bytes_(run_bytes(format)),
        row_bytes_(row_bytes(matrix)),
        data_(processor.scratch.take<Byte>(rows * row_bytes_)) {
    if (!format.columns) return;
    outliers_ = processor.scratch.take<Outlier>(rows * runs() * most_outliers);
    lists_ = processor.scratch.take<Outlier*>(rows * runs());
  }

  const BlockFormat format;

  Index runs() const { return divide_up(columns_, column_alignment); }
  Index stride() const { return row_bytes_; }
  const Byte* row(Index index) const { return data_.get() + index * row_bytes_; }
  const Outlier* outliers(Index row) const { return outlier_count_ ? lists_[row] : nullptr; }

  // Sets one run in each of `rows`, from an expert's hidden values, which it spoils.
  void set_hidden(Range rows, Index run, float (*values)[column_alignment]) {
    const Index used = std::min<Index>(columns_ - run * column_alignment, column_alignment);
    for (Index row = 0; row < rows.size(); ++row) {
      std::fill(values[row] + used, values[row] + column_alignment, 0.0f);
    }
    for (Index row = rows.begin; row < rows.end; row += Runs::most) {
      set(row, run, std::min<Index>(rows.end - row, Runs::most), values[row - rows.begin],
          /*is_hidden=*/true);
    }
  }

  // Sets a row from row `token` of `x`, whose columns are taken in `order` unless that is null.
  void fill(Index row, Input x, Index token, const std::int32_t* order) {
    fill(row, x, token, order, {0, runs()});
  }

  void fill(Index row, Input x, Index token, const std::int32_t* order, Range part) {
    x = x + token * columns_;
    for (Index run = part.begin; run < part.end; run += Runs::most) {
      const Index column = run * column_alignment,
                  runs = std::min<Index>(part.end - run, Runs::most);
      alignas(64) float values[Runs::most * column_alignment];
      const Index count = std::min(columns_ - column, runs * column_alignment);
      if (!order) {
        kernels_.widen((x + column).data, x.type, count, values);
      } else if (x.type == Element::float32) {
        gather<std::uint32_t>(x, order + column, count, values);
      } else {
        gather<std::uint16_t>(x, order + column, count, values);
      }
      std::fill(values + count, values + runs * column_alignment, 0.0f);
      set(row, run, runs, values, /*is_hidden=*/false);
    }
  }

  // Joins each row's outliers in the order of its runs, whichever threads found them.
  void finish() {
    if (outlier_count_ == 0) return;
    const Index tasks = divide_up(rows_, tile_tokens);
    pool_.for_each(tasks, [&](Index task, int) {
      const Range rows = Range{0, rows_}.chunk(task, tasks);
      for (Index row = rows.begin; row < rows.end; ++row) {
        Outlier** end = &lists_[row];
        for (Index run = 1; run < runs(); ++run) {
          while (*end) end = &(*end)->next;
          *end = lists_[run * rows_ + row];
        }
      }
    });
  }

 private:
  // Sets `count` runs from this one on: down its column if they are hidden, or else along its row.
  void set(Index row, Index run, Index count, float* values, bool is_hidden) {
    Runs runs;
    runs.values = values;
    runs.count = static_cast<int>(count);
    runs.is_hidden = is_hidden;
    runs.blocks = data_.get() + row * row_bytes_ + run * run_bytes_;
    runs.stride = is_hidden ? row_bytes_ : run_bytes_;
    if (format.columns) kernels_.quantize(format, runs);
    for (Index each = 0; each < count; ++each, ++(is_hidden ? row : run)) {
      if (format.columns) {
        const std::span found(runs.outliers[each], runs.outlier_counts[each]);
        lists_[run * rows_ + row] = found.empty() ? nullptr : list_of(found, run);
      } else {
        std::memcpy(runs.blocks + each * runs.stride, values + each * column_alignment,
                    column_alignment * sizeof(float));
      }
    }
  }

  Outlier* list_of(std::span<const Outlier> found, Index run) {
    Outlier* place =
        &outliers_[__atomic_fetch_add(&outlier_count_, std::ssize(found), __ATOMIC_RELAXED)];
    Outlier* list = nullptr;
    for (const Outlier& each : found) {
      *place = {each.value, static_cast<std::int32_t>(run * column_alignment + each.column), list};
      list = place++;
    }
    return list;
  }

  // An index outside the row gives all ones, which is NaN in every type.
  template <class Bits>
  void gather(Input row, const std::int32_t* order, Index count, float* values) const {
    Bits picked[Runs::most * column_alignment];
    for (Index column = 0; column < count; ++column) {
      const Index source = static_cast<std::uint32_t>(order[column]);
      Bits bits = ~Bits{};
      if (source < columns_) std::memcpy(&bits, row.data + source * sizeof bits, sizeof bits);
      picked[column] = bits;
    }
    kernels_.widen(reinterpret_cast<const Byte*>(picked), row.type, count, values);
  }

  const Kernels& kernels_;
  ThreadPool& pool_;
  Index rows_, columns_;
  Index run_bytes_, row_bytes_;
  Scratch::Buffer<Byte> data_;
  // Room for the worst case, filled from the front, so that the rest is never paged in.
  Scratch::Buffer<Outlier> outliers_;
  Scratch::Buffer<Outlier*> lists_;  // [runs, rows]; once finished, the first run's are whole rows'
  alignas(cache_line) Index outlier_count_ = 0;
};

}  // namespace moefuse
