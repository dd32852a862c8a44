// The small values that describe a layer, and packing.
#include "python/arguments.h"
#include "python/bindings.h"

namespace moefuse {
namespace {

template <class Enum>
Enum numbered(int position, Enum last) {
  require(0 <= position && position <= static_cast<int>(last), "a choice is out of range");
  return static_cast<Enum>(position);
}

void construct_layout(Layout* self, int element, Index group_size, int scale_type, bool has_zeros,
                      Index parts, Index rows, Index columns, bool has_global_scale) {
  const Format format{numbered(element, Element::e8m0), group_size,
                      numbered(scale_type, Element::e8m0), has_zeros, has_global_scale};
  new (self) Layout(format, parts, rows, columns);
}

void construct_routing(Routing* self, int top_k, int scoring, bool renormalize, int groups,
                       int top_groups, int group_score, float routed_scale, float epsilon) {
  const auto score = numbered(scoring, Routing::Scoring::sigmoid);
  const auto strength = numbered(group_score, Routing::GroupScore::top2_sum);
  new (self)
      Routing{top_k, score, renormalize, groups, top_groups, strength, routed_scale, epsilon};
}

void construct_activation(Activation* self, int kind, float limit, float alpha) {
  new (self) Activation{numbered(kind, Activation::Kind::gpt_oss), limit, alpha};
}

Unpacked<Byte> unpacked_from(const Layout& layout, Index experts, nb::handle values,
                             nb::handle scales, nb::handle zeros, nb::handle global_scale,
                             nb::handle packed) {
  for (const nb::handle plain : {values, scales, zeros, global_scale}) {
    if (nb::isinstance(plain, torch().tensor))
      require_apart(plain, packed, "data must not overlap the other tensors");
  }
  const Format& format = layout.format;
  const Index rows = experts * layout.parts * layout.rows;
  if (is_plain_float(format.element)) {
    return {Tensor("values", values).floats(format.element, rows, layout.columns), {}, {}};
  }
  const Tensor steps("scales", scales);
  return {Tensor("values", values).bytes(rows, layout.columns),
          is_plain_float(format.scale_type) ? steps.floats(format.scale_type, rows, layout.groups)
                                            : steps.bytes(rows, layout.groups),
          format.has_zeros ? Tensor("zeros", zeros).bytes(rows, layout.groups) : nullptr,
          format.has_global_scale
              ? Tensor("global_scale", global_scale).floats(Element::float32, rows, 1)
              : nullptr};
}

void call_pack(const Layout& layout, nb::handle values, nb::handle scales, nb::handle zeros,
               nb::handle global_scale, nb::handle packed) {
  const Tensor data("data", packed);
  const Index experts = data.rows_of(layout.expert_bytes);
  const auto plain = unpacked_from(layout, experts, values, scales, zeros, global_scale, packed);
  on_pool(torch_threads(), pack, layout, experts,
          Unpacked<const Byte>{plain.values, plain.scales, plain.zeros, plain.global_scales},
          data.bytes(experts, layout.expert_bytes));
}

void call_unpack(const Layout& layout, nb::handle values, nb::handle scales, nb::handle zeros,
                 nb::handle global_scale, nb::handle packed) {
  const Tensor data("data", packed);
  const Index experts = data.rows_of(layout.expert_bytes);
  on_pool(torch_threads(), unpack, layout, experts, data.bytes(experts, layout.expert_bytes),
          unpacked_from(layout, experts, values, scales, zeros, global_scale, packed));
}

}  // namespace

void bind_values(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Layout>(module, "Layout")
      .def("__init__", construct_layout)
      .def_ro("groups", &Layout::groups)
      .def_ro("expert_bytes", &Layout::expert_bytes)
      .def("pack", call_pack, "values"_a, "scales"_a.none(), "zeros"_a.none(),
           "global_scale"_a.none(), "data"_a)
      .def("unpack", call_unpack, "values"_a, "scales"_a.none(), "zeros"_a.none(),
           "global_scale"_a.none(), "data"_a);
  nb::class_<Routing>(module, "Routing").def("__init__", construct_routing);
  nb::class_<Activation>(module, "Activation").def("__init__", construct_activation);
}

}  // namespace moefuse
