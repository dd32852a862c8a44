// The Python face of the core. It checks every buffer against the sizes in use.
#pragma once

#include <nanobind/nanobind.h>

namespace moefuse {

void bind_values(nanobind::module_& module);
void bind_gemm(nanobind::module_& module);
void bind_decoder(nanobind::module_& module);
void bind_offload(nanobind::module_& module);
void bind_unpacking(nanobind::module_& module);

}  // namespace moefuse
