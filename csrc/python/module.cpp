#include "python/arguments.h"
#include "python/bindings.h"

NB_MODULE(_core, module) {
  using namespace moefuse;
  torch();
  // Python caches small values for the life of the process.
  nb::set_leak_warnings(false);
  bind_values(module);
  bind_gemm(module);
  bind_decoder(module);
  bind_offload(module);
  bind_unpacking(module);
  module.def("start_thread_pool", [] { ThreadPool::start_persistent(torch_threads()); });
  module.def("stop_thread_pool", ThreadPool::stop_persistent,
             nb::call_guard<nb::gil_scoped_release>());
  module.attr("is_threaded") = is_threaded;
}
