// From Python values to the core's, checked against each other, and the call without the GIL.
#pragma once

#include <algorithm>

#include "model/moe.h"
#include "python/tensor.h"

namespace moefuse {

inline int torch_threads() {
  return std::clamp(nb::cast<int>(torch().get_num_threads()), 1, max_threads);
}

// Calls `function(pool, arguments...)`. The arguments are evaluated first, under the GIL.
template <class Function, class... Arguments>
void on_pool(int threads, Function function, const Arguments&... arguments) {
  const nb::gil_scoped_release released;
  ThreadPool::run(threads, [&](ThreadPool& pool) { function(pool, arguments...); });
}

// The same for `function(processor, arguments...)`.
template <class Function, class... Arguments>
void on_processor(const Kernels& kernels, int threads, Function function,
                  const Arguments&... arguments) {
  on_pool(threads, [&](ThreadPool& pool) {
    Scratch scratch;
    function(Processor{kernels, pool, scratch}, arguments...);
  });
}

// For the calls in which writing one tensor over another could lead out of bounds. Elsewhere that
// only spoils values.
inline void require_apart(nb::handle first, nb::handle second, const char* message) {
  const auto range_of = [](nb::handle tensor) {
    const auto start = reinterpret_cast<Index>(address_of(tensor));
    return Range{start, start + nb::cast<Index>(tensor.attr("nbytes"))};
  };
  const Range one = range_of(first), other = range_of(second);
  require(one.end <= other.begin || other.end <= one.begin, message);
}

inline nb::tuple fields_of(nb::handle value, std::size_t count, const char* message) {
  require(nb::isinstance<nb::tuple>(value) && nb::borrow<nb::tuple>(value).size() == count,
          message);
  return nb::borrow<nb::tuple>(value);
}

template <class Value>
const Value& instance(nb::handle value, const char* message) {
  require(nb::isinstance<Value>(value) && nb::inst_ready(value), message);
  return *nb::inst_ptr<Value>(value);
}

inline Matrix matrix_from(nb::handle value) {
  constexpr const char* form = "a matrix must be (layout, data, bias, int8_activations, order)";
  const nb::tuple fields = fields_of(value, 5, form);
  const Layout& layout = instance<Layout>(fields[0], form);
  require(nb::isinstance<nb::bool_>(fields[3]), form);
  const Tensor data("data", fields[1]);
  const Index experts = data.rows_of(layout.expert_bytes);
  Matrix matrix{
      layout, data.bytes(experts, layout.expert_bytes), experts, {}, fields[3].is(Py_True)};
  require(!matrix.int8_activations || takes_int8_activations(layout.format.element),
          "int8 activations need integer or fp4 weights");
  if (!fields[2].is_none()) {
    matrix.bias = Tensor("bias", fields[2]).input(experts, layout.parts * layout.rows);
  }
  if (!fields[4].is_none())
    matrix.order = Tensor("order", fields[4]).int32(experts, layout.columns);
  return matrix;
}

inline Matrix dense_from(nb::handle value) {
  const Matrix matrix = matrix_from(value);
  require(matrix.experts == 1 && matrix.layout.parts == 1, "a dense weight must be one matrix");
  return matrix;
}

inline Bank bank_from(nb::handle value) {
  constexpr const char* form = "a bank must be (gate_up, down, activation, expert_map)";
  const nb::tuple fields = fields_of(value, 4, form);
  const Bank bank{matrix_from(fields[0]), matrix_from(fields[1]),
                  instance<Activation>(fields[2], form),
                  fields[3].is_none() ? Indices{} : Tensor("expert_map", fields[3]).indices()};
  const Layout &first = bank.gate_up.layout, &second = bank.down.layout;
  require(first.rows == second.columns && first.columns == second.rows && second.parts == 1 &&
              bank.gate_up.experts == bank.down.experts,
          "down must be [E, H, I] where gate and up are [E, I, H]");
  require(!bank.down.order, "down's order must be folded into the rows of gate and up");
  return bank;
}

inline Index routed_experts(const Bank& bank) {
  return bank.expert_map.data ? bank.expert_map.size : bank.down.experts;
}

inline Router router_from(const Routing& rule, Index experts, nb::handle bias) {
  return {rule, experts, bias.is_none() ? nullptr : Tensor("bias", bias).float32(1, experts)};
}

}  // namespace moefuse
