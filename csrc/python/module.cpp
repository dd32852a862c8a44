#include "python/bindings.h"
#include "python/tensor.h"
#include "team.h"

NB_MODULE(_core, module) {
  using namespace moefuse;
  torch();
  // Python caches small values for the life of the process.
  nb::set_leak_warnings(false);
  bind_values(module);
  bind_products(module);
  bind_decoder(module);
  module.attr("is_threaded") = is_threaded;
}
