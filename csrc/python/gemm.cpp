// Quantizing, routing and the GEMMs, as methods of an instruction set's kernels.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "gemm/rounding.h"
#include "python/arguments.h"
#include "python/bindings.h"

namespace moefuse {
namespace {

// Routing fewer logits than this takes less time than waking a thread.
constexpr Index fewest_shared_logits = 2048;

void call_round(const Kernels& kernels, nb::handle weights, Index columns, Index group_size,
                int bits, const std::vector<float>& fractions, float emphasis, nb::handle codes,
                nb::handle scales, nb::handle zeros) {
  const Tensor input("weights", weights);
  const Index rows = input.rows_of(columns);
  require(rows > 0 && 0 < group_size && group_size <= columns, "a group must fit in a row");
  require(2 <= bits && bits <= 8, "codes must have 2 to 8 bits");
  require(fractions.size() == 1 || fractions.size() == rounding_candidates,
          "there must be 1 or 32 candidate steps");
  require(std::ranges::all_of(fractions, [](float each) { return 0.25f <= each && each <= 4; }),
          "a candidate must be a quarter to four times the step that spans its group");
  require(0 <= emphasis && emphasis <= 1, "the emphasis must be 0 to 1");
  const Index groups = divide_up(columns, group_size);
  const Output steps = Tensor("scales", scales).output(rows, groups);
  require(bits_of(steps.type) == 16, "scales must have 16 bits");
  Rounding rule{
      (1 << bits) - 1.0f, !zeros.is_none(), steps.type, fractions.size() > 1, {}, emphasis};
  std::ranges::copy(fractions, rule.fractions);
  const Rounded out{Tensor("codes", codes).bytes(rows, columns), steps.data,
                    rule.has_zeros ? Tensor("zeros", zeros).bytes(rows, groups) : nullptr};
  on_processor(kernels, torch_threads(), round_weights, rule, input.input(rows, columns), rows,
               columns, group_size, out);
}

void call_route(const Kernels& kernels, nb::handle logits, Index experts, const Routing& rule,
                nb::handle bias, nb::handle weights, nb::handle ids) {
  const Router router = router_from(rule, experts, bias);
  const Tensor input("logits", logits);
  const Index tokens = input.rows_of(experts);
  float* shares = Tensor("weights", weights).float32(tokens, rule.top_k);
  std::int32_t* chosen = Tensor("ids", ids).int32(tokens, rule.top_k);
  require_apart(weights, ids, "weights and ids must not overlap");
  on_processor(kernels, input.size() < fewest_shared_logits ? 1 : torch_threads(), route, router,
               input.input(tokens, experts), tokens, shares, chosen);
}

void call_linear(const Kernels& kernels, nb::handle x, nb::handle weight, nb::handle out) {
  const Matrix matrix = dense_from(weight);
  const Layout& layout = matrix.layout;
  const Tensor input("x", x);
  const Index tokens = input.rows_of(layout.columns);
  const std::initializer_list<Projection> projection{
      {matrix, Tensor("out", out).output(tokens, layout.rows)}};
  on_processor(kernels, torch_threads(), project, projection, input.input(tokens, layout.columns),
               tokens);
}

void call_products(const Kernels& kernels, nb::handle x, nb::handle weight, nb::handle ids,
                   nb::handle out) {
  const Matrix matrix = matrix_from(weight);
  const Layout& layout = matrix.layout;
  require(layout.parts == 1, "the matrices must have one part");
  const Tensor input("x", x);
  const Index tokens = input.rows_of(layout.columns);
  if (tokens == 0) return;
  const Indices indices = Tensor("ids", ids).indices();
  require(indices.size == tokens, "each row of x must have one id");
  on_processor(kernels, torch_threads(), project_each, matrix, indices,
               input.input(tokens, layout.columns), tokens,
               Tensor("out", out).output(tokens, layout.rows));
}

void call_experts(const Kernels& kernels, nb::handle x, nb::handle fields, nb::handle weights,
                  nb::handle ids, nb::handle out) {
  const Bank bank = bank_from(fields);
  const Tensor input("x", x), chosen("ids", ids);
  const Index width = bank.down.layout.rows, tokens = input.rows_of(width);
  if (tokens == 0) return;
  const Indices indices = chosen.indices();
  const Index top_k = chosen.rows_of(tokens);
  const Choices choices{Tensor("weights", weights).input(tokens, top_k), indices, top_k};
  on_processor(kernels, torch_threads(), experts, bank, choices, input.input(tokens, width), tokens,
               Tensor("out", out).output(tokens, width));
}

void call_moe(const Kernels& kernels, nb::handle x, nb::handle fields, nb::handle logits,
              const Routing& rule, nb::handle bias, nb::handle out) {
  const Bank bank = bank_from(fields);
  const Router router = router_from(rule, routed_experts(bank), bias);
  const Tensor input("x", x);
  const Index width = bank.down.layout.rows, tokens = input.rows_of(width);
  on_processor(kernels, torch_threads(), moe, bank, router,
               Tensor("logits", logits).input(tokens, router.experts), input.input(tokens, width),
               tokens, Tensor("out", out).output(tokens, width));
}

// One stretch of the words for each thread.
std::uint32_t call_sum_words(const Kernels& kernels, nb::handle words) {
  constexpr Index row_bytes = read_streams * cache_line, row_words = row_bytes / 4;
  const Tensor input("words", words);
  const Range rows{0, input.rows_of(row_words)};
  const auto* data = reinterpret_cast<const Byte*>(input.int32(rows.size(), row_words));
  std::atomic<std::uint32_t> total = 0;
  on_pool(torch_threads(), [&](ThreadPool& pool) {
    pool.for_each(pool.size(), [&](Index task, int) {
      const Range own = rows.chunk(task, pool.size());
      total += kernels.sum_words(data + own.begin * row_bytes, own.size() * cache_line);
    });
  });
  return total;
}

}  // namespace

void bind_gemm(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Kernels>(module, "Kernels")
      .def("round", call_round, "weights"_a, "columns"_a, "group_size"_a, "bits"_a, "fractions"_a,
           "emphasis"_a, "codes"_a, "scales"_a, "zeros"_a.none())
      .def("route", call_route, "logits"_a, "experts"_a, "routing"_a, "bias"_a.none(), "weights"_a,
           "ids"_a)
      .def("sum_words", call_sum_words)
      .def("linear", call_linear)
      .def("products", call_products)
      .def("experts", call_experts)
      .def("moe", call_moe, "x"_a, "bank"_a, "logits"_a, "routing"_a, "bias"_a.none(), "out"_a);
  module.def("kernels_named", kernels_named, nb::rv_policy::reference);
  module.def("fastest_kernels", fastest_kernels);
  module.def("is_amx_withheld", is_amx_withheld);
}

}  // namespace moefuse
