// The Python face of the core: checks every buffer against the sizes in use, then drops the GIL.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "parallel.h"
#include "products.h"
#include "tensor.h"

namespace moefuse {
namespace {

using namespace nb::literals;

int threads() { return std::clamp(nb::cast<int>(torch().get_num_threads()), 1, max_threads); }

template <class Enum>
Enum numbered(int position, Enum last) {
  require(0 <= position && position <= static_cast<int>(last), "a choice is out of range");
  return static_cast<Enum>(position);
}

// Packed data, its bias or None, and whether activations become int8.
Matrix matrix_from(const nb::tuple& fields) {
  require(fields.size() == 4 && nb::isinstance<Layout>(fields[0]),
          "a matrix must be (layout, data, bias, int8_activations)");
  const Layout& layout = nb::cast<const Layout&>(fields[0]);
  const Tensor data("data", fields[1]);
  const Index experts = data.rows_of(layout.expert_bytes);
  Matrix matrix{
      layout, data.bytes(experts, layout.expert_bytes), experts, {}, fields[3].is(Py_True)};
  require(!matrix.int8_activations || is_integer(layout.format.element),
          "int8 activations need integer weights");
  if (!fields[2].is_none()) {
    matrix.bias = Tensor("bias", fields[2]).input(experts, layout.parts * layout.rows);
  }
  return matrix;
}

Bank bank_from(const nb::tuple& gate_up, const nb::tuple& down, const Activation& activation,
               nb::handle expert_map) {
  const Bank bank{matrix_from(gate_up), matrix_from(down), activation,
                  expert_map.is_none() ? Indices{} : Tensor("expert_map", expert_map).indices()};
  const Layout &first = bank.gate_up.layout, &second = bank.down.layout;
  require(first.rows == second.columns && first.columns == second.rows && second.parts == 1 &&
              bank.gate_up.experts == bank.down.experts,
          "down must be [E, H, I] where gate and up are [E, I, H]");
  return bank;
}

Router router_from(const Routing& rule, Index experts, nb::handle bias) {
  return {rule, experts, bias.is_none() ? nullptr : Tensor("bias", bias).float32(1, experts)};
}

Unpacked<Byte> unpacked_from(const Layout& layout, Index experts, nb::handle values,
                             nb::handle scales, nb::handle zeros) {
  const Format& format = layout.format;
  const Index rows = experts * layout.parts * layout.rows;
  if (!is_integer(format.element)) {
    return {Tensor("values", values).floats(format.element, rows, layout.columns), {}, {}};
  }
  return {Tensor("values", values).bytes(rows, layout.columns),
          Tensor("scales", scales).floats(format.scale_type, rows, layout.groups),
          format.has_zeros ? Tensor("zeros", zeros).bytes(rows, layout.groups) : nullptr};
}

// Its arguments are evaluated first, while this thread still holds the GIL.
template <class Function, class... Arguments>
void without_gil(Function function, const Arguments&... arguments) {
  const nb::gil_scoped_release released;
  function(arguments...);
}

void bind_pack(const Layout& layout, nb::handle values, nb::handle scales, nb::handle zeros,
               nb::handle packed) {
  const Tensor data("data", packed);
  const Index experts = data.rows_of(layout.expert_bytes);
  const auto plain = unpacked_from(layout, experts, values, scales, zeros);
  without_gil(pack, layout, experts, Unpacked<const Byte>{plain.values, plain.scales, plain.zeros},
              data.bytes(experts, layout.expert_bytes), threads());
}

void bind_unpack(const Layout& layout, nb::handle values, nb::handle scales, nb::handle zeros,
                 nb::handle packed) {
  const Tensor data("data", packed);
  const Index experts = data.rows_of(layout.expert_bytes);
  without_gil(unpack, layout, experts, data.bytes(experts, layout.expert_bytes),
              unpacked_from(layout, experts, values, scales, zeros), threads());
}

void bind_route(const Kernels& kernels, nb::handle logits, Index experts, const Routing& rule,
                nb::handle bias, nb::handle weights, nb::handle ids) {
  const Router router = router_from(rule, experts, bias);
  const Tensor input("logits", logits);
  const Index tokens = input.rows_of(experts);
  without_gil(route, Processor{kernels, threads()}, router, input.input(tokens, experts), tokens,
              Tensor("weights", weights).float32(tokens, rule.top_k),
              Tensor("ids", ids).int32(tokens, rule.top_k));
}

void bind_linear(const Kernels& kernels, nb::handle x, const nb::tuple& weight, nb::handle out) {
  const Matrix matrix = matrix_from(weight);
  const Layout& layout = matrix.layout;
  require(matrix.experts == 1 && layout.parts == 1, "a dense weight must be a single matrix");
  const Tensor input("x", x);
  const Index tokens = input.rows_of(layout.columns);
  without_gil(linear, Processor{kernels, threads()}, matrix, input.input(tokens, layout.columns),
              tokens, Tensor("out", out).output(tokens, layout.rows));
}

void bind_experts(const Kernels& kernels, nb::handle x, const nb::tuple& gate_up,
                  const nb::tuple& down, const Activation& activation, nb::handle expert_map,
                  nb::handle weights, nb::handle ids, nb::handle out) {
  const Bank bank = bank_from(gate_up, down, activation, expert_map);
  const Tensor input("x", x), chosen("ids", ids);
  const Index width = bank.down.layout.rows, tokens = input.rows_of(width);
  if (tokens == 0) return;
  const Indices indices = chosen.indices();
  const Index top_k = chosen.rows_of(tokens);
  const Choices choices{Tensor("weights", weights).input(tokens, top_k), indices, top_k};
  without_gil(experts, Processor{kernels, threads()}, bank, choices, input.input(tokens, width),
              tokens, Tensor("out", out).output(tokens, width));
}

void bind_moe(const Kernels& kernels, nb::handle x, const nb::tuple& gate_up, const nb::tuple& down,
              const Activation& activation, nb::handle expert_map, nb::handle logits,
              const Routing& rule, nb::handle bias, nb::handle out) {
  const Bank bank = bank_from(gate_up, down, activation, expert_map);
  const Index routed = bank.expert_map.data ? bank.expert_map.size : bank.down.experts;
  const Router router = router_from(rule, routed, bias);
  const Tensor input("x", x);
  const Index width = bank.down.layout.rows, tokens = input.rows_of(width);
  without_gil(moe, Processor{kernels, threads()}, bank, router,
              Tensor("logits", logits).input(tokens, routed), input.input(tokens, width), tokens,
              Tensor("out", out).output(tokens, width));
}

void construct_layout(Layout* self, int element, Index group_size, int scale_type, bool has_zeros,
                      Index parts, Index rows, Index columns) {
  const Format format{numbered(element, Element::float32), group_size,
                      numbered(scale_type, Element::float32), has_zeros};
  new (self) Layout(format, parts, rows, columns);
}

void construct_routing(Routing* self, int top_k, int scoring, bool renormalize, int groups,
                       int top_groups, int group_score, float routed_scale) {
  new (self)
      Routing{top_k,      numbered(scoring, Routing::Scoring::sigmoid),         renormalize, groups,
              top_groups, numbered(group_score, Routing::GroupScore::top2_sum), routed_scale};
}

void construct_activation(Activation* self, int kind, float limit, float alpha) {
  new (self) Activation{numbered(kind, Activation::Kind::gpt_oss), limit, alpha};
}

}  // namespace
}  // namespace moefuse

NB_MODULE(_core, module) {
  using namespace moefuse;
  torch();
  // Python caches these small values for the life of the process.
  nb::set_leak_warnings(false);

  nb::class_<Layout>(module, "Layout")
      .def("__init__", construct_layout)
      .def_ro("groups", &Layout::groups)
      .def_ro("expert_bytes", &Layout::expert_bytes)
      .def("pack", bind_pack, "values"_a, "scales"_a.none(), "zeros"_a.none(), "data"_a)
      .def("unpack", bind_unpack, "values"_a, "scales"_a.none(), "zeros"_a.none(), "data"_a);
  nb::class_<Routing>(module, "Routing").def("__init__", construct_routing);
  nb::class_<Activation>(module, "Activation").def("__init__", construct_activation);
  nb::class_<Kernels>(module, "Kernels")
      .def("route", bind_route, "logits"_a, "experts"_a, "routing"_a, "bias"_a.none(), "weights"_a,
           "ids"_a)
      .def("linear", bind_linear)
      .def("experts", bind_experts, "x"_a, "gate_up"_a, "down"_a, "activation"_a,
           "expert_map"_a.none(), "weights"_a, "ids"_a, "out"_a)
      .def("moe", bind_moe, "x"_a, "gate_up"_a, "down"_a, "activation"_a, "expert_map"_a.none(),
           "logits"_a, "routing"_a, "bias"_a.none(), "out"_a);
  module.def("kernels_named", kernels_named, nb::rv_policy::reference);
  module.def("fastest_kernels", fastest_kernels);
  module.attr("is_threaded") = is_threaded;
}
