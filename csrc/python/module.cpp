#include "python/arguments.h"
#include "python/bindings.h"

NB_MODULE(_core, module) {
  using namespace moefuse;
  torch();
  // Python caches small values for the life of the process.
  nb::set_leak_warnings(false);
  bind_values(module);
  bind_products(module);
  bind_decoder(module);
  bind_unpacking(module);
  module.def("hire_crew", [] { Team::hire_crew(torch_threads()); });
  module.def("dismiss_crew", Team::dismiss_crew, nb::call_guard<nb::gil_scoped_release>());
  module.attr("is_threaded") = is_threaded;
}
